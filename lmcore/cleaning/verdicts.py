"""Why each row of every part is dropped, if it is. Of copies, the one in the earliest candidate stays.

The candidates are cut into blocks, and each step is a job for every block, so that no job's memory grows with the
dataset. The result does not depend on where the blocks end. Only near copies that are in doubt need their texts.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lmcore.base import stopping
from lmcore.base.arrays import as_array, offsets_of
from lmcore.cleaning import buckets, held_out, near_copies
from lmcore.cleaning.candidates import DROPPED_ROW, Candidate, Drops
from lmcore.cleaning.exchange import Exchange
from lmcore.cleaning.minhash import jaccard
from lmcore.cleaning.reasons import BAD_RECORD, DUPLICATE, HELD_OUT, NEAR_DUPLICATE, ReasonCodes
from lmcore.cleaning.settings import CleanSettings
from lmcore.documents.parts import FATE, Part, read_rows_of_parts
from lmcore.sources.extraction.failures import CAUSES
from lmcore.storage.jobs import Job
from lmcore.storage.store import Store, Stored

BLOCK_ROWS = 1 << 20
EXAMPLES = 50  # for each source and reason


class Example(NamedTuple):
    source: str
    reason: str
    row: int
    copy: int  # the row that stayed, or -1


class Verdicts(NamedTuple):
    """The outcome of all steps. The exchange's folder has each block's `rows` and `fates`, in the order of `drops`."""

    drops: list[Drops]  # for each candidate
    reasons: list[str]  # by their codes
    examples: list[Example]
    block_count: int


class _Parts(Stored):
    parts: list[Part]


def cut_into_blocks(candidates: Sequence[Candidate]) -> list[int]:
    """Return each block's first candidate, and then their number. A block has about BLOCK_ROWS rows."""
    blocks = offsets_of([candidate.part.rows for candidate in candidates])[:-1] // BLOCK_ROWS
    return [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), len(candidates)]


def decide(
    candidates: Sequence[Candidate],
    settings: CleanSettings,
    run: Callable[[Sequence["StepJob"]], Sequence[Any]],
    folder: str,
    scratch: Store | None = None,
) -> Verdicts:
    """Take the steps, with `run` for each one's jobs. They share `folder`, in `scratch` or else in the output."""
    starts, bounds = (
        offsets_of([candidate.part.rows for candidate in candidates]),
        cut_into_blocks(candidates),
    )
    merge = _Merge(starts, starts[bounds], settings, _may_hold_out_copies(candidates), ReasonCodes())

    def in_each_block(step: Callable[["Block"], Any]) -> Sequence[Any]:
        blocks = enumerate(pairwise(bounds))
        return run(
            [StepJob(step, merge, n, candidates[first:end], folder, scratch) for n, (first, end) in blocks]
        )

    def link(topics: list[str]) -> None:
        if len(bounds) > 2:
            in_each_block(partial(Block.link, topics=topics))

    merge = replace(merge, codes=ReasonCodes(chain(*in_each_block(Block.name_reasons))))
    in_each_block(Block.mark_rows)
    if settings.dedup != "none":
        link(["exact"])
        in_each_block(Block.find_exact_copies)
    for _ in range(near_copies.MAX_ROUNDS if settings.dedup == "near" else 0):
        in_each_block(Block.announce_bands)
        link(merge.next_round.topics)
        in_each_block(Block.compare_signatures)
        unresolved = in_each_block(Block.resolve_near_copies)
        merge = replace(merge, rounds=merge.rounds + 1)
        if not any(unresolved):
            break
    if merge.may_hold_out_copies:
        in_each_block(Block.list_held_out_text)
    drops, examples = zip(*in_each_block(Block.finish), strict=True)
    all_drops = list(chain(*drops))
    drop_starts = offsets_of([sum(one.counts.values()) for one in all_drops]).tolist()
    placed = [
        one.model_copy(update={"start": start}) for one, start in zip(all_drops, drop_starts, strict=False)
    ]
    return Verdicts(placed, merge.codes.names, _first_few(chain(*examples)), len(bounds) - 1)


def _may_hold_out_copies(candidates: Sequence[Candidate]) -> bool:
    """Return whether equal texts can fall in different splits."""
    if all(candidate.part.has_answers for candidate in candidates):
        return False
    rules = {(candidate.rule, candidate.part == candidate.loaded) for candidate in candidates}
    return len(rules) > 1 or any(rule.tail or rule.tail_share for rule, _ in rules)


def _first_few(examples: Iterator[Example]) -> list[Example]:
    counts, chosen = Counter[tuple[str, str]](), []
    for example in examples:
        counts[example[:2]] += 1
        # Every scan and locked file is named, since someone may want to mend it.
        if counts[example[:2]] <= EXAMPLES or example.reason in CAUSES:
            chosen.append(example)
    return chosen


@dataclass(frozen=True)
class _Merge:
    """What every block knows of the whole."""

    part_starts: np.ndarray  # each candidate's first row, and then the number of rows
    block_starts: np.ndarray
    settings: CleanSettings
    may_hold_out_copies: bool
    codes: ReasonCodes
    rounds: int = 0  # of finding near copies, so far

    @property
    def next_round(self) -> near_copies.Round:
        return near_copies.Round(self.rounds, self.settings.similarity)


@dataclass(frozen=True)
class StepJob(Job[Any]):
    name = "merge"

    step: Callable[["Block"], Any]
    merge: _Merge
    block: int
    candidates: Sequence[Candidate]
    folder: str
    scratch: Store | None

    @property
    def label(self) -> str:
        return f"block {self.block + 1:,}"

    def run(self, store: Store) -> Any:
        exchange = Exchange(self.scratch or store, self.folder, self.merge.block_starts, self.block)
        return self.step(Block(store, exchange, self.merge, self.candidates))


@dataclass(frozen=True)
class Block:
    """The steps, in their order. Each starts once the one before it has ended in every block."""

    store: Store
    exchange: Exchange
    merge: _Merge
    candidates: Sequence[Candidate]

    def name_reasons(self) -> list[str]:
        return list(dict.fromkeys(name for one, _ in self._parts() for name in one.reason_names(self.store)))

    def mark_rows(self) -> None:
        reasons = np.empty(self.exchange.size, np.uint8)
        for candidate, rows in self._parts():
            reasons[rows] = candidate.own_reasons(self.store, self.merge.codes)
        self.exchange.save("reasons", reasons)
        if self.merge.settings.dedup != "none" and self.exchange.count > 1:
            buckets.announce(self.exchange, "exact", *self._remaining_hashes())

    def link(self, topics: list[str]) -> None:
        for topic in topics:
            buckets.link(self.exchange, topic)

    def find_exact_copies(self) -> None:
        found = buckets.earlier_rows(self.exchange, "exact", *self._remaining_hashes())
        copies = np.full(self.exchange.size, -1, np.int64)
        copies[found.rows - self.exchange.first_row] = found.first
        self.exchange.save("copies", copies)
        if self.merge.settings.dedup == "near":
            self._begin_near_copies((self.exchange.load("reasons", np.uint8) == 0) & (copies < 0))

    def announce_bands(self) -> None:
        self.merge.next_round.announce(self.exchange)

    def compare_signatures(self) -> None:
        self.merge.next_round.compare(self.exchange, self._similarities)

    def resolve_near_copies(self) -> bool:
        return self.merge.next_round.resolve(self.exchange)

    def list_held_out_text(self) -> None:
        held_out.announce(self.store, self.exchange, self._split_parts(self._without_copies()[0]))

    def finish(self) -> tuple[list[Drops], list[Example]]:
        codes = self.merge.codes
        reasons, copies = self._without_copies()
        if self.merge.may_hold_out_copies:
            is_held = held_out.copies_of_held_out_text(self.store, self.exchange, self._split_parts(reasons))
            reasons[is_held] = codes[HELD_OUT]
        reasons[reasons == codes[BAD_RECORD]] = 0  # the job that encodes them sets them aside
        dropped = [np.flatnonzero(reasons[rows]) for _, rows in self._parts()]
        self.exchange.save("rows", np.concatenate([np.zeros(0, np.int64), *dropped]).astype(DROPPED_ROW))
        self.exchange.save("fates", self._fates(reasons[reasons > 0], copies[reasons > 0]))
        drops = [candidate.drops(self.store, reasons[rows], codes) for candidate, rows in self._parts()]
        return drops, _first_few(self._examples(reasons, copies))

    def _parts(self) -> Iterator[tuple[Candidate, slice]]:
        """Yield each candidate with its rows, counted from the block's first."""
        start = 0
        for candidate in self.candidates:
            stopping.check()
            yield candidate, slice(start, start + candidate.part.rows)
            start += candidate.part.rows

    def _remaining_hashes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the hashes and the numbers of the rows that are not dropped by themselves."""
        hashes = np.empty(self.exchange.size, np.uint64)
        for candidate, rows in self._parts():
            hashes[rows] = candidate.row_hashes(self.store)
        remaining = np.flatnonzero(self.exchange.load("reasons", np.uint8) == 0)
        return hashes[remaining], self.exchange.first_row + remaining

    def _begin_near_copies(self, is_compared: np.ndarray) -> None:
        table = np.zeros(self.exchange.size, near_copies.SIGNATURE)
        for candidate, rows in self._parts():
            if candidate.signatures:
                table[rows] = np.frombuffer(self.store.read(candidate.signatures.path), near_copies.SIGNATURE)
            else:  # samples with like words may show different pictures, and pairs may only share a passage
                is_compared[rows] = False
        near_copies.begin(self.exchange, table, self.exchange.first_row + np.flatnonzero(is_compared))
        parts = _Parts(parts=[candidate.part for candidate in self.candidates])
        self.exchange.store.write(self.exchange.name("parts"), parts.model_dump_json().encode())

    def _similarities(self, pairs: np.ndarray) -> np.ndarray:
        documents = np.unique(pairs)
        return jaccard(self._texts(documents), np.searchsorted(documents, pairs))

    def _texts(self, documents: np.ndarray) -> Iterator[pa.LargeStringArray]:
        """Read the documents with these numbers, which are in order, and may be in any block."""
        for block, rows in self.exchange.by_block(documents):
            listed = _Parts.model_validate_json(self.exchange.store.read(self.exchange.name("parts", block)))
            for _, table in read_rows_of_parts(self.store, listed.parts, rows, ["text"]):
                yield as_array(table["text"])

    def _without_copies(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's reason once duplicates are dropped, and the row that stays in its place, or -1."""
        exchange, codes, dedup = self.exchange, self.merge.codes, self.merge.settings.dedup
        reasons, copies = exchange.load("reasons", np.uint8).copy(), np.full(exchange.size, -1, np.int64)
        if dedup != "none":
            copies = exchange.load("copies", np.int64).copy()
            reasons[copies >= 0] = codes[DUPLICATE]
        if dedup == "near":
            # An exact copy points to the first of its kind, which may have gone since.
            firsts = np.where(copies >= 0, copies, exchange.first_row + np.arange(exchange.size))
            originals = near_copies.originals_of(exchange, self.merge.rounds, firsts)
            reasons[(originals >= 0) & (copies < 0)] = codes[NEAR_DUPLICATE]
            copies = np.where(originals >= 0, originals, copies)
        return reasons, copies

    def _split_parts(self, reasons: np.ndarray) -> list[held_out.SplitPart]:
        return [
            held_out.SplitPart(one.loaded, one.part, one.rule, reasons[rows] == 0)
            for one, rows in self._parts()
        ]

    def _fates(self, reasons: np.ndarray, copies: np.ndarray) -> np.ndarray:
        starts = self.merge.part_starts
        fates = np.empty(len(reasons), FATE)
        fates["reason"] = reasons
        fates["copy_part"] = np.searchsorted(starts, copies, "right") - 1
        fates["copy_row"] = np.where(copies < 0, -1, copies - starts[fates["copy_part"]])
        return fates

    def _examples(self, reasons: np.ndarray, copies: np.ndarray) -> Iterator[Example]:
        names = self.merge.codes.names
        for candidate, rows in self._parts():
            for code in (np.flatnonzero(np.bincount(reasons[rows])[1:]) + 1).tolist():
                wanted = None if names[code] in CAUSES else EXAMPLES
                for row in (rows.start + np.flatnonzero(reasons[rows] == code)[:wanted]).tolist():
                    yield Example(
                        candidate.source, names[code], self.exchange.first_row + row, int(copies[row])
                    )
