"""Finding training documents whose text is held out elsewhere.

Splitting by a hash keeps copies together. A pinned source or a tail split does not, so there the copies are looked for.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmcore import stopping
from lmcore.dataset.store import Store
from lmcore.documents.loading import Part, read_column
from lmcore.documents.splits import NEVER, SplitRule, validation_starts


class SplitPart(NamedTuple):
    loaded: Part
    filtered: Part  # the same, unless a filter rewrote text
    rule: SplitRule
    kept: np.ndarray


def copies_of_held_out_text(store: Store, parts: Sequence[SplitPart]) -> Iterator[np.ndarray]:
    """Yield, for each part, which rows would train on text that another kept row holds out."""
    hashes, starts = [], []
    for part in parts:
        stopping.check()
        if part.rule.everything != "train":
            own_starts = validation_starts(store, part.filtered, part.rule)
            held = part.kept & (own_starts != NEVER)
            for column in _hashes(store, part):
                hashes.append(column[held])
                starts.append(own_starts[held])
    if not sum(map(len, hashes)):
        yield from (np.zeros_like(part.kept) for part in parts)
        return

    # Sorted so that a search finds, for each text, the copy that holds most of it out.
    known, earliest = np.concatenate(hashes), np.concatenate(starts)
    order = np.lexsort((earliest, known))
    known, earliest = known[order], earliest[order]
    for part in parts:
        stopping.check()
        own_starts, copies = validation_starts(store, part.filtered, part.rule), np.zeros_like(part.kept)
        for column in _hashes(store, part):
            places = np.searchsorted(known, column).clip(max=len(known) - 1)
            copies |= (known[places] == column) & (earliest[places] < own_starts)
        yield copies & part.kept


def _hashes(store: Store, part: SplitPart) -> Iterator[np.ndarray]:
    """A source that is exempt from the filters still holds out the text that they rewrite in another."""
    yield read_column(store, part.filtered, "split_hash")
    if part.loaded != part.filtered:
        yield read_column(store, part.loaded, "split_hash")
