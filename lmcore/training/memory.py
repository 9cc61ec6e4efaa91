"""Refusing a run that cannot fit in memory, before the system kills it. Every estimate is a lower bound."""

from contextlib import suppress
from typing import Any

import psutil
import torch

from lmcore.base.errors import InputError
from lmcore.base.machine import CGROUP
from lmcore.recipe import Recipe

MACHINE = "This machine"
WEIGHT_BYTES = 4
TRAINED_BYTES = {"adam": 16, "adamw": 16, "muon": 12, "adafactor": 8}  # weight, gradient and optimizer state
MASK_BYTES = 5  # for each pair of tokens in a window: a boolean, and the float that attention adds
PROCESS_BYTES = 400_000_000  # with torch and transformers loaded
LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")  # in versions 2 and 1 of cgroups


def machine_bytes() -> int:
    """Return the memory and swap of this machine, or the limit of this container if that is lower."""
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    for name in LIMIT_FILES:
        with suppress(OSError, ValueError):  # no limit is written as max
            total = min(total, int((CGROUP / name).read_text()))
    return total


def check_fits_memory(meta_model: Any, recipe: Recipe, device: torch.device) -> None:
    """Raise an InputError that says what to lower, if the run needs more memory than there is."""
    train = recipe.train
    config = meta_model.config.get_text_config()
    parameters = meta_model.num_parameters()
    weights = parameters * WEIGHT_BYTES + sum(buffer.nbytes for buffer in meta_model.buffers())
    state = weights
    if not (train.lora or train.freeze):
        state += parameters * (TRAINED_BYTES[recipe.optimizer.type] - WEIGHT_BYTES)
    rows = min(train.micro_batch_rows, max(1, train.batch_size // train.processes))
    batch = rows * train.seq_length * getattr(config, "hidden_size", 0) * WEIGHT_BYTES
    if recipe.has_pairs:  # which may be far shorter than seq_length
        batch = 0
    elif device.type == "cpu" and train.isolate_documents:
        batch += rows * train.seq_length**2 * MASK_BYTES

    # Each budget is a name, the bytes available, and the bytes needed for the model and for a batch.
    if device.type == "cuda":  # each process builds the model in the machine's memory first
        budgets = [(MACHINE, machine_bytes(), (PROCESS_BYTES + weights) * train.processes, 0)]
        budgets.append((str(device), torch.cuda.get_device_properties(device).total_memory, state, batch))
    else:
        budgets = [
            (MACHINE, machine_bytes(), (PROCESS_BYTES + state) * train.processes, batch * train.processes)
        ]
    for name, available, model_bytes, batch_bytes in budgets:
        if model_bytes + batch_bytes <= available:
            continue
        has = f"{name} has {available / 1e9:,.1f} GB of memory, but"
        needs = f"needs at least {(model_bytes + batch_bytes) / 1e9:,.1f} GB"
        if train.processes > 1:
            needs += f" with train.processes at {train.processes}"
        if batch_bytes > model_bytes:
            raise InputError(
                f"{has} a forward pass over {rows:,} windows of {train.seq_length:,} tokens {needs}. "
                "Lower train.seq_length or train.micro_batch_size."
            )
        if name == MACHINE and (model_bytes + batch_bytes) / train.processes <= available:
            raise InputError(f"{has} this run {needs}. Lower train.processes.")
        sizes = ", ".join(f"model.{key}: {value}" for key, value in recipe.model.config_keys.items())
        raise InputError(
            f"{has} a model of {parameters:,} parameters {needs}. "
            f"Choose a smaller model than {sizes or recipe.model.path or recipe.model.type}."
        )
