"""Parquet and Arrow files, of which only the columns asked for are read."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base import stopping
from lmcore.base.arrays import open_parquet
from lmcore.sources.readers.fields import matching, no_such_field
from lmcore.sources.readers.nesting import unnest
from lmcore.sources.readers.records import (
    BATCH_BYTES,
    MAX_RECORD_BYTES,
    Item,
    Record,
    Request,
    Span,
    Texts,
    Unreadable,
)
from lmcore.sources.readers.streams import Content

MAX_BATCH_ROWS = 1 << 14
STEP_ROWS = 128
MAX_STEP_BYTES = 64 << 20
PLAIN_ARRAYS = (pa.StringArray, pa.LargeStringArray)
LIST_ARRAYS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
SIZED_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def read(content: Content, request: Request) -> Iterator[Item]:
    return unnest(_read_rows(content, request), request)


def read_schema(content: Content) -> pa.Schema:
    with _seekable(content) as stream:
        return (
            open_parquet(stream).schema_arrow if content.format == "parquet" else _open_arrow(stream).schema
        )


@contextmanager
def _seekable(content: Content) -> Iterator[IO[bytes]]:
    """Unpack a compressed file to a temporary one, since both formats are read from their end."""
    if not content.is_compressed:
        yield content.stream
        return
    with tempfile.TemporaryFile() as unpacked:
        shutil.copyfileobj(content.stream, unpacked)
        unpacked.seek(0)
        yield unpacked


def _read_rows(content: Content, request: Request) -> Iterator[Record | Texts]:
    row = content.span.first_line if content.span else 1
    with _seekable(content) as stream:
        if content.format == "parquet":
            batches = _parquet_batches(stream, request, content.span)
        else:
            batches = _arrow_batches(stream, request)
        try:
            for batch in chain.from_iterable(map(_bounded, batches)):
                stopping.check()
                yield from _records(batch, row, request)
                row += len(batch)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None) is not None:
                raise
            raise Unreadable(
                f"it is not a whole {content.format.title()} file ({str(error).strip()})"
            ) from None


def _columns(schema: pa.Schema, request: Request) -> list[str]:
    if request.whole_rows:
        return schema.names
    columns = []
    for field in (*request.fields, *request.metadata, *request.keep):
        names = matching(field, schema.names) or matching(field.partition(".")[0], schema.names)
        if len(names) != 1 and field in request.fields:
            raise Unreadable(no_such_field(field, [leaf.name for top in schema for leaf in top.flatten()]))
        columns += names
    return list(dict.fromkeys(columns))


def _parquet_batches(stream: IO[bytes], request: Request, span: Span | None) -> Iterator[pa.RecordBatch]:
    file = open_parquet(stream, buffer_size=1 << 20)
    columns = _columns(file.schema_arrow, request)
    stays_encoded = all(
        pa.types.is_dictionary(field.type) for field in file.schema_arrow if field.name in columns
    )
    for group in range(span.start, span.end) if span else range(file.num_row_groups):
        for steps in _read_in_steps(file, group, columns, stays_encoded):
            yield pa.concat_batches(steps) if len(steps) > 1 else steps[0]


def _read_in_steps(
    file: Any, group: int, columns: list[str], stays_encoded: bool
) -> Iterator[list[pa.RecordBatch]]:
    """Read a row group a few rows at a time, and yield lists of about BATCH_BYTES.

    The metadata cannot say how many rows fit, since it counts a repeated value only once.
    """
    # No value is larger than its row group, so a small group is safe to read in larger steps.
    safe_rows = MAX_STEP_BYTES // max(1, file.metadata.row_group(group).total_byte_size)
    if stays_encoded:
        safe_rows = MAX_BATCH_ROWS
    steps: list[pa.RecordBatch] = []
    total_bytes = 0
    for batch in file.iter_batches(1, row_groups=[group], columns=columns, use_threads=False):
        size = _expanded_bytes(batch)
        rows = min(max(STEP_ROWS, safe_rows), len(batch) * BATCH_BYTES // max(1, size))
        file.reader.set_batch_size(max(1, rows))
        if steps and total_bytes + size > BATCH_BYTES:
            yield steps
            steps, total_bytes = [], 0
        steps.append(batch)
        total_bytes += size
    if steps:
        yield steps


def _open_arrow(stream: IO[bytes], **options: Any) -> pa.RecordBatchFileReader | pa.RecordBatchStreamReader:
    stream.seek(0)
    is_file = stream.read(6) == b"ARROW1"
    if not is_file:
        # A stream cut between two batches reads without complaint, but lacks its closing mark.
        stream.seek(max(0, stream.seek(0, 2) - 8))
        if stream.read()[-4:] != bytes(4):
            raise Unreadable("it is not a whole Arrow file (its end is missing)")
    stream.seek(0)
    return pa.ipc.open_file(stream, **options) if is_file else pa.ipc.open_stream(stream, **options)


def _arrow_batches(stream: IO[bytes], request: Request) -> Iterator[pa.RecordBatch]:
    schema = _open_arrow(stream).schema
    columns = _columns(schema, request)
    wanted = [number for number, name in enumerate(schema.names) if name in columns]
    reader = _open_arrow(stream, options=pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False))
    is_file = isinstance(reader, pa.RecordBatchFileReader)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch = batch.select(columns)
        batch.validate()
        yield batch


def _bounded(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield slices of the batch that stay small when their repeated values are expanded."""
    if len(batch) > 1 and (len(batch) > MAX_BATCH_ROWS or _expanded_bytes(batch) > BATCH_BYTES):
        yield from _bounded(batch.slice(0, len(batch) // 2))
        yield from _bounded(batch.slice(len(batch) // 2))
    else:
        yield batch


def _expanded_bytes(data: pa.RecordBatch | pa.Array) -> int:
    """Return the size with each value counted as often as it occurs, where a dictionary or a view stores it once."""
    if isinstance(data, pa.RecordBatch):
        return sum(map(_expanded_bytes, data.columns))
    if not len(data):
        return 0
    if isinstance(data, PLAIN_ARRAYS):
        return data.nbytes
    if isinstance(data, pa.StructArray):
        return sum(map(_expanded_bytes, data.flatten()))
    if isinstance(data, LIST_ARRAYS) and not isinstance(data, pa.MapArray):
        return _expanded_bytes(data.flatten())
    if isinstance(data, pa.DictionaryArray) and data.type.value_type in SIZED_TYPES:
        return pc.sum(pc.binary_length(data.dictionary).take(data.indices), min_count=0).as_py()
    if isinstance(data, pa.StringViewArray | pa.BinaryViewArray):
        # A view is four 32-bit numbers, of which the first is the value's length.
        views = np.frombuffer(data.buffers()[1], np.uint32, 4 * len(data), 16 * data.offset)
        return int(views[::4].sum())
    return data.nbytes


def _records(batch: pa.RecordBatch, first_row: int, request: Request) -> Iterator[Record | Texts]:
    is_one_text_column = (
        request.wants_one_field
        and batch.column(0).type in STRING_TYPES
        and matching(request.fields[0], batch.schema.names)
    )
    if is_one_text_column and batch.nbytes <= MAX_RECORD_BYTES:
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
