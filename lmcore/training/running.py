"""One process's part in taking a run from its last checkpoint to a saved model."""

import torch

from lmcore.base import stopping
from lmcore.base.errors import LmcoreError
from lmcore.base.machine import reuse_freed_memory
from lmcore.models.costs import cost_of
from lmcore.models.devices import choose_device, is_out_of_memory, release_memory
from lmcore.recipe import Recipe
from lmcore.runs.events import Listener
from lmcore.runs.run import Run
from lmcore.training.assembling import build_bundle, build_trainer, fitted, is_sharding
from lmcore.training.finishing import finish
from lmcore.training.loop import TrainingLoop
from lmcore.training.process_group import ProcessGroup
from lmcore.training.settling import settle
from lmcore.training.speed import peak_flops

LARGE_MODEL = 10**7  # parameters
KEPT_BYTES = 1 << 30  # of freed memory, since each step needs what the one before it freed
# Gathering and freeing blocks leaves holes in a larger heap, a third of it in all.
SHARDED_KEPT_BYTES = 4 << 20


def train(recipe: Recipe, run: Run, on_event: Listener, group: ProcessGroup | None = None) -> None:
    """Every process of the group calls this."""
    group = group or ProcessGroup(choose_device(recipe.train.device))
    reuse_freed_memory(SHARDED_KEPT_BYTES if is_sharding(recipe, group) else KEPT_BYTES)
    try:
        recipe = fitted(settle(recipe, run, group, on_event), run, group, on_event)
        if _train_and_save(recipe, run, group, on_event) > LARGE_MODEL:
            release_memory(group.device)  # scoring comes next, and needs it
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise LmcoreError(
            f"{group.device} ran out of memory. Lower train.micro_batch_size (now {recipe.train.micro_batch_rows}), "
            "or set train.gradient_checkpointing: true. Neither changes the run, which the same command resumes."
        ) from None


def _train_and_save(recipe: Recipe, run: Run, group: ProcessGroup, on_event: Listener) -> int:
    """Return the number of the model's parameters."""
    trainer, bundle = build_trainer(recipe, run, group, on_event)
    loop = TrainingLoop(trainer, run, on_event)
    peak_speed = None
    if group.device.type == "cuda":
        flops = cost_of(bundle.model).flops_per_token(recipe.train.seq_length, not recipe.train.lora)
        peak_speed = peak_flops(group.device) * group.size / flops
    sharded = is_sharding(recipe, group)
    with stopping.deferring_signals():
        outcome = loop.train(bundle.parameters, peak_speed)
        if group.is_main_process:
            if sharded:
                # The whole model may not fit on a device, so it is put together in the machine's memory.
                trainer.state.optimizer.state.clear()
                del loop, trainer, bundle
                release_memory(group.device)
                bundle = build_bundle(recipe, run, torch.device("cpu"))
            finish(run, outcome, bundle, has_last_weights=not sharded)
    return outcome.parameters
