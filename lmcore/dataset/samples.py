"""Reading a version's vision or chat samples, in any order."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import offsets_of
from lmcore.dataset.manifest import Manifest, SampleFile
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


class SampleReader:
    """An endless, numbered run of a split's samples. A seed of None keeps the stored order."""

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
        self.store, self.seed = store, seed
        self.files: Sequence[SampleFile] = manifest.sample_files(split)
        if source is not None:
            self.files = manifest.chat_files(split, source or None)
        self._first_row = offsets_of([file.rows for file in self.files])
        self._rows = np.arange(self._first_row[-1])
        if answered_only and any(file.answered < file.rows for file in self.files):
            self._rows = np.flatnonzero(np.concatenate(list(self._has_answer())))
        self._order: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def leave_out(self, unwanted: np.ndarray) -> None:
        """Pass over some samples. `unwanted` has a flag for each row of the files, in order."""
        self._rows, self._order = self._rows[~unwanted[self._rows]], None

    def sample(self, number: int, with_pixels: bool = True) -> StoredSample:
        """Return the sample with this number. Without pixels, no media shard is read."""
        epoch, index = divmod(number, len(self))
        if self.seed is not None and (self._order is None or self._order[0] != epoch):
            self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(len(self))
        position = int(self._rows[self._order[1][index] if self._order else index])
        file_index = int(np.searchsorted(self._first_row, position, "right")) - 1
        file = self.files[file_index]
        group, within = divmod(position - int(self._first_row[file_index]), file.rows_a_group)
        (row,) = _cached_group(self.store, file.path, group).slice(within, 1).to_pylist()
        visuals = [
            visual_at(_cached_group(self.store, media["file"], media["row_group"]), media["row"])
            for media in (row.get("media", []) if with_pixels else [])
        ]
        encoded = Encoded(np.array(row["input_ids"], np.int64), np.array(row["is_answer"], bool))
        return StoredSample(encoded, visuals, row["path"], row["line"])

    def _has_answer(self) -> Iterator[np.ndarray]:
        for file in self.files:
            for group in range(file.group_count):
                table = read_group(self.store, file.path, group, ["answer_tokens"])
                yield table["answer_tokens"].to_numpy() > 0
