"""How fast a device trains: a quick estimate for any model, a timing of a real trainer, and a GPU's peak."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from lmcore.models.costs import ModelCost
from lmcore.recipe import Recipe
from lmcore.training.precision import uses_bfloat16
from lmcore.training.trainer import Trainer


class Overhead(NamedTuple):
    """A step's cost beside its products, as so many of the plain operations that `measure_device` times."""

    per_activation: int  # passes over each number that goes from one block to the next
    per_logit: int
    per_parameter: int
    calls_per_layer: int


CPU_OVERHEAD = Overhead(400, 18, 60, 3500)  # fitted to timed steps
GPU_OVERHEAD = Overhead(20, 2, 5, 200)  # a guess, for a compiled step
PRODUCT_SPEED = 0.8  # of a model's products, as a share of one large product's
MUON_FLOPS = 25  # for each weight of a block, times the width
WARM_UP_STEPS = 2
# Dense bfloat16 operations a second, from NVIDIA's data sheets. The first name that a GPU's contains counts.
GPU_PEAKS = {
    "B200": 2250e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
}


class DeviceSpeed(NamedTuple):
    """The seconds that each kind of work takes."""

    flop: float
    bfloat16_flop: float
    number: float  # in a pass over a tensor
    call: float  # of an operation on a tiny tensor


def measure_device(device: torch.device) -> DeviceSpeed:
    """Time a few plain operations, in a fraction of a second."""
    side = 4096 if device.type == "cuda" else 384
    matrix = torch.ones(side, side, device=device)
    numbers, tiny = torch.ones(4 * side * side, device=device), torch.ones(1, device=device)
    flop = bfloat16_flop = _time(lambda: matrix @ matrix, device) / (2 * side**3)
    if uses_bfloat16("auto", 10**9, device):
        halved = matrix.bfloat16()
        bfloat16_flop = _time(lambda: halved @ halved, device) / (2 * side**3)
    number = _time(lambda: numbers * numbers, device) / len(numbers)
    return DeviceSpeed(flop, bfloat16_flop, number, _time(lambda: tiny + tiny, device, repeats=100))


def estimate_step(
    speed: DeviceSpeed, cost: ModelCost, recipe: Recipe, tokens: float, device: torch.device
) -> float:
    """Return roughly the seconds of a step in which one process takes so many tokens."""
    train = recipe.train
    weights_train = not train.lora
    overhead = CPU_OVERHEAD if device.type == "cpu" else GPU_OVERHEAD
    flops = tokens * cost.flops_per_token(train.seq_length, weights_train)
    numbers = tokens * (
        overhead.per_activation * cost.layers * cost.width + overhead.per_logit * cost.vocab_size
    )
    if train.gradient_checkpointing:  # which repeats the forward pass
        flops, numbers = flops * 4 / 3, numbers * 4 / 3
    if weights_train:
        numbers += overhead.per_parameter * cost.parameters
        flops += MUON_FLOPS * cost.block_weights * cost.width if recipe.optimizer.type == "muon" else 0
    flop = speed.bfloat16_flop if uses_bfloat16(train.precision, cost.parameters, device) else speed.flop
    return (
        flops * flop / PRODUCT_SPEED
        + numbers * speed.number
        + overhead.calls_per_layer * cost.layers * speed.call
    )


def time_steps(trainer: Trainer, seconds: float) -> float:
    """Train for about that long, and return the seconds of a step. Every process gets the same answer."""
    group = trainer.group
    times: list[float] = []
    while len(times) <= WARM_UP_STEPS or sum(times[WARM_UP_STEPS:]) < seconds:
        started = time.perf_counter()
        batches = [batch.to(group.device) for batch in trainer.micro_batches(len(times) + 1)]
        trainer.backward(batches, group.sum([sum(batch.count_targets() for batch in batches)])[0])
        trainer.clip_gradients()
        trainer.update()
        times.append(group.mean([time.perf_counter() - started])[0])
    return statistics.mean(times[WARM_UP_STEPS:])


def peak_flops(device: torch.device) -> float:
    """Return a GPU's published peak. For one that is not listed, the speed of a large product stands in."""
    name = torch.cuda.get_device_name(device)
    listed = next((peak for part, peak in GPU_PEAKS.items() if part in name), None)
    return listed or 1 / measure_device(device).bfloat16_flop


def _time(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """Return the seconds of one call, in the fastest of a few rounds."""
    rounds = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.get_device_module(device).synchronize()
        rounds.append((time.perf_counter() - started) / repeats)
    return min(rounds)
