"""Writing a token shard as Parquet.

Arrow's writer works out two nesting levels for every id and widens it to 32 bits, which takes over half as long
as encoding the text. Here a row group's levels come from its offsets. The numbers in the structs are the
fields of parquet.thrift. Reading is left to Arrow.
"""

import zlib
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import Ragged, single, string_bytes
from lmcore.base.compression import zstd
from lmcore.dataset.thrift import Value, boolean, i8, i32, i64, list_of, string, struct, varint

MAGIC, WRITER = b"PAR1", "lmcore version 1.0.0"  # readers expect this shape of name
INT32, INT64, BYTE_ARRAY = 1, 2, 6
OPTIONAL, REPEATED = 1, 2
PLAIN, RLE, BYTE_STREAM_SPLIT = 0, 3, 9
DATA_PAGE, ZSTD = 0, 6
# A column's meaning is stated twice: as a converted type for older readers, and as a logical type.
STRING = {6: i32(0), 10: struct({1: struct({})})}
LIST = {6: i32(3), 10: struct({3: struct({})})}
UNSIGNED = {
    bits: {6: i32(converted), 10: struct({10: struct({1: i8(bits), 2: boolean(False)})})}
    for bits, converted in ((16, 12), (32, 13), (64, 14))
}


class _Column:
    def __init__(
        self, path: Sequence[str], type: int, meaning: dict[int, Value], encoding: int = PLAIN
    ) -> None:
        self.name, self.encoding = path[0], encoding
        self.element = struct({1: i32(type), 3: i32(OPTIONAL), 4: string(path[-1])} | meaning)
        self.described = {
            1: i32(type),
            2: list_of([i32(RLE), i32(encoding)]),
            3: list_of([string(name) for name in path]),
            4: i32(ZSTD),
        }


ORIGINS = [
    _Column(["source"], BYTE_ARRAY, STRING),
    _Column(["path"], BYTE_ARRAY, STRING),
    _Column(["line"], INT64, {}),
    _Column(["text_hash"], INT64, UNSIGNED[64]),
    _Column(["text_bytes"], INT64, {}),
    _Column(["split_hash"], INT64, UNSIGNED[64]),
]


class Rows(NamedTuple):
    """Documents, none without ids. The other columns are in ORIGINS' order, as Parquet's plain bytes."""

    ids: Ragged
    origins: list[Ragged]

    @classmethod
    def of(cls, ids: Ragged, source: str, documents: pa.Table) -> "Rows":
        table = documents.append_column("source", pa.repeat(source, len(documents)))
        return cls(ids, [_plain(single(table[column.name])) for column in ORIGINS])


class Run(NamedTuple):
    rows: Rows
    start: int
    end: int

    def of(self, column: Ragged) -> np.ndarray:
        return column.values[column.offsets[self.start] : column.offsets[self.end]]


class TokenParquet:
    """Each column of a row group is one page. Call `finish` after the last group."""

    def __init__(self, file: IO[bytes], dtype: np.dtype) -> None:
        self.file, self.width = file, dtype.itemsize
        self.ids = _Column(
            ["input_ids", "list", "element"], INT32, UNSIGNED[8 * self.width], BYTE_STREAM_SPLIT
        )
        self.compressor = zstd.ZstdCompressor(level=1)
        self.position = file.write(MAGIC)
        self.groups: list[Value] = []
        self.rows = 0

    def write_group(self, runs: Sequence[Run]) -> None:
        lengths = np.concatenate([np.diff(rows.ids.offsets[start : end + 1]) for rows, start, end in runs])
        rows, ends = len(lengths), lengths.cumsum()
        pages = [(self.ids, int(ends[-1]), self._ids_page(runs, ends - lengths, int(ends[-1])))]
        present = _levels(varint(rows << 1), b"\1")
        for place, column in enumerate(ORIGINS):
            pages.append(
                (column, rows, b"".join([present, *(run.of(run.rows.origins[place]).data for run in runs)]))
            )
        chunks = [self._write_page(*page) for page in pages]
        size = sum(len(page) for _, _, page in pages)
        self.groups.append(struct({1: list_of(chunks), 2: i64(size), 3: i64(rows)}))
        self.rows += rows

    def finish(self) -> None:
        schema = [
            struct({4: string("schema"), 5: i32(1 + len(ORIGINS))}),
            struct({3: i32(OPTIONAL), 4: string("input_ids"), 5: i32(1)} | LIST),
            struct({3: i32(REPEATED), 4: string("list"), 5: i32(1)}),
            *(column.element for column in (self.ids, *ORIGINS)),
        ]
        about = {1: i32(2), 2: list_of(schema), 3: i64(self.rows), 4: list_of(self.groups), 6: string(WRITER)}
        _, footer = struct(about)
        self.file.write(footer + len(footer).to_bytes(4, "little") + MAGIC)

    def _ids_page(self, runs: Sequence[Run], starts: np.ndarray, count: int) -> bytes | memoryview:
        """Whether each id continues a row, that none is null, and then every id's first byte, second byte..."""
        continues = np.full(-(-count // 8), 0xFF, np.uint8)
        np.bitwise_and.at(continues, starts >> 3, ~(1 << (starts & 7)).astype(np.uint8))
        levels = _levels(varint(len(continues) << 1 | 1), continues.tobytes()) + _levels(
            varint(count << 1), b"\3"
        )
        page = np.empty(len(levels) + 4 * count, np.uint8)
        page[: len(levels)] = np.frombuffer(levels, np.uint8)
        planes, start = page[len(levels) :].reshape(4, count), 0
        planes[self.width :] = 0
        for ids in (run.of(run.rows.ids) for run in runs):
            for byte in range(self.width):
                np.right_shift(ids, 8 * byte, out=planes[byte, start : start + len(ids)], casting="unsafe")
            start += len(ids)
        return page.data

    def _write_page(self, column: _Column, count: int, page: bytes | memoryview) -> Value:
        packed = self.compressor.compress(page, zstd.ZstdCompressor.FLUSH_FRAME)
        signed_checksum = (zlib.crc32(packed) ^ 1 << 31) - (1 << 31)
        values = struct({1: i32(count), 2: i32(column.encoding), 3: i32(RLE), 4: i32(RLE)})
        _, header = struct(
            {1: i32(DATA_PAGE), 2: i32(len(page)), 3: i32(len(packed)), 4: i32(signed_checksum), 5: values}
        )
        start = self.position
        self.position += self.file.write(header) + self.file.write(packed)
        sizes = {5: i64(count), 6: i64(len(header) + len(page)), 7: i64(self.position - start), 9: i64(start)}
        return struct({2: i64(0), 3: struct(column.described | sizes)})


def _levels(header: bytes, run: bytes) -> bytes:
    return (len(header) + len(run)).to_bytes(4, "little") + header + run


def _plain(array: pa.Array) -> Ragged:
    if pa.types.is_integer(array.type):
        return Ragged(np.arange(len(array) + 1), array.to_numpy())
    strings = array.cast(pa.large_binary())
    lengths = pc.binary_length(strings).cast(pa.int32()).view(pa.binary(4)).cast(pa.large_binary())
    return string_bytes(pc.binary_join_element_wise(lengths, strings, pa.scalar(b"", pa.large_binary())))
