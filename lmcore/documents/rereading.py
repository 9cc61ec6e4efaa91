"""Reading a part's text from its input files again. For plain, local ones, that is cheaper than caching it."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pyarrow as pa

from lmcore.base.arrays import as_array
from lmcore.base.errors import FileChangedError, InputError
from lmcore.base.urls import is_url
from lmcore.documents.bad_records import BadRecords
from lmcore.documents.loading import LoadedUnit, Loader, LoadJob
from lmcore.documents.masks import Masking
from lmcore.documents.parts import StoredGroup, TextSource
from lmcore.sources.files import are_many_and_tiny, changed
from lmcore.sources.kinds import CODE_SUFFIXES, PROSE_SUFFIXES, suffix_of
from lmcore.sources.registry import READERS
from lmcore.sources.units import Unit
from lmcore.storage.store import Store

QUICK_FORMATS = ("jsonl", "parquet", "arrow", "text")
QUICK_SUFFIXES = PROSE_SUFFIXES.union(CODE_SUFFIXES, *(READERS[name].suffixes for name in QUICK_FORMATS))
SLOW_COMPRESSION = (".bz2", ".xz")


def is_quick_to_read(unit: Unit) -> bool:
    if not unit.request.wants_one_field or unit.request.format not in ("auto", *QUICK_FORMATS):
        return False
    if are_many_and_tiny(unit.files):
        return False
    return all(
        suffix_of(file.name) in QUICK_SUFFIXES
        and not (file.name.endswith(SLOW_COMPRESSION) or is_url(file.location))
        for file in unit.files
    )


def with_input_text(job: LoadJob, loaded: LoadedUnit) -> LoadedUnit:
    """Return a job's result with parts that can be read, whether or not they store their text."""
    if all(part.has_text for part in loaded.parts):
        return loaded
    parts, first_row = [], 0
    for part in loaded.parts:
        parts.append(part if part.has_text else part.with_source(InputText(job, first_row)))
        first_row += part.rows
    return loaded.model_copy(update={"parts": parts})


@dataclass(frozen=True, slots=True)
class InputText(TextSource):
    job: LoadJob
    first_row: int  # of the part, among the unit's

    def texts(self, store: Store, groups: Iterator[StoredGroup]) -> Iterator[pa.LargeStringArray]:
        with closing(self._batches(store)) as batches:
            passed = 0  # rows of the unit that come before those in `pending`
            pending: list[pa.Table] = []
            for group in groups:
                start = self.first_row + group.first_row
                while passed + sum(map(len, pending)) < start + len(group.table):
                    if (batch := next(batches, None)) is None:
                        raise self._changed_error()
                    pending.append(batch)
                    while pending and passed + len(pending[0]) <= start:
                        passed += len(pending.pop(0))
                rows = pa.concat_tables(pending).slice(start - passed, len(group.table))
                if not rows["text_hash"].equals(group.table["text_hash"]):
                    raise self._changed_error()
                yield as_array(rows["text"])

    def _batches(self, store: Store) -> Generator[pa.Table, None, None]:
        job = self.job
        with ExitStack() as stack:
            # What is broken or masked was listed when the unit was loaded.
            bad, masking = BadRecords(store, None, True, stack), Masking(job.masks, "", store, None, stack)
            try:
                # The hashes show whether the same documents come, as they do from a file that has only grown.
                yield from Loader(
                    job.unit, job.processes, bad, masking, refuses_changed_files=False
                ).batches()
            except InputError:
                raise self._changed_error() from None

    def _changed_error(self) -> FileChangedError:
        """Return the error for the first file that has changed."""
        for file in self.job.unit.files:
            try:
                file.check_unchanged()
            except FileChangedError as error:
                return error
        return changed(self.job.unit.files[0].location)
