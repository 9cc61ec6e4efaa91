"""One streaming reader for each format, behind one function."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from lmcore.documents.files import InputFile
from lmcore.documents.readers import (
    columnar,
    delimited,
    formats,
    json_lines,
    json_values,
    plain_text,
    tfrecord,
    wikiextractor,
)
from lmcore.documents.readers.archives import decompressed
from lmcore.documents.readers.records import Broken, Record, Request, Span, Texts, Unreadable
from lmcore.documents.readers.streams import decode, read_chunks, recode
from lmcore.errors import InputError

TEXT_READERS: dict[str, Callable[[Iterator[str], Request], Iterator[Record | Texts | Broken]]] = {
    "json": json_values.read,
    "csv": delimited.read,
    "tsv": delimited.read,
    "wikiextractor": wikiextractor.read,
    "text": plain_text.read,
}


def read_records(
    file: InputFile, request: Request, span: Span | None = None
) -> Iterator[Record | Texts | Broken]:
    """The records of a file, or of a span of it. A fault of the whole file is an InputError."""
    try:
        with file.open() as raw:
            if span and span.format == "parquet":
                yield from columnar.read(raw, request, "parquet", span=span)
                return
            if span:
                raw.seek(span.start)
                chunks = recode(read_chunks(raw, span.end - span.start), request.encoding)
                yield from json_lines.read(chunks, request, span.first_line)
                return
            with decompressed(raw, file.name) as stream:
                format = formats.detect(file.name, stream.read(formats.HEAD_BYTES), request)
                stream.seek(0)
                if format in ("parquet", "arrow"):
                    yield from columnar.read(stream, request, format, compressed=stream is not raw)
                elif format == "tfrecord":
                    yield from tfrecord.read(stream)
                elif format == "jsonl":
                    yield from json_lines.read(recode(read_chunks(stream), request.encoding), request)
                else:
                    text = decode(read_chunks(stream), request.encoding)
                    yield from TEXT_READERS[format](text, _as_format(request, format))
    except Unreadable as error:
        raise fault(file, error.line, str(error)) from None
    except (PermissionError, FileNotFoundError) as error:
        raise fault(file, None, error.strerror or "it cannot be opened") from None


@functools.lru_cache(maxsize=64)
def _as_format(request: Request, format: str) -> Request:
    return replace(request, format=format)


def file_format(file: InputFile, request: Request) -> tuple[str, bool]:
    """A file's format, and whether it is compressed."""
    try:
        with file.open() as raw, decompressed(raw, file.name) as stream:
            return formats.detect(file.name, stream.read(formats.HEAD_BYTES), request), stream is not raw
    except Unreadable as error:
        raise fault(file, error.line, str(error)) from None


def fault(file: InputFile, line: int | None, reason: str) -> InputError:
    return InputError(f"{file.location}{f', line {line}' if line else ''}: {reason}.")
