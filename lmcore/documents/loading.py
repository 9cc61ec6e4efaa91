"""Loading a unit: its documents are parsed and masked once, and cached as Parquet in parts that suit one job each."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import Field

from lmcore.base.arrays import offsets_of
from lmcore.base.hashing import digest
from lmcore.chat.messages import USUAL_COLUMNS, Chat, read_chat
from lmcore.chat.values import RowError
from lmcore.documents.bad_records import BadRecords, SetAside
from lmcore.documents.kept_fields import FieldType, kept_values, type_of
from lmcore.documents.masks import Masked, Masking
from lmcore.documents.parts import Part, metadata_column, table_of, with_chats, write_parts
from lmcore.masking.masker import mask_message
from lmcore.masking.settings import MASK_VERSION, KindsToMask
from lmcore.sources.files import InputFile, one_thread_for_tiny_files
from lmcore.sources.readers import fault, joined_files, read_files
from lmcore.sources.readers.fields import MISSING, document_text, lookup, metadata_text
from lmcore.sources.readers.members import Member
from lmcore.sources.readers.reading import Found
from lmcore.sources.readers.records import (
    BATCH_BYTES,
    UNDECODABLE,
    Absent,
    Broken,
    Dropped,
    PassedOver,
    Record,
    Texts,
)
from lmcore.sources.registry import READERS
from lmcore.sources.units import Unit
from lmcore.storage.jobs import CachedJob, JobResult
from lmcore.storage.store import Store, StoredFile

PART_BYTES = 32 << 20
TEXTLESS_PARTS = 2  # of one unit, since reading a later one again means reading all those before it
BATCH_ROWS = 1 << 16
COLUMNAR = ("parquet", "arrow")
NO_ANSWER = "no_answer"  # the reason to drop a conversation in which every answer has weight 0


class LoadedUnit(JobResult):
    parts: list[Part]
    set_aside: SetAside
    masked: Masked = Field(default_factory=Masked)
    # By file, for those that lack one of several fields.
    absent: dict[str, Absent] = Field(default_factory=dict)
    passed_over: dict[str, str] = Field(default_factory=dict)  # why, by name, for what listing could not tell
    members: int = 0  # the files in archives and the sheets that were read
    kept_fields: list[tuple[str, FieldType]] = Field(default_factory=list)  # each with every type that it had
    chat_columns: list[str] = Field(default_factory=list)  # those of the source's `columns` that a record had
    # Of the jobs that `use_part` ran, so that the cache trusts their files. They have records of their own.
    other_results: list[JobResult] = Field(default_factory=list, exclude=True)
    # Only a table of samples or pairs has these.
    pack: StoredFile | None = None  # the pictures and clips that it holds as bytes
    columns: tuple[str, ...] = ()
    unused_keys: tuple[str, ...] = ()  # of its messages, or among the columns of its pairs


@dataclass(frozen=True)
class LoadJob(CachedJob[LoadedUnit]):
    name, folder, result_type = "load documents", "documents", LoadedUnit

    unit: Unit
    skip_bad_records: bool
    masks: KindsToMask
    processes: int  # that may extract text at once, for all jobs together
    stores_text: bool = field(default=True, kw_only=True)  # or leaves later stages to read the files again

    @cached_property
    def key(self) -> str:
        return digest(self.unit.key, MASK_VERSION, self.masks)

    @property
    def size(self) -> int:
        return self.unit.size

    @property
    def label(self) -> str:
        return self.unit.label

    def can_reuse(self, result: LoadedUnit) -> bool:
        if self.stores_text and not all(part.has_text for part in result.parts):
            return False
        return self.skip_bad_records or not result.set_aside.count

    def open_lists(self, store: Store, stack: ExitStack) -> tuple[BadRecords, Masking]:
        masking = Masking(self.masks, self.unit.source, store, self.file("-masks.jsonl"), stack)
        return BadRecords(store, self.file("-bad.jsonl"), self.skip_bad_records, stack), masking

    def run(self, store: Store) -> LoadedUnit:
        with ExitStack() as stack:
            loader = Loader(self.unit, self.processes, *self.open_lists(store, stack))
            batches = stack.enter_context(closing(loader.batches()))
            # A tail split needs each file's size, so a group of files stays in one part.
            limit = PART_BYTES if len(self.unit.files) == 1 else float("inf")
            textless_parts = 0 if self.stores_text else TEXTLESS_PARTS
            parts, other_results = [], []
            for part in write_parts(store, self.file(""), batches, limit, textless_parts):
                other_results += self.use_part(store, part)
                parts.append(part.with_source(None))
        return LoadedUnit(
            parts=parts,
            other_results=other_results,
            set_aside=loader.bad.result(),
            masked=loader.masking.result(),
            absent=_worth_keeping(loader.absent),
            passed_over=loader.passed_over,
            members=loader.members,
            kept_fields=sorted(loader.kept_fields),
            chat_columns=sorted(loader.chat_columns),
        )

    def use_part(self, store: Store, part: Part) -> list[JobResult]:
        """Do any later work on a part while its text is in memory, and return the results."""
        return []


def _worth_keeping(absent: dict[str, Absent]) -> dict[str, Absent]:
    """Keep the files that lack a field, and just one that has them all, which shows that the fields exist."""
    lacking = {
        name: {field: mask_message(reason) if reason else None for field, reason in fields.items()}
        for name, fields in absent.items()
        if any(fields.values())
    }
    whole = next((name for name, fields in absent.items() if fields and name not in lacking), None)
    return lacking | ({whole: absent[whole]} if whole else {})


def is_loose(format: str) -> bool:
    return format not in READERS or READERS[format].is_loose


def _without_nulls(value: Any) -> Any:
    """Leave out the fields that Arrow fills in, so that all of a column's objects have the same ones."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class _Row(NamedTuple):
    path: str
    line: int
    text: bytes
    no_text: str | None = None
    kept_fields: str | None = None
    metadata: Sequence[str | None] = ()
    chat: tuple[str, str] = ("", "")  # a conversation as JSON, and its first question


@dataclass
class Loader:
    """Reads a unit as tables of documents, and gathers what else a LoadedUnit says of it."""

    unit: Unit
    processes: int
    bad: BadRecords
    masking: Masking
    refuses_changed_files: bool = True
    absent: dict[str, Absent] = field(default_factory=dict)
    passed_over: dict[str, str] = field(default_factory=dict)
    members: int = 0
    kept_fields: set[tuple[str, FieldType]] = field(default_factory=set)
    chat_columns: set[str] = field(default_factory=set)

    def batches(self) -> Generator[pa.Table, None, None]:
        files = self.unit.files
        batch_of_each = (offsets_of([file.size for file in files])[:-1] // BATCH_BYTES).tolist()
        for _, run in groupby(zip(batch_of_each, files, strict=True), itemgetter(0)):
            some = [file for _, file in run]
            if joined := joined_files.read(some, self.unit.request):
                yield self._from_texts(*joined)
                continue
            try:
                with one_thread_for_tiny_files(some):
                    yield from self._file_by_file(some)
            finally:
                for file in some if self.refuses_changed_files else ():
                    file.check_unchanged()  # a file caught half written also looks broken, which would mislead

    def _file_by_file(self, files: list[InputFile]) -> Iterator[pa.Table]:
        rows: list[tuple[str, _Row]] = []  # each with its format
        size = 0
        with closing(
            read_files(files, self.unit.request, self.unit.span, self.absent, self.processes)
        ) as found:
            for _, of_a_file in groupby(found, lambda one: one.file.name):
                for file, format, item in self._usable(of_a_file):
                    if isinstance(item, _Row):
                        rows.append((format, item))
                        size += len(item.text)
                    if rows and (isinstance(item, Texts) or size >= BATCH_BYTES or len(rows) >= BATCH_ROWS):
                        yield self._from_rows(rows)
                        rows, size = [], 0
                    if isinstance(item, Texts) and len(item.lines):
                        yield self._from_texts(pa.repeat(file.name, len(item.lines)), item)
        if rows:
            yield self._from_rows(rows)

    def _usable(self, of_a_file: Iterator[Found]) -> Iterator[tuple[InputFile, str, _Row | Texts]]:
        """Yield one file's documents, and set its broken records aside."""
        usable, undecodable, first_undecodable = 0, 0, 0
        for file, format, item in of_a_file:
            result = self._row(file.name, format, item) if isinstance(item, Record) else item
            if isinstance(result, Dropped):
                result = _Row(file.name, result.line, b"", result.reason)
            if isinstance(result, _Row | Texts):
                usable += len(result.lines) if isinstance(result, Texts) else 1
                yield file, format, result
            elif isinstance(result, PassedOver):
                self.passed_over[file.name] = result.reason
            elif isinstance(result, Broken):
                self.bad.add(self.unit.source, file, result)
                if result.reason == UNDECODABLE:
                    undecodable, first_undecodable = undecodable + 1, first_undecodable or result.line
        if usable and isinstance(file, Member):
            self.members += 1
        # In another encoding, the few records that do decode are garbled, not good.
        if undecodable > usable > 0:
            raise fault(file, first_undecodable, UNDECODABLE)

    def _row(self, path: str, format: str, record: Record) -> _Row | Broken:
        request = self.unit.request
        chat = None
        if request.chat_columns:
            for name in self._named_columns:
                if name not in self.chat_columns and lookup(record.value, name) is not MISSING:
                    self.chat_columns.add(name)
            try:
                chat = read_chat(
                    _without_nulls(record.value) if format in COLUMNAR else record.value, request.chat_columns
                )
                chat, as_json = self._masked_chat(chat, path, record.line)
            except RowError as error:
                return Broken(record.line, str(error))
        text = chat.text.encode() if chat else document_text(record, request.fields)
        if isinstance(text, Broken):
            return text
        kept_fields = None
        fields = (*request.keep, "url") if format == "warc" else request.keep
        if fields and (values := kept_values(record.value, fields)):
            values = self.masking.value(values, path, record.line, is_loose(format))
            self.kept_fields.update((name, type_of(value)) for name, value in values.items())
            kept_fields = json.dumps(values, ensure_ascii=False)
        row = _Row(
            path,
            record.line,
            text,
            None,
            kept_fields,
            [metadata_text(record, name) for name in request.metadata],
        )
        if chat:
            return row._replace(
                no_text=None if chat.answers else NO_ANSWER, chat=(as_json, chat.first_question)
            )
        return row

    @cached_property
    def _named_columns(self) -> list[str]:
        parts = (self.unit.request.chat_columns or {}).items()
        return [name for part, names in parts for name in names if name not in USUAL_COLUMNS[part]]

    def _masked_chat(self, chat: Chat, path: str, line: int) -> tuple[Chat, str]:
        """Return a conversation with its values masked, and the same as JSON."""
        chat = Chat(*self.masking.value(list(chat), path, line))
        try:
            return chat, chat.to_json()
        except ValueError:
            raise RowError(
                f"it holds half of a character, as a cut emoji leaves, or else {UNDECODABLE}"
            ) from None

    def _from_texts(self, paths: pa.Array, texts: Texts) -> pa.Table:
        no = np.zeros(len(paths), bool)
        return table_of(paths, texts.lines, self.masking.texts(texts.text, paths, texts.lines, no, no))

    def _from_rows(self, rows: list[tuple[str, _Row]]) -> pa.Table:
        formats = np.array([format for format, _ in rows])
        names, numbers, texts, no_text, kept_fields, of_each, chats = zip(
            *(row for _, row in rows), strict=True
        )
        paths, lines = pa.array(names, pa.string()), np.array(numbers)
        text = pa.array(texts, pa.large_binary()).view(pa.large_string())
        loose = np.isin(formats, [format for format in set(formats.tolist()) if is_loose(format)])
        is_file = loose & (formats != "warc")
        if self.unit.request.chat_columns:  # whose texts come from messages that are masked already
            table = with_chats(table_of(paths, lines, text, None, no_text, kept_fields), chats)
        else:
            text = self.masking.texts(text, paths, lines, loose, is_file)
            table = table_of(paths, lines, text, is_file, no_text, kept_fields)
        for number, name in enumerate(self.unit.request.metadata):
            values = [metadata[number] if metadata else None for metadata in of_each]
            table = table.append_column(metadata_column(name), pa.array(values, pa.string()))
        return table
