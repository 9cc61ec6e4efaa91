"""Parquet and Arrow files, of which only the columns asked for are read."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base import stopping
from lmcore.base.arrays import open_parquet
from lmcore.sources.readers.fields import matching, no_such_field
from lmcore.sources.readers.records import (
    BATCH_BYTES,
    MAX_RECORD_BYTES,
    Record,
    Request,
    Span,
    Texts,
    Unreadable,
)

MAX_BATCH_ROWS = 1 << 14
STEP_ROWS, MAX_STEP_BYTES = 128, 64 << 20
PLAIN_ARRAYS = (pa.StringArray, pa.LargeStringArray)
LIST_ARRAYS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
SIZED_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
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
            for batch in chain.from_iterable(map(_bounded, batches)):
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
    """Read a few rows at a time and join them, since the metadata counts a value that repeats only once."""
    file = open_parquet(stream, buffer_size=1 << 20)
    columns = _columns(file.schema_arrow, request)
    stays_encoded = all(pa.types.is_dictionary(one.type) for one in file.schema_arrow if one.name in columns)
    for index in range(span.start, span.end) if span else range(file.num_row_groups):
        # No value is larger than its row group, so a small group is safe to read in larger steps.
        safe_rows = MAX_STEP_BYTES // max(1, file.metadata.row_group(index).total_byte_size)
        if stays_encoded:
            safe_rows = MAX_BATCH_ROWS
        held: list[pa.RecordBatch] = []
        held_bytes = 0
        for batch in file.iter_batches(1, row_groups=[index], columns=columns, use_threads=False):
            size = _expanded_bytes(batch)
            rows = min(max(STEP_ROWS, safe_rows), len(batch) * BATCH_BYTES // max(1, size))
            file.reader.set_batch_size(max(1, rows))
            if held and held_bytes + size > BATCH_BYTES:
                yield pa.concat_batches(held) if len(held) > 1 else held[0]
                held, held_bytes = [], 0
            held.append(batch)
            held_bytes += size
        if held:
            yield pa.concat_batches(held) if len(held) > 1 else held[0]


def _arrow_batches(stream: IO[bytes], request: Request) -> Iterator[pa.RecordBatch]:
    has_footer = stream.read(6) == b"ARROW1"
    if not has_footer:
        # A stream cut between two batches reads without complaint, but lacks its closing mark.
        stream.seek(max(0, stream.seek(0, 2) - 8))
        if stream.read()[-4:] != bytes(4):
            raise Unreadable("it is not a whole Arrow file (its end is missing)")
    open_reader = pa.ipc.open_file if has_footer else pa.ipc.open_stream
    stream.seek(0)
    schema = open_reader(stream).schema
    columns = _columns(schema, request)
    wanted = [number for number, name in enumerate(schema.names) if name in columns]
    stream.seek(0)
    reader = open_reader(stream, options=pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False))
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader:
        batch = batch.select(columns)
        batch.validate()
        yield batch


def _bounded(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Slices that stay small once their values are written out."""
    if len(batch) > 1 and (len(batch) > MAX_BATCH_ROWS or _expanded_bytes(batch) > BATCH_BYTES):
        yield from _bounded(batch.slice(0, len(batch) // 2))
        yield from _bounded(batch.slice(len(batch) // 2))
    else:
        yield batch


def _expanded_bytes(data: pa.RecordBatch | pa.Array) -> int:
    """The size with each value counted as often as it occurs, where a dictionary or a view stores it once."""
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
