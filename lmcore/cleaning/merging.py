"""The job that records what cleaning decides across all parts: the rows that go, and the copies that stay."""

import functools
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from lmcore.base.hashing import digest
from lmcore.cleaning.candidates import Candidate, Drops
from lmcore.cleaning.reasons import FILTER_VERSION
from lmcore.cleaning.settings import CleanSettings
from lmcore.cleaning.verdicts import Example, Verdicts, cut_into_blocks, decide
from lmcore.documents.parts import read_rows_of_parts, start_of
from lmcore.storage import layout
from lmcore.storage.cache import JobCache
from lmcore.storage.jobs import UNWRITTEN, CachedJob, JobResult
from lmcore.storage.store import Store, StoredFile

EXAMPLE_CHARS = 400


class Merged(JobResult):
    rows: StoredFile  # int32
    fates: StoredFile  # a FATE for each of those rows
    reasons: list[str]  # by their codes
    examples: StoredFile
    drops: list[Drops]  # for each candidate


def merge(cache: JobCache, candidates: Sequence[Candidate], settings: CleanSettings) -> Merged:
    """Spread a large merge's steps over the executor. A small one takes them all in one job, which is quicker."""
    job = MergeJob(candidates, settings)
    if len(cut_into_blocks(candidates)) == 2 or cache.executor.dry_run or cache.has(job):
        return cache.results([job])[job.key]
    verdicts = decide(candidates, settings, cache.run, job.shared_folder)
    merged = cache.results([replace(job, verdicts=verdicts)])[job.key]
    cache.store.remove(job.shared_folder)
    return merged


@dataclass(frozen=True)
class MergeJob(CachedJob[Merged]):
    name, folder, result_type = "select documents", "clean", Merged

    candidates: Sequence[Candidate]
    settings: CleanSettings
    verdicts: Verdicts | None = None  # if other jobs have taken the steps, in `shared_folder`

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

    @property
    def shared_folder(self) -> str:
        return f"{layout.SCRATCH}/{self.key}"

    def run(self, store: Store) -> Merged:
        rows, fates, examples = self.file(".pack"), self.file("-fates.pack"), self.file(".jsonl")
        with self._decided(store) as (verdicts, shared):
            for name, topic in ((rows, "rows"), (fates, "fates")):
                with store.create(name) as joined:
                    for block in range(verdicts.block_count):
                        with shared.open(f"{self.shared_folder}/{topic}-{block}") as piece:
                            shutil.copyfileobj(piece, joined)
        with store.create(examples) as file:
            for example in self._lines(store, verdicts.examples):
                file.write(json.dumps(example, ensure_ascii=False).encode() + b"\n")
        return Merged(
            rows=store.describe(rows),
            fates=store.describe(fates),
            reasons=verdicts.reasons,
            examples=store.describe(examples),
            drops=verdicts.drops,
        )

    def preview(self, store: Store) -> Merged:
        with self._decided(store) as (verdicts, _):
            return Merged(
                rows=UNWRITTEN, fates=UNWRITTEN, reasons=[], examples=UNWRITTEN, drops=verdicts.drops
            )

    @contextmanager
    def _decided(self, store: Store) -> Iterator[tuple[Verdicts, Store]]:
        """Yield the verdicts, and the store that has their files."""
        if self.verdicts:
            yield self.verdicts, store
            return
        with tempfile.TemporaryDirectory() as folder:
            scratch = Store(folder)
            verdicts = decide(
                self.candidates,
                self.settings,
                lambda jobs: [job.run(store) for job in jobs],
                self.shared_folder,
                scratch,
            )
            yield verdicts, scratch

    def _lines(self, store: Store, examples: Sequence[Example]) -> Iterator[dict[str, object]]:
        """Yield the lines of dropped.jsonl."""
        rows = sorted({row for example in examples for row in (example.row, example.copy)} - {-1})
        excerpts = dict(zip(rows, self._excerpts(store, np.array(rows, np.int64)), strict=True))
        for _, reason, row, copy in examples:
            line = {"reason": reason, **excerpts[row]}
            yield line | {"kept": excerpts[copy]} if copy >= 0 else line

    def _excerpts(self, store: Store, rows: np.ndarray) -> Iterator[dict[str, object]]:
        parts = [candidate.part for candidate in self.candidates]
        for index, table in read_rows_of_parts(store, parts, rows, ["path", "line", "text"]):
            for path, line, text in zip(*table.columns, strict=True):
                place = {"source": self.candidates[index].source, "path": path.as_py(), "line": line.as_py()}
                yield place | {"text": start_of(text, EXAMPLE_CHARS)}
