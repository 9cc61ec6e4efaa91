"""Cutting a number of epochs over a split into batches."""

from collections.abc import Iterator
from dataclasses import dataclass

from lmcore.base.errors import InputError


@dataclass(frozen=True)
class Epochs:
    per_epoch: int
    batch_size: int
    epochs: int

    def __post_init__(self) -> None:
        if self.batch_size < 1 or self.epochs < 1:
            raise InputError(
                f"batch_size and epochs should be 1 or more, but are {self.batch_size} and {self.epochs}."
            )

    def __len__(self) -> int:
        return -(-self.per_epoch * self.epochs // self.batch_size)

    def batches(self, start: int = 0, stride: int = 1) -> Iterator[tuple[int, int]]:
        """Yield each batch's first sample and size. The last batch may be smaller."""
        total = self.per_epoch * self.epochs
        for first in range(start * self.batch_size, total, stride * self.batch_size):
            yield first, min(self.batch_size, total - first)
