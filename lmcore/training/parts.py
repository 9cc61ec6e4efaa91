"""Building a recipe's model, choosing the trainer's parts for it, and training with them."""

from dataclasses import replace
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
from lmcore.models.embedding import conventions_of, prompter_for
from lmcore.models.isolation import find_leaks
from lmcore.models.lora import Lora, inherited_by
from lmcore.models.saving import ModelBundle, save_model
from lmcore.models.starting import build_start, find_start
from lmcore.recipe import Recipe
from lmcore.runs.events import Listener, NoteEvent
from lmcore.runs.exposure import trained_outside
from lmcore.runs.run import Run
from lmcore.training.contrastive import ContrastiveLoss
from lmcore.training.data import TokenBatch, TokenBatches
from lmcore.training.loop import TrainingLoop
from lmcore.training.loss import NextTokenLoss
from lmcore.training.memory import check_fits_memory
from lmcore.training.packed_attention import use_packed_attention
from lmcore.training.pairs import PairBatch, PairBatches
from lmcore.training.parallelism import DataParallel
from lmcore.training.process_group import ProcessGroup
from lmcore.training.trainer import Trainer
from lmcore.vision.settings import EncoderSettings

LARGE_MODEL = 10**7  # parameters
PAIRS_TO_CHECK = 100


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
) -> tuple[Trainer[Any], ModelBundle]:
    settings = recipe.train
    if settings.batch_size < group.size:
        raise InputError(f"train.batch_size is {settings.batch_size}, too few for {group.size} processes.")
    dataset = Dataset.open(recipe.output, run.record.dataset)
    start = find_start(recipe.model, settings, run, dataset)
    config = build_config(start.settings, start.seq_length, dataset.tokenizer, run.revision)
    check_fits_memory(build_meta_model(start.settings, config), recipe, group.device)
    seen = trained_outside(run, dataset)
    # First, since it may refuse the dataset, and loading weights is slow.
    batches = None if dataset.manifest.pairs else TokenBatches(dataset, settings, has_vision(config), seen)

    model = build_start(start, settings, recipe.embedding, run, dataset)
    bundle = _make_trainable(model, recipe, run, dataset, group.device, config.dtype or torch.float32)
    _note_what_trains(bundle, on_event)
    if batches:
        return _for_next_tokens(recipe, model, batches, group, on_event), bundle
    return _for_pairs(recipe, bundle, dataset, seen, group, on_event)


def _for_pairs(
    recipe: Recipe,
    bundle: ModelBundle,
    dataset: Dataset,
    seen: np.ndarray,
    group: ProcessGroup,
    on_event: Listener,
) -> tuple[Trainer[PairBatch], ModelBundle]:
    model, settings = bundle.model, recipe.train
    conventions = conventions_of(model.config)
    prompter = prompter_for(model.config, dataset.tokenizer)
    batches = PairBatches(dataset, settings, prompter, conventions.instruction, seen)
    with as_input_error("this model cannot run on the dataset"):
        objective = ContrastiveLoss(model, settings, conventions)
    if settings.batch_size == 1 and len(batches.training(0, 1)[0].document_keys) == 1:
        raise InputError(
            "train.batch_size is 1, so a pair without `negatives` has nothing to learn from. Raise it."
        )
    prompts = batches.training(0, PAIRS_TO_CHECK)[0].prompts
    if cut := sum(prompt.is_cut for prompt in prompts):
        text = f"About {cut / len(prompts):.0%} of the texts are cut to train.seq_length, {settings.seq_length:,}."
        on_event(NoteEvent(text=text))
    # The head gets no gradient, and nor does the vision tower from a pass of text.
    parallelism = DataParallel(group, find_unused_parameters=True)
    bundle = replace(bundle, vision=conventions.encoder, embedding_width=objective.states.width)
    return Trainer(recipe, model, batches, objective, parallelism), bundle


def _for_next_tokens(
    recipe: Recipe, model: Any, batches: TokenBatches, group: ProcessGroup, on_event: Listener
) -> Trainer[TokenBatch]:
    settings = recipe.train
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
    return Trainer(recipe, model, batches, objective, parallelism)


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


def _check_isolation(model: Any, batches: TokenBatches, device: torch.device) -> None:
    def logits(documents: np.ndarray) -> torch.Tensor:
        ids = np.append(documents, 0)[None]  # a window ends on a token that is only a target
        window = Windows(ids, np.arange(ids.size)[None] % documents.shape[1] == 0)
        return model(**batches.packed(window).to(device).inputs, use_cache=False).logits[0]

    model.eval()
    leaks = find_leaks(logits, batches.dataset.tokenizer.vocab_size)
    model.train()
    if leaks.sees_later_tokens:
        raise InputError("This model lets a token see later ones, so it cannot learn to predict them.")
    if leaks.sees_earlier_documents and batches.settings.isolate_documents:
        raise InputError(
            f"A {model.config.model_type} model lets one packed document see the one before it. "
            "Set `train.isolate_documents: false` to train it that way."
        )
