"""The three parts that the trainer is handed: batches, an objective, and a way to spread the model.

assembling.py chooses them for a recipe. The trainer and its loop know them only through these protocols.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol, Self, TypeVar

import torch
from torch import nn

from lmcore.runs.run import Run
from lmcore.training.checkpoints import TrainState
from lmcore.training.process_group import ProcessGroup


class Batch(Protocol):
    """The input of one forward pass."""

    def to(self, device: torch.device) -> Self: ...

    def count_targets(self) -> int:
        """Return the number of terms that it adds to the loss."""

    def count_tokens(self) -> int: ...


B = TypeVar("B", bound=Batch)


class Batches(Protocol[B]):
    """What a run trains on. A sample depends only on its number, so resuming needs no state from here."""

    steps: int
    epochs: dict[str, float]  # how often the whole run reads each source

    def training(self, first: int, count: int) -> list[B]:
        """Return `count` samples from number `first` on, as micro-batches."""

    def validation(self) -> Iterator[tuple[str, B]]:
        """Yield each held-out batch with its source's name, the same ones every time and in every process."""

    def bits_per_byte(self, source: str, loss: float) -> float | None:
        """Convert a source's mean validation loss, or return None if it has no bytes of text."""


class Parallelism(Protocol):
    """How the model and its state are spread over processes. Every process makes the same calls."""

    group: ProcessGroup

    def wrap(self, module: nn.Module) -> nn.Module:
        """Return `module` with its gradients averaged over the processes. The optimizer is built afterwards."""

    def no_sync(self) -> AbstractContextManager[object]:
        """Within this, gradients accumulate in each process, and the next backward pass outside it averages them."""

    def idle_passes(self, passes: int) -> int:
        """Return how many passes without targets this process must add to its own, to keep in step with the others."""

    def clip_gradients(self, parameters: list[nn.Parameter], max_norm: float) -> float:
        """Clip the gradients, and return the norm that they had."""

    def save_checkpoint(self, run: Run, state: TrainState, on_saved: Callable[[], None]) -> None:
        """Save the state, or start to. `on_saved` is called once the checkpoint is whole."""

    def finish_saving(self, wait: bool) -> None:
        """Complete a checkpoint that was started. Unless told to `wait`, do so only if it is ready."""


class Objective(Protocol[B]):
    """What a run minimizes. It sees a whole step, so its loss may depend on all the micro-batches at once."""

    @property
    def module(self) -> nn.Module:
        """The module that it runs. It holds the model."""

    def backward(
        self, module: nn.Module, batches: list[B], targets: float, parallelism: Parallelism
    ) -> float:
        """Add the gradients of the step's mean loss, and return this process's part of that loss.

        `module` is the objective's own after `parallelism.wrap`. `targets` is their number over all processes.
        """

    def validation_loss(self, batch: B) -> float:
        """Return the sum of the loss over the batch's targets."""
