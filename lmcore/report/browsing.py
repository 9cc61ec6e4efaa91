"""Paging through and searching the documents that a version kept and dropped."""

import functools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import offsets_of
from lmcore.base.errors import DamagedError, InputError
from lmcore.base.redaction import without_cut_secrets
from lmcore.cleaning.reasons import BAD_RECORD, KEPT, TOO_LONG
from lmcore.dataset.catalog import NOT_CACHED, ListedPart, MediaPlace, ShownMedia, read_catalog
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.dropped import dropped_examples
from lmcore.dataset.windows import explaining_damage
from lmcore.documents.parts import read_part
from lmcore.storage import layout
from lmcore.storage.store import Store, Stored

EXCERPT_CHARS, CHARS_BEFORE_MATCH = 360, 80
WHOLE_CHARS = 200_000  # of a document that is shown by itself


class Document(Stored):
    source: str
    path: str
    line: int
    reason: str = KEPT  # why it was dropped
    text: str  # an excerpt. Of a broken record, what is wrong with it
    skips_start: bool = False
    skips_end: bool = False
    place: tuple[int, int] | None = None  # its part and row. A broken record has none
    stayed: "Document | None" = None  # of a duplicate, the copy that was kept
    media: Sequence[MediaPlace] = ()


@dataclass(frozen=True)
class Query:
    show: Literal["kept", "dropped", "all"] = "kept"
    reason: str = ""  # of the dropped, only those with this one
    source: str = ""
    text: str = ""  # to find in a document or its file's name, in any case

    def takes(self, source: str, reason: str) -> bool:
        if self.source not in ("", source):
            return False
        if self.reason:
            return reason == self.reason
        return self.show == "all" or (reason == KEPT) == (self.show == "kept")


class Page(NamedTuple):
    """Positions count the documents that the query takes, whether or not they hold its text."""

    documents: list[Document]
    end: int  # the position to go on from
    total: int


class Browser:
    """Reads documents through a version's catalog. Make one for each request."""

    def __init__(self, store: Store, dataset: Dataset) -> None:
        self.store, self.dataset = store, dataset
        self.catalog = read_catalog(store, dataset.id)
        self._group = functools.lru_cache(maxsize=4)(self._read_group)
        self._fates = functools.lru_cache(maxsize=4)(
            lambda part: self.catalog.fates(store, self.catalog.parts[part])
        )
        self._media = functools.cache(self._read_media)

    def page(self, query: Query, start: int, size: int, seconds: float = float("inf")) -> Page:
        """Return up to `size` documents from a position on, or as many as `seconds` are enough to find."""
        deadline = time.monotonic() + seconds
        broken = sum(
            entry.dropped.get(BAD_RECORD, 0)
            for name, entry, _ in self.dataset.manifest.by_source()
            if query.takes(name, BAD_RECORD)
        )
        starts = broken + offsets_of([_count(part, query) for part in self.catalog.parts])
        documents, total = [], int(starts[-1])
        for end, document in self._scan(query, start, starts):
            if document:
                documents.append(document)
            if len(documents) == size or time.monotonic() > deadline:
                return Page(documents, end, total)
        return Page(documents, total, total)

    def document(self, part: int, row: int) -> Document:
        if not (0 <= part < len(self.catalog.parts) and 0 <= row < self.catalog.parts[part].part.rows):
            raise InputError("This version has no such document.")
        return self._document(part, row, WHOLE_CHARS)

    def _scan(self, query: Query, start: int, starts: np.ndarray) -> Iterator[tuple[int, Document | None]]:
        """Yield each match with the position after it, and now and then a position alone, to stop at."""
        if start < starts[0]:
            yield from self._scan_broken(query, start)
        for part in np.flatnonzero((np.diff(starts) > 0) & (starts[1:] > start)).tolist():
            listed = self.catalog.parts[part]
            taken = np.array([query.takes(listed.source, reason) for reason in self.catalog.reasons])
            taken[self.catalog.reasons.index(BAD_RECORD)] = False  # they came first, with what is wrong
            rows = np.flatnonzero(taken[self._fates(part)["reason"]])
            group_starts = offsets_of(listed.part.row_groups)
            bounds = np.maximum(np.searchsorted(rows, group_starts), start - starts[part])
            for group in np.flatnonzero(np.diff(bounds)).tolist():
                indices = np.arange(bounds[group], bounds[group + 1])
                if query.text:
                    holds = _holds(self._group(part, group), query.text)
                    indices = indices[holds[rows[indices] - group_starts[group]]]
                for index in indices.tolist():
                    document = self._document(part, int(rows[index]), EXCERPT_CHARS, query.text)
                    yield int(starts[part]) + index + 1, document
                yield int(starts[part] + bounds[group + 1]), None

    def _scan_broken(self, query: Query, start: int) -> Iterator[tuple[int, Document | None]]:
        examples = dropped_examples(self.dataset, BAD_RECORD)
        for end, broken in enumerate((one for one in examples if query.takes(one.source, BAD_RECORD)), 1):
            if end > start:
                matches = query.text.lower() in f"{broken.path}\n{broken.text}".lower()
                yield end, Document(**broken.model_dump()) if matches else None

    def _document(self, part: int, row: int, chars: int, wanted: str = "") -> Document:
        listed, (code, copy_part, copy_row) = self.catalog.parts[part], self._fates(part)[row].tolist()
        group_starts = offsets_of(listed.part.row_groups)
        group = int(np.searchsorted(group_starts, row, "right")) - 1
        table = self._group(part, group).slice(row - group_starts[group], 1)
        text, skips_start, skips_end = _excerpt(table["text"], chars, wanted)
        return Document(
            source=listed.source,
            path=table["path"][0].as_py(),
            line=table["line"][0].as_py(),
            reason=self.catalog.reasons[code],
            text=without_cut_secrets(text) if skips_start or skips_end else text,
            skips_start=skips_start,
            skips_end=skips_end,
            place=(part, row),
            stayed=self._document(copy_part, copy_row, EXCERPT_CHARS) if copy_part >= 0 else None,
            media=self._media(part)[table["media_set"][0].as_py()] if listed.has_samples else [],
        )

    def _read_group(self, part: int, group: int) -> pa.Table:
        listed = self.catalog.parts[part]
        columns = ["path", "line", "text", *(["media_set"] if listed.has_samples else [])]
        try:
            with explaining_damage(self.store, listed.part.file.path):
                (table,) = read_part(self.store, self.catalog.readable(listed), columns, [group])
                return table
        except DamagedError:
            raise DamagedError(NOT_CACHED) from None

    def _read_media(self, part: int) -> list[list[MediaPlace]]:
        if not (shown := self.store.load_record(layout.catalog_media(self.dataset.id, part), ShownMedia)):
            raise DamagedError(NOT_CACHED)
        return shown.sets


def _count(listed: ListedPart, query: Query) -> int:
    counts = Counter(listed.dropped) + Counter({TOO_LONG: len(listed.too_long)})
    counts[KEPT] = listed.part.rows - counts.total() - len(listed.set_aside)
    return sum(count for reason, count in counts.items() if query.takes(listed.source, reason))


def _holds(table: pa.Table, text: str) -> np.ndarray:
    in_text, in_path = (pc.match_substring(table[name], text, ignore_case=True) for name in ("text", "path"))
    return pc.or_(in_text, in_path).to_numpy()


def _excerpt(column: pa.ChunkedArray, chars: int, wanted: str) -> tuple[str, bool, bool]:
    """Return some of a column's one text, from just before `wanted`, and whether more comes before and after."""
    content, lead = column[0].as_buffer(), ""
    found = max(0, pc.find_substring(column, wanted, ignore_case=True)[0].as_py()) if wanted else 0
    if found:
        before = content[max(0, found - 4 * CHARS_BEFORE_MATCH) : found].to_pybytes()
        lead = before.decode(errors="ignore")[-CHARS_BEFORE_MATCH:]
    rest = content[found : found + 4 * chars].to_pybytes().decode(errors="ignore")[: chars - len(lead)]
    return lead + rest, len(lead.encode()) < found, found + len(rest.encode()) < content.size
