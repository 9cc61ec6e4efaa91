"""Finding training documents whose text is held out elsewhere.

Splitting by a hash keeps copies together. A pinned source or a tail split does not, so there the copies are looked for.
Nor does it hold between documents and the answers of vision samples, which are split by their pictures.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from lmcore.base import stopping
from lmcore.documents.loading import Part, read_column
from lmcore.documents.splits import NEVER, SplitRule, validation_starts
from lmcore.sources.settings import Split
from lmcore.storage.store import Store


class SplitPart(NamedTuple):
    loaded: Part
    filtered: Part  # the same, unless a filter rewrote text
    rule: SplitRule
    kept: np.ndarray


class Answers(Protocol):
    """Samples of another kind, whose answers may also stand as documents."""

    @property
    def key(self) -> str: ...

    def answer_hashes(self, store: Store, split: Split) -> np.ndarray: ...


def held_out_answers(store: Store, parts: Sequence[SplitPart], answers: Sequence[Answers]) -> list[int]:
    """Return the hashes of the training answers that a document holds out."""
    held, _ = _held_out(store, parts, [])
    found = [np.intersect1d(one.answer_hashes(store, "train"), held) for one in answers]
    return sorted({hash for hashes in found for hash in hashes.tolist()})


def copies_of_held_out_text(
    store: Store, parts: Sequence[SplitPart], answers: Sequence[Answers]
) -> Iterator[np.ndarray]:
    """Yield, for each part, which rows would train on text that another kept row or an answer holds out."""
    known, earliest = _held_out(store, parts, answers)
    if not len(known):
        yield from (np.zeros_like(part.kept) for part in parts)
        return
    for part in parts:
        stopping.check()
        own_starts, copies = validation_starts(store, part.filtered, part.rule), np.zeros_like(part.kept)
        for column in _hashes(store, part):
            places = np.searchsorted(known, column).clip(max=len(known) - 1)
            copies |= (known[places] == column) & (earliest[places] < own_starts)
        yield copies & part.kept


def _held_out(
    store: Store, parts: Sequence[SplitPart], answers: Sequence[Answers]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash of each held-out text, and the byte from which it is held out.

    They are sorted so that a search finds, for each text, the copy that holds most of it out.
    """
    hashes = [np.zeros(0, np.uint64), *(one.answer_hashes(store, "validation") for one in answers)]
    starts = [np.zeros(sum(map(len, hashes)), np.int64)]
    for part in parts:
        stopping.check()
        if part.rule.everything != "train":
            own_starts = validation_starts(store, part.filtered, part.rule)
            held = part.kept & (own_starts != NEVER)
            for column in _hashes(store, part):
                hashes.append(column[held])
                starts.append(own_starts[held])
    known, earliest = np.concatenate(hashes), np.concatenate(starts)
    order = np.lexsort((earliest, known))
    return known[order], earliest[order]


def _hashes(store: Store, part: SplitPart) -> Iterator[np.ndarray]:
    """A source that is exempt from the filters still holds out the text that they rewrite in another."""
    yield read_column(store, part.filtered, "split_hash")
    if part.loaded != part.filtered:
        yield read_column(store, part.loaded, "split_hash")
