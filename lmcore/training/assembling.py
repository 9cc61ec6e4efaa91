"""Building a recipe's model, and choosing the trainer's parts for it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lmcore.base.errors import InputError
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.windows import Windows
from lmcore.models.adapting import adapt
from lmcore.models.building import build_meta_model, repeated_blocks
from lmcore.models.configs import as_input_error, build_config, has_vision
from lmcore.models.costs import cost_of
from lmcore.models.embedding import conventions_of, prompter_for
from lmcore.models.isolation import find_leaks
from lmcore.models.lora import Lora, inherited_by
from lmcore.models.saving import ModelBundle
from lmcore.models.starting import Start, build_start, find_start
from lmcore.recipe import Recipe
from lmcore.runs.events import Listener, NoteEvent
from lmcore.runs.exposure import trained_outside
from lmcore.runs.run import Run
from lmcore.runs.settings import SHARDING_IS_FOR
from lmcore.training.attention import use_own_attention
from lmcore.training.compiling import compile_if_it_pays
from lmcore.training.contracts import Parallelism
from lmcore.training.contrastive import ContrastiveLoss
from lmcore.training.data import TokenBatch, TokenBatches
from lmcore.training.loss import NextTokenLoss
from lmcore.training.memory import fit_to_memory
from lmcore.training.pairs import PairBatch, PairBatches
from lmcore.training.parallelism import DataParallel
from lmcore.training.precision import uses_bfloat16
from lmcore.training.process_group import ProcessGroup
from lmcore.training.trainer import Trainer
from lmcore.vision.settings import EncoderSettings

PAIRS_TO_CHECK = 100
EXAMPLE_TOKENS = 16


def is_sharding(recipe: Recipe, group: ProcessGroup) -> bool:
    return recipe.train.sharding == "full" and group.size > 1


def build_trainer(
    recipe: Recipe, run: Run, group: ProcessGroup, on_event: Listener
) -> tuple[Trainer[Any], ModelBundle]:
    if recipe.train.batch_size < group.size:
        raise InputError(
            f"train.batch_size is {recipe.train.batch_size}, too few for {group.size} processes."
        )
    dataset = Dataset.open(recipe.output, run.record.dataset)
    seen = trained_outside(run, dataset)
    batches = None
    if not dataset.manifest.pairs:  # first, since it may refuse the dataset, and loading weights is slow
        batches = TokenBatches(
            dataset, recipe.train, has_vision(_start_config(recipe, run, dataset)[1]), seen
        )

    # A sharded model goes to its device a block at a time.
    bundle = build_bundle(recipe, run, torch.device("cpu") if is_sharding(recipe, group) else group.device)
    _note_what_trains(bundle, on_event)
    if batches:
        return _for_next_tokens(recipe, run, bundle.model, batches, group, on_event), bundle
    return _for_pairs(recipe, bundle, dataset, seen, group, on_event)


def fitted(recipe: Recipe, run: Run, group: ProcessGroup, on_event: Listener) -> Recipe:
    """Return the recipe with micro-batches that fit in every process's memory, or refuse it."""
    start, config = _start_config(recipe, run, Dataset.open(recipe.output, run.record.dataset))
    own = fit_to_memory(cost_of(build_meta_model(start.settings, config)), recipe, group.device, group.size)
    rows = int(min(group.gather(torch.tensor(own.train.micro_batch_rows))))
    if rows == recipe.train.micro_batch_rows:
        return recipe
    on_event(
        NoteEvent(text=f"To fit in memory, train.micro_batch_size is {rows:,}. The results are the same.")
    )
    return recipe.with_derived({"train": {"micro_batch_size": rows}})


def _start_config(recipe: Recipe, run: Run, dataset: Dataset) -> tuple[Start, Any]:
    start = find_start(recipe.model, recipe.train, run, dataset)
    return start, build_config(start.settings, start.seq_length, dataset.tokenizer, run.revision)


def build_bundle(recipe: Recipe, run: Run, device: torch.device) -> ModelBundle:
    """Return the model that the run starts from, on the device, with `freeze` and `lora` applied."""
    dataset = Dataset.open(recipe.output, run.record.dataset)
    start, config = _start_config(recipe, run, dataset)
    model = build_start(start, recipe.train, recipe.embedding, run, dataset)
    parameters = model.num_parameters()
    lora = None
    if wrapper := adapt(model.to(device).train(), recipe.train):
        lora = Lora(wrapper, inherited_by(run), recipe.model.path)
        if run.record.format > 1:  # the checkpoints of format 1 hold a new adapter
            lora.unmerge_inherited()
    vision = dataset.manifest.vision
    return ModelBundle(
        model,
        parameters,
        dataset.tokenizer,
        lora,
        EncoderSettings(**vision.settings) if vision else EncoderSettings(),
        model.config._attn_implementation,
        config.dtype or torch.float32,
        adapter_only=bool(recipe.train.lora and not recipe.train.lora.merge),
        trained_on_chats=bool(dataset.manifest.chats),
    )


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
    recipe: Recipe, run: Run, model: Any, batches: TokenBatches, group: ProcessGroup, on_event: Listener
) -> Trainer[TokenBatch]:
    settings = recipe.train
    use_own_attention(model)
    example = batches.training(0, 1)[0]
    parallelism: Parallelism
    with as_input_error("this model cannot run on the dataset"):
        if is_sharding(recipe, group):
            parallelism = _fully_sharded(model, batches, group)
            # The model is still on the CPU, where a whole window would be slow.
            objective = NextTokenLoss(model, settings, example.first(EXAMPLE_TOKENS), group.device)
        else:
            example = example.to(group.device)
            objective = NextTokenLoss(model, settings, example)
            parallelism = DataParallel(group, group.size > 1 and _may_skip_parameters(objective, example))
        if batches.order.text or batches.order.chats:
            _check_isolation(model, batches)
    trainer = Trainer(
        recipe, model, batches, objective, parallelism, experts_as_matrices=run.record.format > 2
    )
    compile_if_it_pays(trainer, objective, batches, on_event)
    return trainer


def _fully_sharded(model: Any, batches: TokenBatches, group: ProcessGroup) -> Parallelism:
    from lmcore.training.sharding import FullySharded  # FSDP is slow to import

    # Processes that ran different layers would wait for each other for ever.
    if batches.dataset.manifest.vision:
        raise InputError(f"The dataset has vision samples, and {SHARDING_IS_FOR}.")
    if _drops_layers(model):
        raise InputError("train.sharding cannot train a model that drops layers. Set its layerdrop to 0.")
    in_bfloat16 = uses_bfloat16(batches.settings.precision, model.num_parameters(), group.device)
    return FullySharded(group, repeated_blocks(model), in_bfloat16)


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
    if _drops_layers(model):
        return True
    objective(example).backward()
    unused = any(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    model.zero_grad()
    return unused


def _drops_layers(model: Any) -> bool:
    return any("layerdrop" in key and value for key, value in vars(model.config).items())


def _check_isolation(model: Any, batches: TokenBatches) -> None:
    def logits(documents: np.ndarray) -> torch.Tensor:
        ids = np.append(documents, 0)[None]  # a window ends on a token that is only a target
        window = Windows(ids, np.arange(ids.size)[None] % documents.shape[1] == 0)
        return model(**batches.packed(window).to(model.device).inputs, use_cache=False).logits[0]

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
