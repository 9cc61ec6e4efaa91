"""Plain text: one document a file, or one between separators, cut at line ends when it is long."""

from collections.abc import Iterable, Iterator

from lmcore.sources.readers.records import Record, Request
from lmcore.sources.readers.streams import as_utf8, unix_line_ends

MAX_DOCUMENT_BYTES = 4 << 20


def read(chunks: Iterable[str], request: Request) -> Iterator[Record]:
    separator = "".join(unix_line_ends([request.separator or ""])).encode()
    held, line, any_yet = b"", 1, False
    for chunk in as_utf8(unix_line_ends(chunks)):
        held, start = held + chunk, 0
        while True:
            reach = start + MAX_DOCUMENT_BYTES + len(separator)
            if separator and (end := held.find(separator, start, reach)) >= 0:
                after = end + len(separator)
            elif len(held) > reach:
                end = after = _cut(held, start)
            else:
                break
            yield Record(line, held[start:end])
            line += held.count(b"\n", start, after)
            start, any_yet = after, True
        held = held[start:]
    if len(held) > MAX_DOCUMENT_BYTES:
        end = _cut(held, 0)
        yield Record(line, held[:end])
        held, line = held[end:], line + held.count(b"\n", 0, end)
    # The line end after a closing separator is not one more document.
    if held.strip() or not (separator and any_yet):
        yield Record(line, held)


def _cut(text: bytes, start: int) -> int:
    """The last line end within the limit; in a longer line, the last space or whole character."""
    limit = start + MAX_DOCUMENT_BYTES
    for mark in (b"\n", b" "):
        if end := text.rfind(mark, start, limit) + 1:
            return end
    while text[limit] & 0xC0 == 0x80:
        limit -= 1
    return limit
