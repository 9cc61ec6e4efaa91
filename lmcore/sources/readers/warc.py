"""Crawls: the pages of a WARC file, and the texts of a WET file. A record's line is its number among those.

The records are framed here, since warcio and FastWARC both read half a file with no error.
"""

import io
from collections.abc import Iterator
from typing import IO

from lmcore.base import stopping
from lmcore.sources.extraction.failures import NOT_A_PAGE, OVERSIZE
from lmcore.sources.extraction.pool import PAGE_SECONDS, Call
from lmcore.sources.readers.records import Dropped, Pending, Record, Request, Unreadable
from lmcore.sources.readers.streams import CHUNK_BYTES, Content, read_chunks

MAX_PAGE_BYTES = 32 << 20
MAX_HEADER_BYTES = 1 << 16
# The other types say how the crawl was made, and hold no document.
DOCUMENT_TYPES = ("response", "resource", "conversion")
CUT_SHORT = "the crawl is cut short. Fetch or make it again"


def read(content: Content, request: Request) -> Iterator[Record | Pending | Dropped]:
    stream = io.BufferedReader(content.stream, CHUNK_BYTES)  # type: ignore[type-var]
    try:
        yield from _records(stream, request)
    finally:
        stream.detach()  # or it would close the file


def _records(stream: IO[bytes], request: Request) -> Iterator[Record | Pending | Dropped]:
    number = 0
    while head := _read_head(stream, number + 1):
        stopping.check()
        headers = _headers(head)
        if not headers.get("content-length", "").isdecimal():
            raise Unreadable("the crawl is damaged: a record does not give its length", number + 1)
        size = int(headers["content-length"])
        block = _read_block(stream, size, number + 1)
        url = headers.get("warc-target-uri", "").strip("<>")
        if headers.get("warc-type") not in DOCUMENT_TYPES or url.startswith(("metadata:", "dns:")):
            continue
        number += 1
        fields = {"url": url, "date": headers.get("warc-date"), "id": headers.get("warc-record-id")}
        if size > MAX_PAGE_BYTES:
            yield Dropped(number, OVERSIZE)
        elif headers["warc-type"] != "conversion":
            yield Pending(
                number, Call("responses:text_of", (head + block, request.encoding), PAGE_SECONDS), fields
            )
        elif headers.get("content-type", "text/plain").startswith("text/plain"):
            fields["language"] = headers.get("warc-identified-content-language")
            # The crawler may have cut the text in the middle of a character.
            yield Record(number, {"text": block.decode(errors="replace").replace("\r\n", "\n"), **fields})
        else:
            yield Dropped(number, NOT_A_PAGE)


def _read_head(stream: IO[bytes], number: int) -> bytes:
    """Return a record's lines up to its first blank one, or nothing at the file's end."""
    while (head := stream.readline(MAX_HEADER_BYTES)).isspace():
        pass
    if head and not head.startswith(b"WARC/"):
        damaged = "it is not a WARC file, or is damaged: a record does not start where the last one ends"
        raise Unreadable(CUT_SHORT if b"WARC/".startswith(head) else damaged, number)
    line = head
    while line.strip():
        line = stream.readline(MAX_HEADER_BYTES)
        head += line
        if not line.endswith(b"\n") or len(head) > MAX_HEADER_BYTES:
            raise Unreadable(CUT_SHORT, number)
    return head


def _headers(head: bytes) -> dict[str, str]:
    pairs = (line.partition(":") for line in head.decode(errors="replace").split("\n"))
    return {name.strip().lower(): value.strip() for name, _, value in pairs}


def _read_block(stream: IO[bytes], size: int, number: int) -> bytes:
    """Read a record's content. One that is too large for a page is read past, and not kept."""
    chunks, left = [], size
    for chunk in read_chunks(stream, size):
        left -= len(chunk)
        if size <= MAX_PAGE_BYTES:
            chunks.append(chunk)
    if left:
        raise Unreadable(CUT_SHORT, number)
    return b"".join(chunks)
