"""Finding training rows whose text is held out elsewhere.

Splitting by a hash keeps copies together, but a pinned source or a tail split does not. Nor does it keep a document
together with a vision sample that has it as an answer, since samples are split by their pictures.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmcore.base import stopping
from lmcore.cleaning.exchange import Exchange
from lmcore.documents.parts import Part, read_column
from lmcore.documents.samples import read_answer_hashes
from lmcore.documents.splits import NEVER, SplitRule, validation_starts
from lmcore.storage.store import Store

# A held-out text, with the byte from which it is.
HELD = np.dtype([("hash", "u8"), ("start", "i8"), ("is_answer", "?")], align=True)
HELD_AT_ONCE = 1 << 20


class SplitPart(NamedTuple):
    loaded: Part
    filtered: Part  # the same, unless a filter rewrote text
    rule: SplitRule
    kept: np.ndarray


def announce(store: Store, exchange: Exchange, parts: Sequence[SplitPart]) -> None:
    """Store the texts that a block holds out."""
    pieces = [np.zeros(0, HELD)]
    for part in parts:
        stopping.check()
        if part.rule.fixed_split != "train":
            starts = validation_starts(store, part.filtered, part.rule)
            is_held = part.kept & (starts != NEVER)
            for hashes, rows in _text_hashes(store, part):
                held = np.empty(np.count_nonzero(is_held[rows]), HELD)
                held["hash"], held["start"] = hashes[is_held[rows]], starts[rows[is_held[rows]]]
                held["is_answer"] = part.loaded.has_answers
                pieces.append(held)
    exchange.save("held", np.concatenate(pieces))


def copies_of_held_out_text(store: Store, exchange: Exchange, parts: Sequence[SplitPart]) -> np.ndarray:
    """Return which of a block's rows would train on text that another kept row holds out."""
    copies = [np.zeros_like(part.kept) for part in parts]
    for everything in _held_out(exchange):
        # Two pictures may well have one answer, so answers are compared with documents alone.
        documents = everything[~everything["is_answer"]]
        for part, is_copy in zip(parts, copies, strict=True):
            stopping.check()
            if len(held := documents if part.loaded.has_answers else everything):
                starts = validation_starts(store, part.filtered, part.rule)
                for hashes, rows in _text_hashes(store, part):
                    nearest = held[np.searchsorted(held["hash"], hashes).clip(max=len(held) - 1)]
                    is_copy[rows[(nearest["hash"] == hashes) & (nearest["start"] < starts[rows])]] = True
    return np.concatenate([is_copy & part.kept for part, is_copy in zip(parts, copies, strict=True)])


def _held_out(exchange: Exchange) -> Iterator[np.ndarray]:
    """Yield the held-out texts of all blocks, some at a time, sorted so that a search finds the earliest start."""
    pieces = []
    for block in range(exchange.count):
        pieces.append(exchange.load("held", HELD, block))
        if sum(map(len, pieces)) >= HELD_AT_ONCE or block == exchange.count - 1:
            held, pieces = np.concatenate(pieces), []
            yield held[np.lexsort((held["start"], held["hash"]))]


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
