"""Loading a unit: its documents are parsed once and cached as Parquet, in parts that suit one job each."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa
from pydantic import Field

from lmcore.base.arrays import offsets_of
from lmcore.documents.bad_records import BadRecords, SetAside
from lmcore.documents.parts import (
    Part,
    metadata_column,
    table_of,
    write_parts,
)
from lmcore.sources.files import InputFile, one_thread_for_tiny_files
from lmcore.sources.readers import fault, joined_files, read_records
from lmcore.sources.readers.fields import document_text, metadata_text
from lmcore.sources.readers.records import BATCH_BYTES, UNDECODABLE, Absent, Broken, Record, Texts
from lmcore.sources.units import Unit
from lmcore.storage.jobs import CachedJob, JobResult
from lmcore.storage.store import Store, StoredFile

PART_BYTES = 32 << 20
BATCH_ROWS = 1 << 16


class LoadedUnit(JobResult):
    parts: list[Part]
    set_aside: SetAside
    # By file, for those that lack one of several fields.
    absent: dict[str, Absent] = Field(default_factory=dict)
    # Only a table of samples has these.
    pack: StoredFile | None = None  # the pictures and clips that it holds as bytes
    columns: tuple[str, ...] = ()
    unused_keys: tuple[str, ...] = ()  # of its messages


@dataclass(frozen=True)
class LoadJob(CachedJob[LoadedUnit]):
    name, folder, result_type = "load documents", "documents", LoadedUnit

    unit: Unit
    skip_bad_records: bool

    @property
    def key(self) -> str:
        return self.unit.key

    @property
    def size(self) -> int:
        return self.unit.size

    @property
    def label(self) -> str:
        return self.unit.label

    def can_reuse(self, result: LoadedUnit) -> bool:
        return self.skip_bad_records or not result.set_aside.count

    def run(self, store: Store) -> LoadedUnit:
        absent: dict[str, Absent] = {}  # by file
        with ExitStack() as stack:
            bad = BadRecords(store, self.file("-bad.jsonl"), self.skip_bad_records, stack)
            # A tail split needs each file's size, so a group of files stays in one part.
            limit = PART_BYTES if len(self.unit.files) == 1 else float("inf")
            batches = stack.enter_context(closing(_batches(self.unit, bad, absent)))
            parts = list(write_parts(store, self.file(""), batches, limit))
        return LoadedUnit(parts=parts, set_aside=bad.result(), absent=_worth_keeping(absent))


def _worth_keeping(absent: dict[str, Absent]) -> dict[str, Absent]:
    """Keep the files that lack a field, and just one that has them all, which shows that the fields exist."""
    lacking = {name: fields for name, fields in absent.items() if any(fields.values())}
    whole = next((name for name, fields in absent.items() if fields and name not in lacking), None)
    return lacking | ({whole: absent[whole]} if whole else {})


def _documents(
    unit: Unit, file: InputFile, bad: BadRecords, absent: dict[str, Absent]
) -> Iterator[Record | Texts]:
    """Yield a file's usable documents. A Record's value is its text as UTF-8, then its metadata."""
    usable, undecodable, first_undecodable = 0, 0, 0
    absent_here = absent.setdefault(file.name, {}) if len(unit.request.fields) > 1 else None
    try:
        for item in read_records(file, unit.request, unit.span, absent_here):
            if isinstance(item, Record):
                text = document_text(item, unit.request.fields)
                metadata = [metadata_text(item, field) for field in unit.request.metadata]
                item = text if isinstance(text, Broken) else Record(item.line, (text, *metadata))
            if isinstance(item, Broken):
                bad.add(unit.source, file, item)
                if item.reason == UNDECODABLE:
                    undecodable, first_undecodable = undecodable + 1, first_undecodable or item.line
            else:
                usable += len(item.lines) if isinstance(item, Texts) else 1
                yield item
        # In another encoding, the few records that do decode are garbled, not good.
        if undecodable > usable > 0:
            raise fault(file, first_undecodable, UNDECODABLE)
    finally:
        file.check_unchanged()  # a file caught half written also looks broken, which would mislead


def _batches(unit: Unit, bad: BadRecords, absent: dict[str, Absent]) -> Generator[pa.Table, None, None]:
    batch_of_each = (offsets_of([file.size for file in unit.files])[:-1] // BATCH_BYTES).tolist()
    for _, run in groupby(zip(batch_of_each, unit.files, strict=True), itemgetter(0)):
        files = [file for _, file in run]
        if joined := joined_files.read(files, unit.request):
            yield table_of(joined[0], *joined[1])
            continue
        with one_thread_for_tiny_files(files):
            yield from _file_by_file(unit, files, bad, absent)


def _file_by_file(
    unit: Unit, files: list[InputFile], bad: BadRecords, absent: dict[str, Absent]
) -> Iterator[pa.Table]:
    rows: list[tuple] = []
    size = 0
    for file in files:
        for item in _documents(unit, file, bad, absent):
            if isinstance(item, Record):
                rows.append((file.name, item.line, *item.value))
                size += len(item.value[0])
            if rows and (isinstance(item, Texts) or size >= BATCH_BYTES or len(rows) >= BATCH_ROWS):
                yield _from_rows(rows, unit)
                rows, size = [], 0
            if isinstance(item, Texts) and len(item.lines):
                yield table_of(pa.repeat(file.name, len(item.lines)), item.lines, item.text)
    if rows:
        yield _from_rows(rows, unit)


def _from_rows(rows: list[tuple], unit: Unit) -> pa.Table:
    paths, lines, texts, *metadata = zip(*rows, strict=True)
    text = pa.array(texts, pa.large_binary()).view(pa.large_string())
    table = table_of(pa.array(paths, pa.string()), np.array(lines), text)
    for field, values in zip(unit.request.metadata, metadata, strict=True):
        table = table.append_column(metadata_column(field), pa.array(values, pa.string()))
    return table
