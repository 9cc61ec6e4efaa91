"""Plain text: one document a file, or one between separators, cut at line ends when it is long."""

from collections.abc import Iterable, Iterator

from lmcore.sources.readers.records import Record, Request
from lmcore.sources.readers.streams import Content, as_utf8, unix_line_ends

MAX_DOCUMENT_BYTES = 4 << 20


def read(content: Content, request: Request) -> Iterator[Record]:
    return split_documents(content.text(request.encoding), request)


def split_documents(chunks: Iterable[str], request: Request) -> Iterator[Record]:
    separator = "".join(unix_line_ends([request.separator or ""])).encode()
    buffer = b""
    line = 1
    is_first = True
    for chunk in as_utf8(unix_line_ends(chunks)):
        buffer += chunk
        start = 0
        while True:
            limit = start + MAX_DOCUMENT_BYTES + len(separator)
            if separator and (end := buffer.find(separator, start, limit)) >= 0:
                next_start = end + len(separator)
            elif len(buffer) > limit:
                end = next_start = _cut(buffer, start)
            else:
                break
            yield Record(line, buffer[start:end])
            line += buffer.count(b"\n", start, next_start)
            start = next_start
            is_first = False
        buffer = buffer[start:]
    if len(buffer) > MAX_DOCUMENT_BYTES:
        end = _cut(buffer, 0)
        yield Record(line, buffer[:end])
        line += buffer.count(b"\n", 0, end)
        buffer = buffer[end:]
    # The line end after a closing separator is not one more document.
    if buffer.strip() or is_first or not separator:
        yield Record(line, buffer)


def _cut(text: bytes, start: int) -> int:
    """Return where to cut a long document: at the last line end, space or whole character within the limit."""
    limit = start + MAX_DOCUMENT_BYTES
    for mark in (b"\n", b" "):
        if end := text.rfind(mark, start, limit) + 1:
            return end
    while text[limit] & 0xC0 == 0x80:
        limit -= 1
    return limit
