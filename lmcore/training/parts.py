"""Building a recipe's model, choosing the trainer's parts for it, and training with them."""

from functools import partial
from typing import Any

import numpy as np
import torch

from lmcore.base.errors import InputError, LmcoreError
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.windows import Windows
from lmcore.models.adapting import adapt
from lmcore.models.building import build_meta_model
from lmcore.models.configs import as_input_error, build_config, has_vision
from lmcore.models.devices import choose_device, is_out_of_memory, release_memory
from lmcore.models.lora import Lora, inherited_by
from lmcore.models.saving import ModelBundle, save_model
from lmcore.models.starting import build_start, find_start
from lmcore.recipe import Recipe
from lmcore.runs.events import Listener, NoteEvent
from lmcore.runs.exposure import trained_outside
from lmcore.runs.run import Run
from lmcore.training.data import TokenBatch, TokenBatches
from lmcore.training.loop import TrainingLoop
from lmcore.training.loss import NextTokenLoss
from lmcore.training.memory import check_fits_memory
from lmcore.training.packed_attention import use_packed_attention
from lmcore.training.parallelism import DataParallel
from lmcore.training.process_group import ProcessGroup
from lmcore.training.trainer import Trainer
from lmcore.vision.settings import EncoderSettings

LARGE_MODEL = 10**7  # parameters


def train(recipe: Recipe, run: Run, on_event: Listener, group: ProcessGroup | None = None) -> None:
    """Take a run from its last checkpoint to a saved model. Every process of the group calls this."""
    group = group or ProcessGroup(choose_device(recipe.train.device))
    try:
        trainer, bundle = build_trainer(recipe, run, group, on_event)
        TrainingLoop(trainer, run, on_event).train(bundle.parameters, partial(save_model, bundle))
        if bundle.parameters > LARGE_MODEL:  # scoring comes next, and needs the memory
            del trainer, bundle
            release_memory(group.device)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise LmcoreError(
            f"{group.device} ran out of memory. Lower train.micro_batch_size (now {recipe.train.micro_batch_rows}), "
            "or set train.gradient_checkpointing: true. Neither changes the run, which the same command resumes."
        ) from None


def build_trainer(
    recipe: Recipe, run: Run, group: ProcessGroup, on_event: Listener
) -> tuple[Trainer[TokenBatch], ModelBundle]:
    settings = recipe.train
    if settings.batch_size < group.size:
        raise InputError(f"train.batch_size is {settings.batch_size}, too few for {group.size} processes.")
    dataset = Dataset.open(recipe.output, run.record.dataset)
    start = find_start(recipe.model, settings, run, dataset)
    config = build_config(start.settings, start.seq_length, dataset.tokenizer, run.revision)
    check_fits_memory(build_meta_model(start.settings, config), recipe, group.device)
    batches = TokenBatches(dataset, settings, has_vision(config), trained_outside(run, dataset))

    model = build_start(start, settings, run, dataset)
    bundle = _make_trainable(model, recipe, run, dataset, group.device, config.dtype or torch.float32)

    if batches.order.chats:
        use_packed_attention(model)

    example = batches.training(0, 1)[0].to(group.device)
    with as_input_error("this model cannot run on the dataset"):
        objective = NextTokenLoss(model, settings, example)
        parallelism = DataParallel(group, group.size > 1 and _may_skip_parameters(objective, example))
        if batches.order.text or batches.order.chats:
            _check_isolation(model, batches, group.device)
    first_batch = batches.training(*group.share(0, settings.batch_size))[0]
    objective.compile_if_it_works(first_batch.to(group.device), on_event)
    _note_what_trains(bundle, on_event)
    return Trainer(recipe, model, batches, objective, parallelism), bundle


def _make_trainable(
    model: Any, recipe: Recipe, run: Run, dataset: Dataset, device: torch.device, dtype: torch.dtype
) -> ModelBundle:
    """Move the model to the device, and apply `freeze` and `lora`. `dtype` is the one to save it in."""
    parameters = model.num_parameters()
    lora = None
    if wrapper := adapt(model.to(device).train(), recipe.train):
        lora = Lora(wrapper, inherited_by(run), recipe.model.path)
        if run.record.format > 1:  # the checkpoints of format 1 hold a new adapter
            lora.unmerge_inherited()
    vision = (
        EncoderSettings(**dataset.manifest.vision.settings) if dataset.manifest.vision else EncoderSettings()
    )
    attention = model.config._attn_implementation
    adapter_only = bool(recipe.train.lora and not recipe.train.lora.merge)
    return ModelBundle(
        model,
        parameters,
        dataset.tokenizer,
        lora,
        vision,
        attention,
        dtype,
        adapter_only,
        bool(dataset.manifest.chats),
    )


def _note_what_trains(bundle: ModelBundle, on_event: Listener) -> None:
    trained = bundle.model.num_parameters(only_trainable=True)
    if bundle.lora:
        text = f"{trained:,} parameters of a LoRA adapter are trained, and the model's own are frozen."
        on_event(NoteEvent(text=text))
        if not bundle.lora.fits_base:
            text = (
                f"This run builds on run {bundle.lora.merged.on_run}, which has no adapter, so no adapter "
                "can fit model.path. Only the merged model is saved."
            )
            on_event(NoteEvent(text=text))
    elif trained < bundle.parameters:
        on_event(NoteEvent(text=f"{trained:,} of the parameters are trained, and the rest are frozen."))


def _may_skip_parameters(objective: NextTokenLoss, example: TokenBatch) -> bool:
    """Return whether a step may leave a parameter without a gradient, which DDP then has to search for."""
    model = objective.model
    # A batch may have no picture for the vision tower or no token for an expert, and a layer may be dropped.
    if has_vision(model.config) or any("expert" in name for name, _ in model.named_parameters()):
        return True
    if any("layerdrop" in key and value for key, value in vars(model.config).items()):
        return True
    objective(example).backward()
    unused = any(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    model.zero_grad()
    return unused


@torch.no_grad()
def _check_isolation(model: Any, batches: TokenBatches, device: torch.device) -> None:
    """Refuse a model that leaks: change the second of three packed documents, and watch the others' logits."""
    vocab_size = batches.dataset.tokenizer.vocab_size
    ids = np.random.default_rng(0).integers(vocab_size, size=(1, 13))
    ids %= min(vocab_size, 200)  # below any control token that a vision model would act on
    changed_ids = ids.copy()
    changed_ids[:, 4:8] = (ids[:, 4:8] + 1) % vocab_size
    starts = np.arange(13)[None] % 4 == 0

    def logits(window: np.ndarray) -> torch.Tensor:
        return model(**batches.packed(Windows(window, starts)).to(device).inputs, use_cache=False).logits[0]

    model.eval()
    change = (logits(ids) - logits(changed_ids)).abs().amax(1)  # (length,)
    model.train()
    moved = change > 1e-4 * change[4:8].max()
    if moved[:4].any():
        raise InputError("This model lets a token see later ones, so it cannot learn to predict them.")
    if moved[8:].any() and batches.settings.isolate_documents:
        raise InputError(
            f"A {model.config.model_type} model lets one packed document see the one before it. "
            "Set `train.isolate_documents: false` to train it that way."
        )
