"""Fixed-length windows over token shards, in an order that depends only on the seed and the position.

1. Each epoch permutes the row groups and joins them into one ring of tokens.
2. The ring is cut into windows, from an offset that changes with the epoch.
3. Windows are shuffled within blocks, so only one block is in memory and any window is one read away.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmcore.base.arrays import Ragged, list_values, offsets_of, open_parquet
from lmcore.base.errors import REBUILD_HINT, DamagedError, is_decoding_error
from lmcore.base.retrying import retrying
from lmcore.dataset.manifest import TokenFile
from lmcore.storage.store import Store

BLOCK_TOKENS = 1 << 23
FOOTERS_KEPT = 128


class Windows(NamedTuple):
    """Each window has one token more than the sequence length: the target of its last input."""

    ids: np.ndarray  # (windows, seq_length + 1) int64
    starts: np.ndarray  # the same shape, true at a document's first token

    @property
    def positions(self) -> np.ndarray:
        """The position of each input token in its document, shaped (windows, seq_length)."""
        steps = np.arange(self.ids.shape[1] - 1)
        return steps - np.maximum.accumulate(np.where(self.starts[:, :-1], steps, 0), axis=1)


class _Block(NamedTuple):
    """A stretch of the ring that is in memory, and the order in which its windows are taken."""

    key: tuple[int, int]  # epoch, number
    ids: np.ndarray  # a view with a row for each window
    starts: np.ndarray
    order: np.ndarray


def read_group(store: Store, path: str, group: int, columns: list[str] | None = None) -> pa.Table:
    """Read one row group. A transient error is tried again here, so that it costs a training no steps."""

    def read() -> pa.Table:
        with open_shard(store, path) as parquet:
            return parquet.read_row_group(group, columns, use_threads=False)

    return retrying(read)


def read_ids(store: Store, path: str, group: int) -> Ragged:
    return list_values(read_group(store, path, group, ["input_ids"])["input_ids"])


@contextmanager
def open_shard(store: Store, path: str) -> Iterator[pq.ParquetFile]:
    """Open a version's Parquet file. If it is missing or damaged, opening or reading raises DamagedError."""
    with explaining_damage(store, path), store.open(path) as stream:
        yield open_parquet(stream)


@contextmanager
def explaining_damage(store: Store, path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        damaged = isinstance(error, FileNotFoundError | pa.ArrowException) or is_decoding_error(error)
        if not damaged or isinstance(error, MemoryError):
            raise
        raise DamagedError(f"{store.path(path)} is damaged or missing ({error}). {REBUILD_HINT}") from None


class WindowStream:
    """An endless, numbered run of windows over `files`. A seed of None keeps the stored order."""

    def __init__(self, store: Store, files: Sequence[TokenFile], seq_length: int, seed: int | None) -> None:
        self.store, self.files, self.length, self.seed = store, files, seq_length, seed
        self._first_group = offsets_of([len(file.row_groups) for file in files])
        self._group_tokens = np.fromiter(chain.from_iterable(file.row_groups for file in files), np.uint32)
        self.tokens = int(self._group_tokens.sum())
        # In stored order, the last window runs on into the first, so that validation can cover every token.
        self.per_epoch = -(-self.tokens // seq_length) if seed is None else max(1, self.tokens // seq_length)
        self._per_block = max(1, BLOCK_TOKENS // seq_length)
        self._ring_epoch = -1
        self._block: _Block | None = None
        self._last_read: dict[int, Ragged] = {}  # the row group in which the next block starts
        self._footers: dict[str, pq.FileMetaData] = {}

    def take(self, first: int, count: int) -> Windows:
        """Return `count` windows, from the one with the number `first`."""
        ids = np.empty((count, self.length + 1), np.int64)
        starts = np.empty(ids.shape, bool)
        done = 0
        while done < count:
            epoch, index = divmod(first + done, self.per_epoch)
            number, within = divmod(index, self._per_block)
            block = self._load_block(epoch, number)
            chosen = block.order[within : within + count - done]
            ids[done : done + len(chosen)] = block.ids[chosen]
            starts[done : done + len(chosen)] = block.starts[chosen]
            done += len(chosen)
        return Windows(ids, starts)

    def pieces_of(self, window: int) -> list[tuple[TokenFile, int, int, int]]:
        """Return where a window's tokens are: file, row group, and the start and end within that group."""
        epoch, index = divmod(window, self.per_epoch)
        number, within = divmod(index, self._per_block)
        in_ring = number * self._per_block + int(self._window_order(epoch, number)[within])
        pieces = self._pieces(epoch, in_ring * self.length, self.length + 1)
        return [(*self._locate(group), start, end) for group, start, end in pieces]

    def _locate(self, group: int) -> tuple[TokenFile, int]:
        file = int(np.searchsorted(self._first_group, group, "right")) - 1
        return self.files[file], group - int(self._first_group[file])

    def _window_order(self, epoch: int, number: int) -> np.ndarray:
        count = min(self._per_block, self.per_epoch - number * self._per_block)
        if self.seed is None:
            return np.arange(count)
        return np.random.default_rng([self.seed, epoch, number + 1]).permutation(count)

    def _start_epoch(self, epoch: int) -> None:
        self._ring_epoch = epoch
        self._ring = np.arange(len(self._group_tokens), dtype=np.uint32)
        self._offset = 0
        if self.seed is not None:
            rng = np.random.default_rng([self.seed, epoch, 0])
            rng.shuffle(self._ring)
            self._offset = int(rng.integers(self.length)) if epoch else 0
        self._ring_starts = offsets_of(self._group_tokens[self._ring])

    def _pieces(self, epoch: int, start: int, count: int) -> list[tuple[int, int, int]]:
        """Return the row group, start and end of each piece of these tokens of the ring."""
        if epoch != self._ring_epoch:
            self._start_epoch(epoch)
        pieces = []
        position = start + self._offset
        while count:
            position %= self.tokens
            index = int(np.searchsorted(self._ring_starts, position, "right")) - 1
            taken = min(count, int(self._ring_starts[index + 1]) - position)
            within = position - int(self._ring_starts[index])
            pieces.append((int(self._ring[index]), within, within + taken))
            position += taken
            count -= taken
        return pieces

    def _load_block(self, epoch: int, number: int) -> _Block:
        if self._block is None or self._block.key != (epoch, number):
            order = self._window_order(epoch, number)
            ids = np.empty(len(order) * self.length + 1, np.uint32)
            starts = np.zeros(len(ids), bool)
            done = 0
            pieces = self._pieces(epoch, number * self._per_block * self.length, len(ids))
            groups = self._read_groups([group for group, _, _ in pieces])
            for group, start, end in pieces:
                offsets, values = groups[group]
                ids[done : done + end - start] = values[start:end]
                starts[offsets[(offsets >= start) & (offsets < end)] - start + done] = True
                done += end - start
            self._block = _Block((epoch, number), self._as_windows(ids), self._as_windows(starts), order)
        return self._block

    def _as_windows(self, values: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(values, self.length + 1)[:: self.length]

    def _read_groups(self, groups: Sequence[int]) -> dict[int, Ragged]:
        missing = [group for group in dict.fromkeys(groups) if group not in self._last_read]
        if self.store.reads_at_once == 1:
            ids = list(map(self._read_group, missing))
        else:
            with ThreadPoolExecutor(self.store.reads_at_once) as pool:
                ids = list(pool.map(self._read_group, missing))
        found = self._last_read | dict(zip(missing, ids, strict=True))
        self._last_read = {groups[-1]: found[groups[-1]]}
        return found

    def _read_group(self, group: int) -> Ragged:
        """Read a row group's ids. Once the shard's footer is known, that is one request to a bucket."""
        file, within = self._locate(group)

        def read() -> pa.Table:
            with explaining_damage(self.store, file.path), self.store.open_for_ranges(file) as stream:
                parquet = open_parquet(stream, metadata=self._footers.get(file.path))
                if len(self._footers) < FOOTERS_KEPT:
                    self._footers[file.path] = parquet.metadata
                return parquet.read_row_group(within, ["input_ids"], use_threads=False)

        return list_values(retrying(read)["input_ids"])
