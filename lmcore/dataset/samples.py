"""Reading a version's vision or chat samples, in any order."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import offsets_of
from lmcore.dataset.manifest import Manifest, RowFile, SampleFile
from lmcore.dataset.windows import read_group
from lmcore.sources.settings import Split
from lmcore.storage.store import Store
from lmcore.vision.geometry import Visual
from lmcore.vision.layout import Encoded
from lmcore.vision.media import visual_at

ALL_CHATS = ""


class StoredSample(NamedTuple):
    encoded: Encoded
    visuals: list[Visual]
    path: str
    line: int


@functools.lru_cache(maxsize=16)
def _cached_group(store: Store, path: str, group: int) -> pa.Table:
    return read_group(store, path, group)


def read_visual(store: Store, place: Mapping[str, Any]) -> Visual:
    """Return the pixels that an entry of a shard's `media` points to."""
    return visual_at(_cached_group(store, place["file"], place["row_group"]), place["row"])


class RowReader:
    """An endless, numbered run of some shards' rows. A seed of None keeps the stored order."""

    def __init__(self, store: Store, files: Sequence[RowFile], seed: int | None) -> None:
        self.store, self.files, self.seed = store, files, seed
        self._first_row = offsets_of([file.rows for file in files])
        self._rows = np.arange(self._first_row[-1])
        self._order: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def leave_out(self, unwanted: np.ndarray) -> None:
        """Pass over some samples. `unwanted` has a flag for each row of the files, in order."""
        self._rows, self._order = self._rows[~unwanted[self._rows]], None

    def place(self, number: int) -> tuple[str, int, int]:
        """Return the file, the row group and the row within it."""
        epoch, index = divmod(number, len(self))
        if self.seed is not None and (self._order is None or self._order[0] != epoch):
            self._order = epoch, self._shuffled(np.random.default_rng([self.seed, epoch]))
        position = int(self._rows[self._order[1][index] if self._order else index])
        file_index = int(np.searchsorted(self._first_row, position, "right")) - 1
        file = self.files[file_index]
        return file.path, *divmod(position - int(self._first_row[file_index]), file.rows_a_group)

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(len(self))


class SampleReader(RowReader):
    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        split: Split | None,
        seed: int | None,
        answered_only: bool = False,
        source: str | None = None,
    ) -> None:
        """Read the vision samples, or those of a chat `source`, or of every chat source if that is ALL_CHATS."""
        files: Sequence[SampleFile] = manifest.sample_files(split)
        if source is not None:
            files = manifest.chat_files(split, source or None)
        super().__init__(store, files, seed)
        if answered_only and any(file.answered < file.rows for file in files):
            self.leave_out(~np.concatenate(list(self._has_answer())))

    def sample(self, number: int, with_pixels: bool = True) -> StoredSample:
        """Return the sample with this number. Without pixels, no media shard is read."""
        path, group, within = self.place(number)
        (row,) = _cached_group(self.store, path, group).slice(within, 1).to_pylist()
        visuals = [read_visual(self.store, place) for place in (row.get("media", []) if with_pixels else [])]
        encoded = Encoded(np.array(row["input_ids"], np.int64), np.array(row["is_answer"], bool))
        return StoredSample(encoded, visuals, row["path"], row["line"])

    def _has_answer(self) -> Iterator[np.ndarray]:
        for file in self.files:
            for group in range(file.group_count):
                table = read_group(self.store, file.path, group, ["answer_tokens"])
                yield table["answer_tokens"].to_numpy() > 0
