"""Finding training rows whose text is held out elsewhere.

Splitting by a hash keeps copies together, but a pinned source or a tail split does not. Nor does it keep a document
together with a vision sample that has it as an answer, since samples are split by their pictures.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmcore.base import stopping
from lmcore.documents.parts import Part, read_column
from lmcore.documents.samples import read_answer_hashes
from lmcore.documents.splits import NEVER, SplitRule, validation_starts
from lmcore.storage.store import Store


class SplitPart(NamedTuple):
    loaded: Part
    filtered: Part  # the same, unless a filter rewrote text
    rule: SplitRule
    kept: np.ndarray


class _HeldOut(NamedTuple):
    """Held-out texts, sorted by hash and then by start, so that a search finds the earliest held-out byte."""

    hashes: np.ndarray
    starts: np.ndarray  # the byte from which each is held out


def copies_of_held_out_text(store: Store, parts: Sequence[SplitPart]) -> Iterator[np.ndarray]:
    """Yield, for each part, which rows would train on text that another kept row holds out."""
    everything = _held_out(store, parts)
    # Two pictures may well have one answer, so answers are compared with documents alone.
    documents = everything
    if any(part.loaded.has_answers for part in parts):
        documents = _held_out(store, [part for part in parts if not part.loaded.has_answers])
    for part in parts:
        stopping.check()
        held = documents if part.loaded.has_answers else everything
        copies = np.zeros_like(part.kept)
        if len(held.hashes):
            starts = validation_starts(store, part.filtered, part.rule)
            for hashes, rows in _text_hashes(store, part):
                nearest = np.searchsorted(held.hashes, hashes).clip(max=len(held.hashes) - 1)
                copies[rows[(held.hashes[nearest] == hashes) & (held.starts[nearest] < starts[rows])]] = True
        yield copies & part.kept


def _held_out(store: Store, parts: Sequence[SplitPart]) -> _HeldOut:
    all_hashes, all_starts = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)]
    for part in parts:
        stopping.check()
        if part.rule.fixed_split != "train":
            starts = validation_starts(store, part.filtered, part.rule)
            held = part.kept & (starts != NEVER)
            for hashes, rows in _text_hashes(store, part):
                all_hashes.append(hashes[held[rows]])
                all_starts.append(starts[rows[held[rows]]])
    hashes, starts = np.concatenate(all_hashes), np.concatenate(all_starts)
    order = np.lexsort((starts, hashes))
    return _HeldOut(hashes[order], starts[order])


def _text_hashes(store: Store, part: SplitPart) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the hashes of a part's texts, with the row that each belongs to."""
    if part.loaded.has_answers:
        yield read_answer_hashes(store, part.loaded)
        return
    rows = np.arange(part.loaded.rows)
    yield read_column(store, part.filtered, "split_hash"), rows
    # A source that is exempt from the filters still holds out the text that they rewrite in another.
    if part.loaded != part.filtered:
        yield read_column(store, part.loaded, "split_hash"), rows
