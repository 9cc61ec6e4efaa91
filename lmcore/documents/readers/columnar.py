"""Parquet and Arrow files, of which only the columns asked for are read."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore import stopping
from lmcore.arrays import open_parquet
from lmcore.documents.readers.fields import matching, no_such_field
from lmcore.documents.readers.records import (
    BATCH_BYTES,
    MAX_RECORD_BYTES,
    Record,
    Request,
    Span,
    Texts,
    Unreadable,
)

MAX_BATCH_ROWS = 1024  # metadata understates the size of rows that repeat
STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def read(
    stream: IO[bytes], request: Request, format: str, compressed: bool = False, span: Span | None = None
) -> Iterator[Record | Texts]:
    with ExitStack() as stack:
        if compressed:  # both formats start from their footer, and an archive cannot seek
            plain = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, plain)
            plain.seek(0)
            stream = plain
        row = span.first_line if span else 1
        batches = (
            _parquet_batches(stream, request, span)
            if format == "parquet"
            else _arrow_batches(stream, request)
        )
        try:
            for batch in batches:
                stopping.check()
                yield from _records(batch, row, request)
                row += len(batch)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None) is not None:
                raise
            raise Unreadable(f"it is not a whole {format.title()} file ({str(error).strip()})") from None


def _columns(schema: pa.Schema, request: Request) -> list[str]:
    if request.whole_rows:
        return schema.names
    columns = []
    for field in request.fields:
        found = matching(field, schema.names) or matching(field.partition(".")[0], schema.names)
        if len(found) != 1:
            raise Unreadable(no_such_field(field, [leaf.name for top in schema for leaf in top.flatten()]))
        columns += found
    for field in request.metadata:
        columns += matching(field, schema.names) or matching(field.partition(".")[0], schema.names)
    return list(dict.fromkeys(columns))


def _parquet_batches(stream: IO[bytes], request: Request, span: Span | None) -> Iterator[pa.RecordBatch]:
    file = open_parquet(stream, buffer_size=1 << 20)
    columns = _columns(file.schema_arrow, request)
    for index in range(span.start, span.end) if span else range(file.num_row_groups):
        group = file.metadata.row_group(index)
        rows = min(MAX_BATCH_ROWS, max(1, group.num_rows * BATCH_BYTES // max(1, group.total_byte_size)))
        yield from file.iter_batches(rows, row_groups=[index], columns=columns, use_threads=False)


def _arrow_batches(stream: IO[bytes], request: Request) -> Iterator[pa.RecordBatch]:
    has_footer = stream.read(6) == b"ARROW1"
    if not has_footer:
        # A stream cut between two batches reads without complaint, but lacks its closing mark.
        stream.seek(max(0, stream.seek(0, 2) - 8))
        if stream.read()[-4:] != bytes(4):
            raise Unreadable("it is not a whole Arrow file (its end is missing)")
    stream.seek(0)
    reader = pa.ipc.open_file(stream) if has_footer else pa.ipc.open_stream(stream)
    columns = _columns(reader.schema, request)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader:
        batch = batch.select(columns)
        batch.validate()
        rows = max(1, len(batch) * BATCH_BYTES // max(1, batch.nbytes))
        for start in range(0, len(batch), rows):
            yield batch.slice(start, rows)


def _records(batch: pa.RecordBatch, first_row: int, request: Request) -> Iterator[Record | Texts]:
    simple = (
        not (request.whole_rows or request.metadata)
        and len(request.fields) == 1
        and batch.column(0).type in STRING_TYPES
    )
    if simple and matching(request.fields[0], batch.schema.names) and batch.nbytes <= MAX_RECORD_BYTES:
        text = pc.fill_null(batch.column(0).cast(pa.large_string()), "")
        try:
            text.validate(full=True)
        except pa.ArrowInvalid:  # go row by row, to name the one that is not UTF-8
            batch = pa.record_batch([text.view(pa.large_binary())], names=batch.schema.names)
        else:
            yield Texts(np.arange(first_row, first_row + len(text)), text)
            return
    try:
        rows = batch.to_pylist()
    except UnicodeDecodeError:
        raise Unreadable("a text column holds bytes that are not UTF-8", first_row) from None
    yield from (Record(number, row) for number, row in enumerate(rows, first_row))
