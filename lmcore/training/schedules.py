"""Learning-rate schedules. Steps count from 1: a new scheduler has set the rate of the first step."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lmcore.base.errors import InputError
from lmcore.base.settings import parse_section
from lmcore.runs.settings import SchedulerSettings, lr_for_peak


class Schedule(LRScheduler):
    warmup_steps: int

    def rate(self, base_lr: float, step: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float | Tensor]:
        return [self.rate(float(base_lr), self.last_epoch + 1) for base_lr in self.base_lrs]

    def peak_lr(self, steps: int) -> float:
        """Return the first group's highest rate in a run of that many steps."""
        return self.rate(float(self.base_lrs[0]), max(1, min(self.warmup_steps, steps)))


class InverseSqrtScheduler(Schedule):
    """lr * min(s^-0.5, s * warmup_steps^-1.5), which peaks at lr / sqrt(warmup_steps)."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int, last_epoch: int = -1) -> None:
        if warmup_steps < 1:
            raise InputError(f"warmup_steps should be 1 or more, but is {warmup_steps}.")
        self.warmup_steps = warmup_steps
        super().__init__(optimizer, last_epoch)

    def rate(self, base_lr: float, step: int) -> float:
        return base_lr * min(step**-0.5, step * self.warmup_steps**-1.5)


class WarmupDecayScheduler(Schedule):
    """Rises linearly to lr, holds it if the type is wsd, falls to `min_lr` at the last step, and stays there."""

    def __init__(self, optimizer: Optimizer, settings: SchedulerSettings, steps: int) -> None:
        self.cosine = settings.type == "cosine_with_warmup"
        self.warmup_steps = settings.warmup(steps)
        self.steps = steps
        self.min_lr = settings.min_lr
        self.decay_after = self.warmup_steps
        if settings.type == "wsd":
            self.decay_after = max(self.warmup_steps, steps - (settings.decay_steps or max(1, steps // 5)))
        super().__init__(optimizer)

    def rate(self, base_lr: float, step: int) -> float:
        if step <= min(self.warmup_steps, self.steps):
            return base_lr * step / self.warmup_steps
        floor = min(self.min_lr, base_lr)
        if step >= self.steps:
            return floor
        progress = max(0, step - self.decay_after) / (self.steps - self.decay_after)
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.cosine else 1 - progress
        return floor + (base_lr - floor) * remaining


def build_scheduler(
    optimizer: Optimizer, config: Mapping[str, Any] | None = None, num_training_steps: int | None = None
) -> Schedule:
    """Return the schedule that `config` describes: a recipe, or any mapping with its `scheduler` section."""
    settings = parse_section(SchedulerSettings, config or {}, "scheduler")
    if settings.type != "inverse_sqrt" and (num_training_steps is None or num_training_steps < 1):
        raise InputError(
            f"The {settings.type} schedule ends at the last step, so it needs num_training_steps of 1 or "
            f"more, but got {num_training_steps}."
        )
    for group in optimizer.param_groups:
        default_lr, peak = group.get("default") or (None, 0)
        if group["lr"] == default_lr:
            group["lr"] = lr_for_peak(peak, settings, num_training_steps)
    if settings.type == "inverse_sqrt":
        return InverseSqrtScheduler(optimizer, settings.warmup(num_training_steps))
    assert num_training_steps
    return WarmupDecayScheduler(optimizer, settings, num_training_steps)
