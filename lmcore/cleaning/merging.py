"""What cleaning decides across all parts: the rows that go, and for each duplicate, the copy that stays.

It holds numbers only. It reads text just for the examples that are shown, and for near copies that are in doubt.
"""

import functools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lmcore.base import stopping
from lmcore.base.arrays import as_array, offsets_of
from lmcore.base.hashing import digest
from lmcore.cleaning.filtering import Filtered
from lmcore.cleaning.held_out import SplitPart, copies_of_held_out_text
from lmcore.cleaning.minhash import COLUMNS, find_near_copies, jaccard
from lmcore.cleaning.reasons import (
    BAD_RECORD,
    CONTAMINATED,
    DUPLICATE,
    FILTER_VERSION,
    HELD_OUT,
    NEAR_DUPLICATE,
    ReasonCodes,
    reasons_before_filters,
)
from lmcore.cleaning.settings import CleanSettings
from lmcore.documents.parts import FATE, Part, read_column, read_part, read_rows, start_of
from lmcore.documents.splits import SplitRule, validation_starts
from lmcore.sources.extraction.failures import CAUSES
from lmcore.storage.jobs import UNWRITTEN, CachedJob, JobResult
from lmcore.storage.store import Store, Stored, StoredFile
from lmcore.vision.media import StoredMedia

EXAMPLES, EXAMPLE_CHARS = 50, 400  # for each source and reason


class Candidate(NamedTuple):
    """A part, with all that the merge needs to know about it."""

    source: str
    loaded: Part
    filtered: Filtered | None
    signatures: StoredFile | None
    rule: SplitRule
    media: Sequence[StoredMedia | str] = ()  # for each of the part's `media`: its pixels, or why it has none

    @property
    def part(self) -> Part:
        """The part with its text as the filters left it."""
        return self.filtered.part if self.filtered else self.loaded

    def row_hashes(self, store: Store) -> np.ndarray:
        """Return hashes that are equal for exact copies. Samples are copies only if their pixels are too."""
        hashes = read_column(store, self.part, "text_hash")
        if not self.part.has_samples:
            return hashes
        pixels = [
            item if isinstance(item, str) else (item.source_hash, item.pixel_hash) for item in self.media
        ]
        of_sets = [
            int(digest([pixels[n] for n in indices])[:16], 16) if indices else 0
            for indices in self.part.media_sets
        ]
        return hashes ^ np.array(of_sets, np.uint64)[read_column(store, self.part, "media_set")]


class Drops(Stored):
    """One part's dropped rows."""

    start: int  # in the merge's file of rows
    counts: dict[str, int]
    digest: str
    rewritten: int  # of the rows that stay


class Merged(JobResult):
    rows: StoredFile  # int32
    fates: StoredFile  # a FATE for each of those rows
    reasons: list[str]  # by their codes
    examples: StoredFile
    drops: list[Drops]  # for each candidate


@dataclass(frozen=True)
class MergeJob(CachedJob[Merged]):
    name, folder, result_type = "select documents", "clean", Merged

    candidates: Sequence[Candidate]
    settings: CleanSettings

    @functools.cached_property
    def key(self) -> str:
        parts = [
            (
                source,
                loaded.content,
                (filtered.part.content, filtered.verdicts.checksum, filtered.reasons) if filtered else None,
                signatures.checksum if signatures else None,
                rule,
                media,
            )
            for source, loaded, filtered, signatures, rule, media in self.candidates
        ]
        return digest("merge", FILTER_VERSION, parts, self.settings.dedup, self.settings.similarity)

    def run(self, store: Store) -> Merged:
        verdicts = Verdicts(store, self.candidates, self.settings)
        rows, fates, examples = self.file(".pack"), self.file("-fates.pack"), self.file(".jsonl")
        all_drops = []
        with store.create(rows) as rows_file, store.create(fates) as fates_file:
            for number, (drops, dropped_rows) in enumerate(verdicts.drops()):
                all_drops.append(drops)
                rows_file.write(dropped_rows.tobytes())
                fates_file.write(verdicts.fates(number, dropped_rows).tobytes())
        with store.create(examples) as file:
            for example in verdicts.examples():
                file.write(json.dumps(example, ensure_ascii=False).encode() + b"\n")
        return Merged(
            rows=store.describe(rows),
            fates=store.describe(fates),
            reasons=verdicts.codes.names,
            examples=store.describe(examples),
            drops=all_drops,
        )

    def preview(self, store: Store) -> Merged:
        all_drops = [drops for drops, _ in Verdicts(store, self.candidates, self.settings).drops()]
        return Merged(rows=UNWRITTEN, fates=UNWRITTEN, reasons=[], examples=UNWRITTEN, drops=all_drops)


class Verdicts:
    """Why each row of every part is dropped, if it is. Of copies, the one in the earliest candidate stays.

    Rows are numbered through all candidates. `reasons` has a code for each, and `duplicate_of` its copy's number.
    """

    def __init__(self, store: Store, candidates: Sequence[Candidate], settings: CleanSettings) -> None:
        self.store, self.candidates = store, candidates
        self.starts = offsets_of([candidate.part.rows for candidate in candidates])
        self.codes = ReasonCodes()
        count = self.starts[-1]
        self.reasons = np.zeros(count, np.uint8)
        for candidate, rows in self._parts():
            self.reasons[rows] = self._filter_reasons(candidate)
            if candidate.part.has_samples:
                self._mark_samples(candidate, rows)
        self.duplicate_of = np.zeros(0, np.int64)
        if settings.dedup != "none" and count:
            self.duplicate_of = np.full(count, -1, np.int32 if count < 2**31 - 1 else np.int64)
            self._drop_exact_copies()
            if settings.dedup == "near":
                self._drop_near_copies(settings.similarity)
        self._drop_copies_of_held_out_text()
        self.reasons[self.reasons == self.codes[BAD_RECORD]] = 0  # the job that encodes them sets them aside

    def drops(self) -> Iterator[tuple[Drops, np.ndarray]]:
        """Yield each candidate's counts, and its dropped rows."""
        names, start = self.codes.names, 0
        for candidate, rows in self._parts():
            dropped = np.flatnonzero(self.reasons[rows]).astype("<i4")
            counts = {
                names[code]: int(n) for code, n in enumerate(np.bincount(self.reasons[rows][dropped])) if n
            }
            checksum, rewritten = (
                xxhash.xxh3_128_hexdigest(dropped.tobytes()),
                self._rewritten(candidate, rows),
            )
            yield Drops(start=start, counts=counts, digest=checksum, rewritten=rewritten), dropped
            start += len(dropped)

    def fates(self, candidate: int, rows: np.ndarray) -> np.ndarray:
        """Return a FATE for each of a candidate's dropped rows."""
        numbers = self.starts[candidate] + rows
        copies = self.duplicate_of[numbers] if len(self.duplicate_of) else np.full(len(rows), -1)
        fates = np.empty(len(rows), FATE)
        fates["reason"] = self.reasons[numbers]
        fates["copy_part"] = np.searchsorted(self.starts, copies, "right") - 1
        fates["copy_row"] = np.where(copies < 0, -1, copies - self.starts[fates["copy_part"]])
        return fates

    def examples(self) -> Iterator[dict[str, object]]:
        """Yield the lines of dropped.jsonl."""
        names, shown, chosen = self.codes.names, Counter[tuple[str, int]](), []
        for candidate, rows in self._parts():
            for code in (np.flatnonzero(np.bincount(self.reasons[rows])[1:]) + 1).tolist():
                # Every scan and locked file is named, since someone may want to mend it.
                wanted = None if names[code] in CAUSES else EXAMPLES - shown[candidate.source, code]
                numbers = rows.start + np.flatnonzero(self.reasons[rows] == code)[:wanted]
                shown[candidate.source, code] += len(numbers)
                chosen += numbers.tolist()
        copies = self.duplicate_of[chosen].tolist() if len(self.duplicate_of) else [-1] * len(chosen)
        documents = np.setdiff1d(chosen + copies, [-1]).astype(np.int64)
        excerpts = dict(zip(documents.tolist(), self._excerpts(documents), strict=True))
        for number, copy in zip(chosen, copies, strict=True):
            example = {"reason": names[self.reasons[number]], **excerpts[number]}
            yield example | {"kept": excerpts[copy]} if copy >= 0 else example

    def _parts(self) -> Iterator[tuple[Candidate, slice]]:
        for candidate, start in zip(self.candidates, self.starts.tolist(), strict=False):
            stopping.check()
            yield candidate, slice(start, start + candidate.part.rows)

    def _filter_reasons(self, candidate: Candidate) -> np.ndarray | int:
        part, filtered = candidate.part, candidate.filtered
        if not filtered:
            if not part.empty:
                return 0
            names = reasons_before_filters(
                pa.concat_tables(read_part(self.store, part, ["empty", "no_text"]))
            )
            distinct = pa.array(names, pa.string()).dictionary_encode()
            return np.array([self.codes[name] for name in distinct.dictionary.to_pylist()])[distinct.indices]
        codes = np.array([self.codes[reason] for reason in filtered.reasons], np.uint8)
        reasons = codes[np.frombuffer(self.store.read(filtered.verdicts.path), np.uint8)]
        # Only training documents can leak an evaluation set.
        if (contaminated := reasons == self.codes[CONTAMINATED]).any():
            reasons[contaminated & (validation_starts(self.store, part, candidate.rule) == 0)] = 0
        return reasons

    def _mark_samples(self, candidate: Candidate, rows: slice) -> None:
        """Mark the samples whose media cannot be used, and those that would put a picture in both splits."""
        codes = np.zeros(len(candidate.part.media_sets), np.uint8)
        for number, indices in enumerate(candidate.part.media_sets):
            if any(isinstance(candidate.media[index], str) for index in indices):
                codes[number] = self.codes[BAD_RECORD]
            elif candidate.rule.by_media[number] is None:
                codes[number] = self.codes[HELD_OUT]
        by_media = codes[read_column(self.store, candidate.part, "media_set")]
        self.reasons[rows] = np.where(self.reasons[rows] == 0, by_media, self.reasons[rows])

    def _rewritten(self, candidate: Candidate, rows: slice) -> int:
        if candidate.part == candidate.loaded:
            return 0
        before, after = (
            read_column(self.store, part, "text_hash") for part in (candidate.loaded, candidate.part)
        )
        return int(np.count_nonzero((before != after) & (self.reasons[rows] == 0)))

    def _drop_exact_copies(self) -> None:
        hashes = np.empty(len(self.reasons), np.uint64)
        for candidate, rows in self._parts():
            hashes[rows] = candidate.row_hashes(self.store)
        remaining = np.flatnonzero(self.reasons == 0).astype(self.duplicate_of.dtype)
        order = remaining[np.argsort(hashes[remaining], kind="stable")]
        is_first = np.concatenate([[True], np.diff(hashes[order]) != 0])[: len(order)]
        firsts = np.maximum.accumulate(np.where(is_first, np.arange(len(order), dtype=order.dtype), 0))
        self.duplicate_of[order[~is_first]] = order[firsts[~is_first]]
        self.reasons[order[~is_first]] = self.codes[DUPLICATE]

    def _drop_near_copies(self, similarity: float) -> None:
        table = np.empty((len(self.reasons), COLUMNS), np.uint64)
        compared = self.reasons == 0
        for candidate, rows in self._parts():
            if candidate.signatures:
                signatures = self.store.read(candidate.signatures.path)
                table[rows] = np.frombuffer(signatures, np.uint64).reshape(-1, COLUMNS)
            else:  # samples with like words may show different pictures, and pairs may only share a passage
                compared[rows] = False
        if not len(remaining := np.flatnonzero(compared).astype(self.duplicate_of.dtype)):
            return
        near_copy_of = find_near_copies(table, remaining, similarity, self._similarities)
        del table
        # An exact copy points to the first of its kind, which may have gone now.
        follows = (self.duplicate_of >= 0) & (near_copy_of[self.duplicate_of] >= 0)
        self.duplicate_of[follows] = near_copy_of[self.duplicate_of[follows]]
        self.duplicate_of[near_copy_of >= 0] = near_copy_of[near_copy_of >= 0]
        self.reasons[near_copy_of >= 0] = self.codes[NEAR_DUPLICATE]

    def _similarities(self, pairs: np.ndarray) -> np.ndarray:
        documents = np.unique(pairs)
        return jaccard(self._texts(documents), np.searchsorted(documents, pairs))

    def _texts(self, documents: np.ndarray) -> Iterator[pa.LargeStringArray]:
        """Read the documents with these numbers, which are in order."""
        return (as_array(table["text"]) for _, table in self._rows(documents, ["text"]))

    def _drop_copies_of_held_out_text(self) -> None:
        if all(candidate.part.has_answers for candidate in self.candidates):
            return
        split_rules = {(candidate.rule, candidate.part == candidate.loaded) for candidate in self.candidates}
        if len(split_rules) == 1 and not any(rule.tail or rule.tail_share for rule, _ in split_rules):
            return  # equal texts all fall in one split
        parts = [
            SplitPart(candidate.loaded, candidate.part, candidate.rule, self.reasons[rows] == 0)
            for candidate, rows in self._parts()
        ]
        for (_, rows), copies in zip(self._parts(), copies_of_held_out_text(self.store, parts), strict=True):
            self.reasons[rows][copies] = self.codes[HELD_OUT]

    def _rows(self, documents: np.ndarray, columns: list[str]) -> Iterator[tuple[Candidate, pa.Table]]:
        bounds = np.searchsorted(documents, self.starts)
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            candidate, rows = self.candidates[index], documents[bounds[index] : bounds[index + 1]]
            for table in read_rows(self.store, candidate.part, rows - self.starts[index], columns):
                yield candidate, table

    def _excerpts(self, documents: np.ndarray) -> Iterator[dict[str, object]]:
        for candidate, table in self._rows(documents, ["path", "line", "text"]):
            for path, line, text in zip(*table.columns, strict=True):
                start = start_of(text, EXAMPLE_CHARS)
                yield {"source": candidate.source, "path": path.as_py(), "line": line.as_py(), "text": start}
