"""Views between Arrow and NumPy that copy no bulk data."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


class Ragged(NamedTuple):
    """Rows of different lengths: row i is values[offsets[i] : offsets[i + 1]], and offsets[0] is 0."""

    offsets: np.ndarray
    values: np.ndarray


def as_array(column: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, copying only if it has several chunks."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def string_bytes(text: pa.LargeStringArray | pa.LargeBinaryArray) -> Ragged:
    """Return each string's bytes."""
    _, offset_buffer, data = text.buffers()
    if not len(text):
        return Ragged(np.zeros(1, np.int64), np.zeros(0, np.uint8))
    offsets = np.frombuffer(offset_buffer, np.int64)[text.offset : text.offset + len(text) + 1]
    return Ragged(offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]])


def strings_of(rows: Ragged, type: pa.DataType) -> pa.Array:
    """Undo `string_bytes`. `type` is a large string or binary."""
    return pa.Array.from_buffers(type, len(rows.offsets) - 1, [None, *map(pa.py_buffer, rows)])


def max_bytes(text: pa.LargeStringArray) -> np.ndarray:
    """Return each string's highest byte."""
    offsets, utf8 = string_bytes(text)
    highest = np.zeros(len(text), np.uint8)
    if len(filled := np.flatnonzero(np.diff(offsets))):
        highest[filled] = np.maximum.reduceat(utf8, offsets[filled])
    return highest


def list_values(column: pa.ChunkedArray) -> Ragged:
    lists = as_array(column)
    offsets = lists.offsets.to_numpy().astype(np.int64)
    return Ragged(offsets - offsets[0], lists.flatten().to_numpy())


def offsets_of(lengths: "np.typing.ArrayLike") -> np.ndarray:
    """Return where each of these rows starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def code_points(utf8: np.ndarray) -> np.ndarray:
    """Decode UTF-8 into code points. ASCII is returned as it is, still as uint8."""
    if utf8.max(initial=0) < 0x80:
        return utf8
    return np.frombuffer(str(utf8.data, "utf-8").encode("utf-32-le"), "<u4")


def open_parquet(stream: IO[bytes], **options: Any) -> pq.ParquetFile:
    # Reading ahead uses Arrow's own threads, and one that still holds a Python file at exit aborts the process.
    return pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True, **options)


def pack(lengths: Sequence[int], size: int) -> list[list[int]]:
    """Return the indices that go in each row: the longest first, each into the fullest row that has room."""
    rows: list[list[int]] = []
    spaces: list[tuple[int, int]] = []  # what is free in a row, and the row's number
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (place := bisect_left(spaces, (lengths[index], 0))) < len(spaces):
            free, number = spaces.pop(place)
        else:
            free, number = size, len(rows)
            rows.append([])
        rows[number].append(index)
        insort(spaces, (free - lengths[index], number))
    return rows
