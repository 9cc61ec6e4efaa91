"""Opening an input file and handing it to the reader of its format."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from lmcore.base.errors import InputError
from lmcore.sources.files import InputFile
from lmcore.sources.readers.archives import decompressed
from lmcore.sources.readers.fields import with_optional_fields
from lmcore.sources.readers.formats import JSON_FORMATS, detect
from lmcore.sources.readers.records import Absent, Item, Request, Span, Unreadable
from lmcore.sources.readers.streams import Content
from lmcore.sources.registry import READERS
from lmcore.storage.watched_file import WatchedFile


def read_records(
    file: InputFile, request: Request, span: Span | None = None, absent: Absent | None = None
) -> Iterator[Item]:
    """Yield the records of a file, or of a span of it. A fault of the whole file is an InputError."""
    items = _read(file, request, span)
    if len(request.fields) > 1 and not request.whole_rows:
        return with_optional_fields(items, request.fields, {} if absent is None else absent)
    return items


def _read(file: InputFile, request: Request, span: Span | None) -> Iterator[Item]:
    with open_content(file, request, span) as content:
        if request.records and content.format not in JSON_FORMATS:
            raise Unreadable(
                f"`records` says where a JSON file keeps its records, but this file's format is {content.format}. "
                "Remove `records`, or give the file a source of its own"
            )
        yield from READERS[content.format].read(content, request)


def file_format(file: InputFile, request: Request) -> tuple[str, bool]:
    """Return a file's format, and whether it is compressed."""
    with open_content(file, request) as content:
        return content.format, content.is_compressed


@contextmanager
def open_content(file: InputFile, request: Request, span: Span | None = None) -> Iterator[Content]:
    """Open a file, decompress it and detect its format."""
    with opened(file) as raw:
        if span:  # only uncompressed files have spans, and a span knows its format
            yield Content(raw, file.name, span.format, span=span)
            return
        with decompressed(raw, file.name) as stream:
            format, is_one_line = detect(file.name, stream, request)
            stream.seek(0)
            yield Content(stream, file.name, format, stream is not raw, is_one_line)


@contextmanager
def opened(file: InputFile) -> Iterator[IO[bytes]]:
    """Open a file's bytes. A fault of the file becomes an InputError; an I/O error passes, to be retried."""
    try:
        with file.open() as raw:
            if isinstance(raw, io.BytesIO):  # a small file, read already
                yield raw
                return
            watched = WatchedFile(raw)
            try:
                yield cast(IO[bytes], watched)
            except Exception:
                # Decoders raise OSError for damage too, so only the stream knows whose error this was.
                if watched.error:
                    raise watched.error from None
                raise
    except Unreadable as error:
        raise fault(file, error.line, str(error)) from None
    except (PermissionError, FileNotFoundError) as error:
        if isinstance(error, FileNotFoundError):
            file.check_unchanged()
        raise fault(file, None, error.strerror or "it cannot be opened") from None


def fault(file: InputFile, line: int | None, reason: str) -> InputError:
    """Return the error for a fault in a file, which names the file and the line."""
    where = f"{file.location}, line {line}" if line else file.location
    return InputError(f"{where}: {reason}.")
