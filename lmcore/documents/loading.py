"""Loading a unit: its documents are parsed once and cached as Parquet, in parts that suit one task each."""

import json
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from lmcore.base import stopping
from lmcore.base.arrays import offsets_of, open_parquet, string_bytes
from lmcore.sources.files import InputFile, one_thread_for_tiny_files
from lmcore.sources.readers import fault, joined_files, read_records
from lmcore.sources.readers.fields import document_text, metadata_text
from lmcore.sources.readers.records import BATCH_BYTES, SKIP_HINT, UNDECODABLE, Absent, Broken, Record, Texts
from lmcore.sources.units import Unit
from lmcore.storage.store import Store, Stored, StoredFile

PART_BYTES = 32 << 20
BATCH_ROWS = 1 << 16
SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff"
SCHEMA = pa.schema(
    [
        ("path", pa.string()),
        ("line", pa.int64()),
        ("text_hash", pa.uint64()),
        ("split_hash", pa.uint64()),
        ("text_bytes", pa.int64()),
        ("empty", pa.bool_()),
        ("text", pa.large_string()),
    ]
)


class Part(Stored):
    """Documents of one file, or of a whole group of small ones."""

    file: StoredFile
    content: str  # a hash of the rows, so that the same documents are never tokenized twice
    row_groups: list[int]  # rows in each
    empty: int
    text_bytes: int

    @property
    def rows(self) -> int:
        return sum(self.row_groups)


class LoadedUnit(Stored):
    parts: list[Part]
    broken: int
    broken_file: StoredFile | None
    first_fault: str | None
    absent: dict[str, Absent]  # by file, for those that lack one of several fields

    @property
    def files(self) -> list[StoredFile]:
        return [part.file for part in self.parts] + ([self.broken_file] if self.broken_file else [])


@dataclass(frozen=True)
class LoadJob:
    store: Store
    unit: Unit
    skip_bad_records: bool

    @property
    def size(self) -> int:
        return self.unit.size

    @property
    def label(self) -> str:
        return self.unit.label


def record_name(unit: Unit) -> str:
    return f"cache/documents/{unit.key}.json"


def load_unit(job: LoadJob) -> LoadedUnit:
    store, unit = job.store, job.unit
    absent: dict[str, Absent] = {}  # by file
    with ExitStack() as stack:
        bad = BadRecords(store, f"cache/documents/{unit.key}-bad.jsonl", job.skip_bad_records, stack)
        # A tail split needs each file's size, so a group of files stays in one part.
        limit = PART_BYTES if len(unit.files) == 1 else float("inf")
        batches = stack.enter_context(closing(_batches(unit, bad, absent)))
        parts = list(write_parts(store, f"cache/documents/{unit.key}", batches, limit))
    loaded = LoadedUnit(
        parts=parts,
        broken=bad.count,
        broken_file=bad.describe(),
        first_fault=bad.first,
        absent=_worth_keeping(absent),
    )
    store.save_record(record_name(unit), loaded)
    return loaded


def _worth_keeping(absent: dict[str, Absent]) -> dict[str, Absent]:
    """Of the files that have every field, one is enough to show that the fields exist."""
    lacking = {name: fields for name, fields in absent.items() if any(fields.values())}
    whole = next((name for name, fields in absent.items() if fields and name not in lacking), None)
    return lacking | ({whole: absent[whole]} if whole else {})


def read_part(store: Store, part: Part, columns: list[str] | None = None) -> Iterator[pa.Table]:
    with store.open(part.file.path) as stream:
        file = open_parquet(stream)
        for index in range(file.num_row_groups):
            stopping.check()
            yield file.read_row_group(index, columns, use_threads=False)


def read_column(store: Store, part: Part, column: str) -> np.ndarray:
    with store.open(part.file.path) as stream:
        return open_parquet(stream).read([column], use_threads=False)[column].to_numpy()


class BadRecords:
    """Stops at the first broken record, or sets each aside in a file."""

    def __init__(self, store: Store, name: str, skip: bool, stack: ExitStack) -> None:
        self.store, self.name, self.skip, self.stack = store, name, skip, stack
        self.count = 0
        self.first: str | None = None
        self._file: IO[bytes] | None = None

    def add(self, source: str, file: InputFile, broken: Broken) -> None:
        if not self.skip:
            fields_or_encoding = broken.reason == UNDECODABLE or "Fields found" in broken.reason
            way_out = "" if fields_or_encoding else SKIP_HINT
            raise fault(file, broken.line, broken.reason + way_out)
        self._file = self._file or self.stack.enter_context(self.store.create(self.name))
        entry = {"source": source, "path": file.name, "line": broken.line, "reason": broken.reason}
        self._file.write(json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self.count += 1
        self.first = self.first or str(fault(file, *broken))

    def describe(self) -> StoredFile | None:
        return self.store.describe(self.name) if self.count else None


def _documents(
    unit: Unit, file: InputFile, bad: BadRecords, absent: dict[str, Absent]
) -> Iterator[Record | Texts]:
    """A file's usable documents. A Record's value is its text as UTF-8, then its metadata."""
    usable, undecodable, first_undecodable = 0, 0, 0
    own = absent.setdefault(file.name, {}) if len(unit.request.fields) > 1 else None
    try:
        for item in read_records(file, unit.request, unit.span, own):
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


def metadata_column(field: str) -> str:
    return f"metadata {field}"


def _from_rows(rows: list[tuple], unit: Unit) -> pa.Table:
    paths, lines, texts, *metadata = zip(*rows, strict=True)
    text = pa.array(texts, pa.large_binary()).view(pa.large_string())
    table = table_of(pa.array(paths, pa.string()), np.array(lines), text)
    for field, values in zip(unit.request.metadata, metadata, strict=True):
        table = table.append_column(metadata_column(field), pa.array(values, pa.string()))
    return table


def text_hashes(text: pa.LargeStringArray) -> np.ndarray:
    offsets, data = string_bytes(text)
    view, hash_of = data.data, xxhash.xxh3_64_intdigest
    return np.array([hash_of(view[start:end]) for start, end in pairwise(offsets.tolist())], np.uint64)


def split_hash(text: str) -> int:
    """Hash a text without the white space around it, and with LF for CRLF.

    Programs add and drop these as they save a text, which must not move it to the other split.
    """
    return xxhash.xxh3_64_intdigest(text.strip(SPACES).replace("\r\n", "\n").encode())


def split_hashes(text: pa.LargeStringArray, hashes: np.ndarray) -> np.ndarray:
    """Return each text's `split_hash`, without decoding any. `hashes` are those of the texts as they are."""
    offsets = string_bytes(text).offsets
    trimmed_offsets, trimmed = string_bytes(pc.utf8_trim(text, SPACES))
    hashes, view, bounds = hashes.copy(), trimmed.data, trimmed_offsets.tolist()
    # Only those that differ are hashed again, and only those with a CR are copied.
    rows = np.flatnonzero(np.diff(trimmed_offsets) != np.diff(offsets)).tolist()
    hashes[rows] = np.array(
        [xxhash.xxh3_64_intdigest(view[bounds[row] : bounds[row + 1]]) for row in rows], np.uint64
    )
    returns = np.flatnonzero(trimmed == ord("\r"))
    for row in np.unique(np.searchsorted(trimmed_offsets, returns, "right") - 1).tolist():
        hashes[row] = xxhash.xxh3_64_intdigest(
            bytes(view[bounds[row] : bounds[row + 1]]).replace(b"\r\n", b"\n")
        )
    return hashes


def table_of(paths: pa.Array, lines: np.ndarray, text: pa.LargeStringArray) -> pa.Table:
    sizes = np.diff(string_bytes(text).offsets)
    empty = pc.or_(sizes == 0, pc.utf8_is_space(text))
    hashes = text_hashes(text)
    return pa.table([paths, lines, hashes, split_hashes(text, hashes), sizes, empty, text], schema=SCHEMA)


def write_parts(store: Store, stem: str, batches: Iterator[pa.Table], limit: float) -> Iterator[Part]:
    number = 0
    while (batch := next(batches, None)) is not None:
        name = f"{stem}-{number}.parquet"
        hashers = [xxhash.xxh3_128() for _ in range(4)]
        groups, empty, size = [], 0, 0
        with (
            store.create(name) as file,
            pq.ParquetWriter(
                file, batch.schema, compression="lz4", use_dictionary=["path"], write_statistics=False
            ) as writer,
        ):
            while batch is not None:
                writer.write_table(batch, row_group_size=len(batch))
                offsets, paths = string_bytes(batch["path"].chunk(0).cast(pa.large_string()))
                columns = (np.diff(offsets), paths, batch["line"].to_numpy(), batch["text_hash"].to_numpy())
                for hasher, column in zip(hashers, columns, strict=True):
                    hasher.update(column.data)
                groups.append(len(batch))
                empty += pc.sum(batch["empty"]).as_py()
                size += int(batch["text_bytes"].to_numpy().sum())
                batch = next(batches, None) if size < limit else None
        content = xxhash.xxh3_128_hexdigest(b"".join(hasher.digest() for hasher in hashers))
        yield Part(
            file=store.describe(name), content=content, row_groups=groups, empty=empty, text_bytes=size
        )
        number += 1
