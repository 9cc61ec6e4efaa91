"""The memory that a run needs, so that it is given smaller micro-batches, or refused, before the system kills it."""

from contextlib import suppress
from typing import NamedTuple

import psutil
import torch

from lmcore.base.errors import InputError
from lmcore.base.machine import CGROUP
from lmcore.models.costs import ModelCost
from lmcore.recipe import Recipe

MACHINE = "This machine"
WEIGHT_BYTES = 4
TRAINED_BYTES = {"adam": 16, "adamw": 16, "muon": 12, "adafactor": 8}  # weight, gradient and optimizer state
BLOCK_BYTES = 110  # that a block keeps for the backward pass, for each number of its input
MASK_BYTES = 5  # for each pair of tokens in a window: a boolean, and the float that attention adds
PROCESS_BYTES = 400_000_000  # with torch and transformers loaded
USABLE_SHARE = 0.8  # of the memory, when micro-batches are sized
SURE_SHARE = 0.4  # of the estimate for activations, which is all that a refusal counts
LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")  # in versions 2 and 1 of cgroups


class Need(NamedTuple):
    """What a run takes of one memory, in bytes."""

    place: str
    available: int
    model: int  # with its gradients and optimizer
    row: int  # for each window of a micro-batch

    def total(self, rows: int) -> int:
        return self.model + rows * self.row


def machine_bytes() -> int:
    """Return the memory and swap of this machine, or the limit of this container if that is lower."""
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    for name in LIMIT_FILES:
        with suppress(OSError, ValueError):  # no limit is written as max
            total = min(total, int((CGROUP / name).read_text()))
    return total


def estimate_needs(cost: ModelCost, recipe: Recipe, device: torch.device, processes: int) -> list[Need]:
    """Return the need for each memory, with the device's last. `processes` counts those of all machines."""
    train = recipe.train
    weights = cost.parameters * WEIGHT_BYTES + cost.buffer_bytes
    state = weights
    if not (train.lora or train.freeze):
        state += cost.parameters * (TRAINED_BYTES[recipe.optimizer.type] - WEIGHT_BYTES)
    if train.sharding == "full":
        state //= processes
    per_input = BLOCK_BYTES * cost.layers
    if train.gradient_checkpointing:
        per_input = WEIGHT_BYTES * cost.layers + BLOCK_BYTES
    row = train.seq_length * cost.width * per_input
    if recipe.has_pairs:  # which may be far shorter than seq_length
        row = 0
    elif device.type == "cpu" and train.isolate_documents:
        row += train.seq_length**2 * MASK_BYTES

    # Each process builds the whole model in the machine's memory first.
    local = train.processes
    if device.type != "cuda":
        return [Need(MACHINE, machine_bytes(), (PROCESS_BYTES + max(weights, state)) * local, row * local)]
    return [
        Need(MACHINE, machine_bytes(), (PROCESS_BYTES + weights) * local, 0),
        Need(str(device), torch.cuda.get_device_properties(device).total_memory, state, row),
    ]


def rows_per_pass(recipe: Recipe, processes: int) -> int:
    return min(recipe.train.micro_batch_rows, -(-recipe.train.batch_size // processes))


def has_room(cost: ModelCost, recipe: Recipe, device: torch.device, processes: int) -> bool:
    """Return whether the run fits with memory to spare, if need be one window at a time."""
    needs = estimate_needs(cost, recipe, device, processes)
    return all(need.total(1) <= USABLE_SHARE * need.available for need in needs)


def fit_to_memory(cost: ModelCost, recipe: Recipe, device: torch.device, processes: int) -> Recipe:
    """Return the recipe, with smaller micro-batches if it needs them. Raise an InputError if it cannot fit."""
    needs = estimate_needs(cost, recipe, device, processes)
    rows, own = rows_per_pass(recipe, processes), needs[-1]
    if not recipe.train.micro_batch_size and own.row and own.total(rows) > USABLE_SHARE * own.available:
        rows = max(1, int(USABLE_SHARE * own.available - own.model) // own.row)
        recipe = recipe.with_derived({"train": {"micro_batch_size": rows}})
    for need in needs:
        if (least := need.model + SURE_SHARE * rows * need.row) > need.available:
            raise InputError(_explain(need, least, rows, cost, recipe))
    return recipe


def _explain(need: Need, least: float, rows: int, cost: ModelCost, recipe: Recipe) -> str:
    train, model = recipe.train, recipe.model
    has = f"{need.place} has {need.available / 1e9:,.1f} GB of memory, but"
    needs = f"needs at least {least / 1e9:,.1f} GB"
    if train.processes > 1:
        needs += f" with train.processes at {train.processes}"
    if need.model <= need.available:
        advice = "Lower train.seq_length" + (" or train.micro_batch_size" if rows > 1 else "")
        advice += "" if train.gradient_checkpointing else ", or set train.gradient_checkpointing: true"
        windows = f"{rows:,} windows" if rows > 1 else "a window"
        return f"{has} a forward pass over {windows} of {train.seq_length:,} tokens {needs}. {advice}."
    if need.place == MACHINE and least / train.processes <= need.available:
        return f"{has} this run {needs}. Lower train.processes."
    sizes = ", ".join(f"model.{key}: {value}" for key, value in model.config_keys.items())
    advice = f"Choose a smaller model than {sizes or model.path or model.type}"
    if model.size:
        advice = "Lower model.size"
    if need.place != MACHINE and train.sharding != "full":
        advice += ", or spread it over several GPUs with train.sharding: full"
    return f"{has} a model of {cost.parameters:,} parameters {needs}. {advice}."
