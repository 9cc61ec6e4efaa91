"""A version's catalog: where the cache has each document that was read for it, and what became of that.

The monitor, `find` and the exports of text read documents through it, since the shards lack those that were dropped,
and do not always decode to the exact text. It is part of the cache, and `prepare` writes it again if it is lost.
"""

import functools
from typing import NamedTuple

import numpy as np

from lmcore.base.errors import DamagedError
from lmcore.dataset.manifest import Vocabulary
from lmcore.dataset.shard_text import ShardText
from lmcore.documents.parts import FATE, Part
from lmcore.documents.splits import SplitRule
from lmcore.sources.settings import Split
from lmcore.storage import layout
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store, Stored, StoredFile

NOT_CACHED = (
    "The cache does not have this version's documents. `lmcore prepare` on its recipe puts them there."
)


class ListedPart(Stored):
    source: str
    key: str  # of its kept rows and their splits
    part: Part  # with its text as the filters left it
    loaded: StoredFile  # the same rows before the filters
    rule: SplitRule
    splits: list[Split]  # in which it has rows
    has_samples: bool
    dropped: dict[str, int]
    drops_start: int  # in `rows_file` and `fates_file`
    set_aside: tuple[int, ...]  # rows that cleaning kept, and that proved to be broken records
    too_long: tuple[int, ...] = ()  # likewise, conversations that proved too long
    text_files: tuple[StoredFile, ...] = ()  # which hold its text, if the part does not


class Catalog(Stored):
    parts: list[ListedPart]  # in the merge's order, by which a duplicate names its copy
    rows_file: str
    fates_file: str
    reasons: list[str]  # by their codes
    vocabulary: Vocabulary | None = None  # of the parts' `text_files`

    def readable(self, listed: ListedPart) -> Part:
        """Return a listed part, knowing where its text is."""
        if listed.part.has_text:
            return listed.part
        assert self.vocabulary
        return listed.part.with_source(ShardText(self.vocabulary, [file.path for file in listed.text_files]))

    def fates(self, store: Store, listed: ListedPart) -> np.ndarray:
        """Return a FATE for every row of a part."""
        fates = np.zeros(listed.part.rows, FATE)
        fates["copy_part"] = -1
        rows = _read_array(store, self.rows_file, np.dtype("<i4"), listed)
        fates[rows] = _read_array(store, self.fates_file, FATE, listed)
        if listed.set_aside:
            fates["reason"][list(listed.set_aside)] = self.reasons.index("bad_record")
        if listed.too_long:
            fates["reason"][list(listed.too_long)] = self.reasons.index("too_long")
        return fates


class MediaPlace(NamedTuple):
    """Where a version has a picture or a clip."""

    file: str
    row_group: int
    row: int


class ShownMedia(Stored):
    """What the samples of one part show."""

    sets: list[list[MediaPlace]]  # by `media_set`


def read_catalog(store: Store, version: str) -> Catalog:
    """Return a version's catalog, or raise DamagedError."""
    try:
        name = layout.catalog(version)
        return _read_catalog(store.root, name, store.stamp(name))
    except FileNotFoundError:
        raise DamagedError(NOT_CACHED) from None


@functools.lru_cache(maxsize=2)
def _read_catalog(root: str, name: str, stamp: str) -> Catalog:
    if not (catalog := open_store(root).load_record(name, Catalog)):
        raise DamagedError(NOT_CACHED)
    return catalog


def _read_array(store: Store, name: str, dtype: np.dtype, listed: ListedPart) -> np.ndarray:
    if not (count := sum(listed.dropped.values())):
        return np.zeros(0, dtype)
    try:
        with store.open(name) as file:
            file.seek(listed.drops_start * dtype.itemsize)
            return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    except (FileNotFoundError, ValueError):
        raise DamagedError(NOT_CACHED) from None
