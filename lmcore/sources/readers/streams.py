"""From a file's bytes to text and lines, in bounded memory."""

import codecs
import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import webencodings

from lmcore.base import stopping
from lmcore.sources.extraction.failures import MAX_FILE_BYTES
from lmcore.sources.readers.records import BATCH_BYTES, MAX_RECORD_BYTES, TOO_LARGE, Broken, Span, Unreadable

CHUNK_BYTES = 1 << 20

# Bytes that do not decode become this mark, which no valid text holds. The record around it is then
# refused with its line number, which a strict decoder could not give.
BAD_CHARACTER = "\udcff"
codecs.register_error("lmcore.mark", lambda error: (BAD_CHARACTER, getattr(error, "end")))  # noqa: B009


class Content(NamedTuple):
    """An open file, as a reader gets it."""

    stream: IO[bytes]  # decompressed, and at its start
    name: str
    format: str
    is_compressed: bool = False  # if so, seeking is slow, and seeking from the end may fail
    is_one_line: bool = False  # known for JSON only
    span: Span | None = None  # the part to read, for JSON Lines and Parquet only
    not_data: str | None = None  # why the file is passed over, if it is

    def text(self, encoding: str) -> Iterator[str]:
        """Decode the file from its start, in chunks."""
        self.stream.seek(0)
        return decode(read_chunks(self.stream), encoding)

    def whole(self) -> bytes | None:
        """Return all of a document's bytes, or None if they are past the limit."""
        data = b"".join(read_chunks(self.stream, MAX_FILE_BYTES + 1))
        return data if len(data) <= MAX_FILE_BYTES else None


def read_chunks(stream: IO[bytes], limit: int = sys.maxsize) -> Iterator[bytes]:
    while chunk := stream.read(min(CHUNK_BYTES, limit)):
        stopping.check()
        limit -= len(chunk)
        yield chunk


def decode(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Decode by the byte-order mark if there is one, and otherwise as `encoding`."""
    return webencodings.iter_decode(chunks, encoding, errors="lmcore.mark")[0]


def recode(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """Convert to UTF-8. A file that is UTF-8 passes unchecked, since decoding it costs as much as parsing."""
    first = next(chunks, b"")
    if webencodings.decode(first[:3], encoding)[1].name == "utf-8":
        return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
    return as_utf8(decode(itertools.chain([first], chunks), encoding))


def unix_line_ends(chunks: Iterable[str]) -> Iterator[str]:
    translator = io.IncrementalNewlineDecoder(None, translate=True)
    for chunk in chunks:
        yield translator.decode(chunk)
    yield translator.decode("", final=True)


def as_utf8(chunks: Iterable[str]) -> Iterator[bytes]:
    return (chunk.encode(errors="surrogateescape") for chunk in chunks)


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def line_blocks(chunks: Iterable[bytes], line: int = 1) -> Iterator[tuple[int, bytes] | Broken]:
    """Yield blocks of whole lines, each with the number of its first line. Only LF ends a line."""
    pending: list[bytes] = []
    pending_bytes = line_bytes = 0  # in all of `pending`, and in its unfinished last line
    skipping = False  # the rest of a line that is too long
    for chunk in chunks:
        first_end = chunk.find(b"\n")
        if not skipping and line_bytes + (first_end if first_end >= 0 else len(chunk)) > MAX_RECORD_BYTES:
            before = b"".join(pending)[: pending_bytes - line_bytes]
            if before:
                yield line, before
            line += count_lines(before)
            pending, pending_bytes, line_bytes = [], 0, 0
            skipping = True
            yield Broken(line, TOO_LARGE)
        if skipping:
            if first_end < 0:
                continue
            chunk = chunk[first_end + 1 :]
            line += 1
            skipping = False
        end = chunk.rfind(b"\n") + 1
        line_bytes = len(chunk) - end if end else line_bytes + len(chunk)
        pending_bytes += len(chunk)
        if end and pending_bytes >= BATCH_BYTES:
            block = b"".join([*pending, chunk[:end]])
            pending, pending_bytes = [chunk[end:]], line_bytes
            yield line, block
            line += count_lines(block)
        else:
            pending.append(chunk)
    if pending_bytes:
        yield line, b"".join(pending)


def text_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Yield every line with its line end, for formats whose records span lines."""
    for block in line_blocks(as_utf8(unix_line_ends(chunks))):
        if isinstance(block, Broken):
            raise Unreadable(block.reason, block.line)
        for line in io.BytesIO(block[1]):
            yield line.decode(errors="surrogateescape").removeprefix("\ufeff")  # cat keeps each file's mark
