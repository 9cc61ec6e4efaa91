"""What cleaning decides across all parts: the rows that go, and for each duplicate, the copy that stays.

It holds numbers only. It reads text just for the examples that are shown, and for near copies that are in doubt.
"""

import functools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lmcore.base import stopping
from lmcore.base.arrays import offsets_of, open_parquet, single
from lmcore.cleaning.held_out import Answers, SplitPart, copies_of_held_out_text, held_out_answers
from lmcore.cleaning.minhash import COLUMNS, find_near_copies
from lmcore.cleaning.parts import Filtered
from lmcore.cleaning.reasons import CONTAMINATED, DUPLICATE, EMPTY, HELD_OUT, NEAR_DUPLICATE, ReasonCodes
from lmcore.cleaning.settings import CleanSettings
from lmcore.cleaning.similarity import jaccard
from lmcore.documents.loading import Part, read_column
from lmcore.documents.splits import SplitRule, validation_starts
from lmcore.storage.store import Store, Stored, StoredFile

EXAMPLES, EXAMPLE_CHARS = 50, 400  # for each source and reason


class Candidate(NamedTuple):
    source: str
    loaded: Part
    filtered: Filtered | None
    signatures: StoredFile | None
    rule: SplitRule

    @property
    def part(self) -> Part:
        """With its text as the filters left it."""
        return self.filtered.part if self.filtered else self.loaded


class Drops(Stored):
    """One part's dropped rows."""

    start: int  # in the merge's file of rows
    counts: dict[str, int]
    digest: str
    rewritten: int  # of the rows that stay


class Merged(Stored):
    rows: StoredFile  # int32
    examples: StoredFile
    drops: list[Drops]  # for each candidate
    held_out_answers: list[int]  # hashes

    @property
    def files(self) -> list[StoredFile]:
        return [self.rows, self.examples]


class Verdicts:
    """Of copies, the one in the earliest candidate stays."""

    def __init__(
        self,
        store: Store,
        candidates: Sequence[Candidate],
        settings: CleanSettings,
        answers: Sequence[Answers] = (),
    ) -> None:
        self.store, self.candidates = store, candidates
        self.starts = offsets_of([candidate.part.rows for candidate in candidates])
        self.codes = ReasonCodes()
        self.reasons = np.zeros(self.starts[-1], np.uint8)
        for candidate, rows in self._parts():
            self.reasons[rows] = self._own_reasons(candidate)
        self.stayed = np.zeros(0, np.int64)
        if settings.dedup != "none" and len(self.reasons):
            self.stayed = np.full(
                len(self.reasons), -1, np.int32 if len(self.reasons) < 2**31 - 1 else np.int64
            )
            self._drop_exact_copies()
            if settings.dedup == "near":
                self._drop_near_copies(settings.similarity)
        self._drop_copies_of_held_out_text(answers)
        self.held_out_answers = held_out_answers(store, self._split_parts(), answers) if answers else []

    def drops(self) -> Iterator[tuple[Drops, np.ndarray]]:
        names, start = self.codes.names, 0
        for candidate, rows in self._parts():
            dropped = np.flatnonzero(self.reasons[rows]).astype("<i4")
            counts = {
                names[code]: int(n) for code, n in enumerate(np.bincount(self.reasons[rows][dropped])) if n
            }
            digest, rewritten = xxhash.xxh3_128_hexdigest(dropped.tobytes()), self._rewritten(candidate, rows)
            yield Drops(start=start, counts=counts, digest=digest, rewritten=rewritten), dropped
            start += len(dropped)

    def examples(self) -> Iterator[dict[str, Any]]:
        names, shown = self.codes.names, Counter[tuple[str, int]]()
        document = functools.partial(self._document, functools.lru_cache(maxsize=4)(self._group))
        for candidate, rows in self._parts():
            for code in (np.flatnonzero(np.bincount(self.reasons[rows])[1:]) + 1).tolist():
                wanted = EXAMPLES - shown[candidate.source, code]
                for row in rows.start + np.flatnonzero(self.reasons[rows] == code)[:wanted]:
                    shown[candidate.source, code] += 1
                    kept = (
                        {"kept": document(self.stayed[row])}
                        if len(self.stayed) and self.stayed[row] >= 0
                        else {}
                    )
                    yield {"reason": names[code], **document(row), **kept}

    def _parts(self) -> Iterator[tuple[Candidate, slice]]:
        for candidate, start in zip(self.candidates, self.starts.tolist(), strict=False):
            stopping.check()
            yield candidate, slice(start, start + candidate.part.rows)

    def _own_reasons(self, candidate: Candidate) -> np.ndarray | int:
        part, filtered = candidate.part, candidate.filtered
        if not filtered:
            return read_column(self.store, part, "empty") * self.codes[EMPTY] if part.empty else 0
        codes = np.array([self.codes[reason] for reason in filtered.reasons], np.uint8)
        reasons = codes[np.frombuffer(self.store.read(filtered.verdicts.path), np.uint8)]
        if (contaminated := reasons == self.codes[CONTAMINATED]).any():
            reasons[contaminated & (validation_starts(self.store, part, candidate.rule) == 0)] = 0
        return reasons

    def _rewritten(self, candidate: Candidate, rows: slice) -> int:
        if candidate.part == candidate.loaded:
            return 0
        before, after = (
            read_column(self.store, part, "text_hash") for part in (candidate.loaded, candidate.part)
        )
        return int(np.count_nonzero((before != after) & (self.reasons[rows] == 0)))

    def _remaining(self) -> np.ndarray:
        return np.flatnonzero(self.reasons == 0).astype(self.stayed.dtype)

    def _drop_exact_copies(self) -> None:
        hashes = np.empty(len(self.reasons), np.uint64)
        for candidate, rows in self._parts():
            hashes[rows] = read_column(self.store, candidate.part, "text_hash")
        remaining = self._remaining()
        order = remaining[np.argsort(hashes[remaining], kind="stable")]
        opens = np.concatenate([[True], np.diff(hashes[order]) != 0])[: len(order)]
        firsts = np.maximum.accumulate(np.arange(len(order), dtype=order.dtype) * opens)
        self.stayed[order[~opens]] = order[firsts[~opens]]
        self.reasons[order[~opens]] = self.codes[DUPLICATE]

    def _drop_near_copies(self, similarity: float) -> None:
        if not len(remaining := self._remaining()):
            return
        table = np.empty((len(self.reasons), COLUMNS), np.uint64)
        for candidate, rows in self._parts():
            assert candidate.signatures
            table[rows] = np.frombuffer(self.store.read(candidate.signatures.path), np.uint64).reshape(
                -1, COLUMNS
            )
        stayed = find_near_copies(table, remaining, similarity, self._similarities)
        del table
        # An exact copy points to the first of its kind, which may have gone now.
        follows = (self.stayed >= 0) & (stayed[self.stayed] >= 0)
        self.stayed[follows] = stayed[self.stayed[follows]]
        self.stayed[stayed >= 0] = stayed[stayed >= 0]
        self.reasons[stayed >= 0] = self.codes[NEAR_DUPLICATE]

    def _similarities(self, pairs: np.ndarray) -> np.ndarray:
        documents = np.unique(pairs)
        return jaccard(self._texts(documents), np.searchsorted(documents, pairs))

    def _texts(self, documents: np.ndarray) -> Iterator[pa.LargeStringArray]:
        """Read the documents with these numbers, which are in order."""
        for place, (candidate, rows) in enumerate(self._parts()):
            starts = rows.start + offsets_of(candidate.part.row_groups)
            bounds = np.searchsorted(documents, starts)
            for group in np.flatnonzero(np.diff(bounds)).tolist():
                wanted = documents[bounds[group] : bounds[group + 1]] - starts[group]
                yield single(self._group(place, group)["text"].take(wanted))

    def _split_parts(self) -> list[SplitPart]:
        return [
            SplitPart(one.loaded, one.part, one.rule, self.reasons[rows] == 0) for one, rows in self._parts()
        ]

    def _drop_copies_of_held_out_text(self, answers: Sequence[Answers]) -> None:
        ways = {(one.rule, one.part == one.loaded) for one in self.candidates}
        if len(ways) == 1 and not answers and not any(rule.tail or rule.tail_share for rule, _ in ways):
            return  # equal texts fare alike
        found = copies_of_held_out_text(self.store, self._split_parts(), answers)
        for (_, rows), copies in zip(self._parts(), found, strict=True):
            self.reasons[rows][copies] = self.codes[HELD_OUT]

    def _group(self, place: int, group: int) -> Any:
        with self.store.open(self.candidates[place].part.file.path) as stream:
            return open_parquet(stream).read_row_group(group, ["path", "line", "text"], use_threads=False)

    def _document(self, read_group: Any, number: int) -> dict[str, Any]:
        place = int(np.searchsorted(self.starts, number, "right")) - 1
        groups, row = offsets_of(self.candidates[place].part.row_groups), int(number - self.starts[place])
        group = int(np.searchsorted(groups, row, "right")) - 1
        path, line, text = (column[row - int(groups[group])] for column in read_group(place, group).columns)
        start = text.as_buffer()[: 4 * EXAMPLE_CHARS].to_pybytes().decode(errors="ignore")[:EXAMPLE_CHARS]
        return {
            "source": self.candidates[place].source,
            "path": path.as_py(),
            "line": line.as_py(),
            "text": start,
        }


@dataclass(frozen=True)
class MergeJob:
    store: Store
    key: str
    candidates: Sequence[Candidate]
    settings: CleanSettings
    answers: Sequence[Answers]
    size, label = 0, ""  # how long it takes is not known

    @property
    def record_name(self) -> str:
        return f"cache/clean/{self.key}.json"


def write_merge(job: MergeJob) -> Merged:
    store, key, verdicts = job.store, job.key, Verdicts(job.store, job.candidates, job.settings, job.answers)
    rows, examples, drops = f"cache/clean/{key}.pack", f"cache/clean/{key}.jsonl", []
    with store.create(rows) as file:
        for found, dropped in verdicts.drops():
            drops.append(found)
            file.write(dropped.tobytes())
    with store.create(examples) as file:
        file.writelines(json.dumps(one, ensure_ascii=False).encode() + b"\n" for one in verdicts.examples())
    merged = Merged(
        rows=store.describe(rows),
        examples=store.describe(examples),
        drops=drops,
        held_out_answers=verdicts.held_out_answers,
    )
    store.save_record(job.record_name, merged)
    return merged
