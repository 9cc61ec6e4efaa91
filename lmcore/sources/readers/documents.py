"""Pages, PDFs, Word documents and books. Each file is one document, whose text a child process extracts."""

from collections.abc import Iterator

from lmcore.sources.extraction.failures import OVERSIZE
from lmcore.sources.extraction.pool import DOCUMENT_SECONDS, Call
from lmcore.sources.readers.records import Dropped, Pending, Record, Request
from lmcore.sources.readers.streams import Content


def read(content: Content, request: Request) -> Iterator[Record | Pending | Dropped]:
    if (data := content.whole()) is None:
        yield Dropped(1, OVERSIZE)
    elif not data:
        yield Record(1, "")
    elif content.format == "html":
        yield Pending(1, Call("pages:main_text", (data, request.encoding), DOCUMENT_SECONDS))
    else:
        yield Pending(1, Call(f"{content.format}:text_of", (data,), DOCUMENT_SECONDS))
