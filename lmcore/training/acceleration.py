"""What makes a GPU fast: bfloat16, a sparse attention kernel, compiling, and batches that are already there."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch

from lmcore.runs.settings import TrainSettings
from lmcore.training.data import Batch
from lmcore.training.loss import SummedLoss


def autocast(settings: TrainSettings, device: torch.device) -> AbstractContextManager[Any]:
    """Weights and optimizer stay in float32."""
    suits = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    wanted = settings.precision == "bfloat16" or (settings.precision == "auto" and suits)
    return torch.autocast(device.type, torch.bfloat16, enabled=wanted)


def accelerate(
    summed_loss: SummedLoss, settings: TrainSettings, example: Batch, note: Callable[[str], None]
) -> None:
    """Try the fastest way first. Which models and cards it suits can only be found by running it."""
    model, device = summed_loss.model, example.targets.device
    padded = (
        "attention_mask" in example.inputs
    )  # every batch has another shape, so nothing compiled is reused
    if not (device.type == "cuda" and not padded if settings.compile is None else settings.compile):
        return
    usual = model.config._attn_implementation
    # Flex attention skips the blocks that a document mask hides, where the usual kernel takes a dense mask.
    flex = ["flex_attention"] if device.type == "cuda" and settings.isolate_documents else []
    for attention in [*flex, usual]:
        try:
            model.set_attn_implementation(attention)
            summed_loss.use_compiler(True)
            with autocast(settings, device):
                loss = summed_loss(example)
            loss.backward()
            return
        except torch.OutOfMemoryError:
            return  # which the first step will run into too, and explain
        except Exception as error:
            note(f"Compiling with {attention} attention failed, so it is not used: {str(error)[:200]}")
            torch.compiler.reset()
        finally:
            model.zero_grad()
    summed_loss.use_compiler(False)


def prefetched(
    make: Callable[[int], list[Batch]], steps: range, device: torch.device
) -> Iterator[tuple[list[Batch], int]]:
    """Each step's batches on the device, and their number of targets. The next are made while these train."""

    def load(step: int) -> tuple[list[Batch], int]:
        batches = make(step)
        return [batch.to(device) for batch in batches], sum(batch.count_targets() for batch in batches)

    if device.type == "cpu":  # where a thread would only take time from the model
        yield from map(load, steps)
        return
    with ThreadPoolExecutor(1) as pool:
        coming = [pool.submit(load, step) for step in steps[:1]]
        for step in steps:
            coming += [pool.submit(load, step + 1)] if step + 1 in steps else []
            yield coming.pop(0).result()
