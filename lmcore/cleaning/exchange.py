"""The files through which the jobs of one merge pass arrays to each other.

Rows are numbered through the whole dataset, and cut into blocks. Each job works on one block, and holds no other.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from lmcore.base import stopping
from lmcore.base.arrays import offsets_of
from lmcore.storage.store import Store

GAP_BYTES = 1 << 16  # values that lie closer are fetched in one read
OFFSET = np.dtype(np.int64)


@dataclass(frozen=True)
class Exchange:
    """One block's view of the files. No step replaces what an earlier one wrote, so any job can run again."""

    store: Store
    folder: str
    starts: np.ndarray  # each block's first row, and then the number of rows
    block: int

    @property
    def count(self) -> int:
        return len(self.starts) - 1

    @property
    def first_row(self) -> int:
        return int(self.starts[self.block])

    @property
    def size(self) -> int:
        return int(self.starts[self.block + 1]) - self.first_row

    def name(self, topic: str, block: int | None = None) -> str:
        return f"{self.folder}/{topic}-{self.block if block is None else block}"

    def blocks_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, rows, "right") - 1

    def by_block(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each block that has any of these sorted rows, with their numbers within it."""
        bounds = np.searchsorted(rows, self.starts)
        for block in np.flatnonzero(np.diff(bounds)).tolist():
            stopping.check()
            yield block, rows[bounds[block] : bounds[block + 1]] - self.starts[block]

    def save(self, topic: str, values: np.ndarray) -> None:
        with self.store.create(self.name(topic)) as file:
            file.write(values.tobytes())

    def load(self, topic: str, dtype: DTypeLike, block: int | None = None) -> np.ndarray:
        """Return what a block saved, by default this one. It is read-only."""
        return np.frombuffer(self.store.read(self.name(topic, block)), dtype)

    def look_up(self, topic: str, dtype: DTypeLike, rows: np.ndarray) -> np.ndarray:
        """Return the values of rows in any blocks, each of which has saved one for every row."""
        distinct, order = np.unique(rows, return_inverse=True)
        width, found = np.dtype(dtype).itemsize, [np.zeros(0, dtype)]
        for block, wanted in self.by_block(distinct):
            with self.store.open(self.name(topic, block)) as file:
                for run in np.split(wanted, np.flatnonzero(np.diff(wanted) * width > GAP_BYTES) + 1):
                    file.seek(int(run[0]) * width)
                    found.append(
                        np.frombuffer(file.read(int(run[-1] - run[0] + 1) * width), dtype)[run - run[0]]
                    )
        return np.concatenate(found)[order]

    def send(self, topic: str, values: np.ndarray, receivers: np.ndarray) -> None:
        """Leave each value for a block. The file starts with where each block's values do."""
        order = np.argsort(receivers.astype(np.min_scalar_type(self.count)), kind="stable")
        with self.store.create(self.name(topic)) as file:
            file.write(offsets_of(np.bincount(receivers, minlength=self.count)).tobytes())
            file.write(values.take(order).tobytes())

    def receive(self, topic: str, dtype: DTypeLike) -> np.ndarray:
        """Return what was sent to this block, in the order of the senders."""
        width, pieces = np.dtype(dtype).itemsize, []
        for sender in range(self.count):
            stopping.check()
            with self.store.open(self.name(topic, sender)) as file:
                file.seek(self.block * OFFSET.itemsize)
                start, end = np.frombuffer(file.read(2 * OFFSET.itemsize), OFFSET).tolist()
                file.seek((self.count + 1) * OFFSET.itemsize + start * width)
                pieces.append(file.read((end - start) * width))
        return np.frombuffer(b"".join(pieces), dtype)
