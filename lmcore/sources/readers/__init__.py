"""One streaming reader for each format, behind one function."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import IO

from lmcore.sources.files import InputFile
from lmcore.sources.readers import (
    columnar,
    delimited,
    formats,
    json_lines,
    json_values,
    plain_text,
    tfrecord,
    wikiextractor,
)
from lmcore.sources.readers.archives import decompressed
from lmcore.sources.readers.fields import MISSING, field_names, lookup, no_such_field
from lmcore.sources.readers.nesting import unnest
from lmcore.sources.readers.opening import fault, opened
from lmcore.sources.readers.records import Absent, Item, Record, Request, Span, Unreadable
from lmcore.sources.readers.streams import decode, read_chunks, recode

__all__ = ["fault", "file_format", "read_records"]

TEXT_READERS: dict[str, Callable[[Iterator[str], Request], Iterator[Item]]] = {
    "csv": delimited.read,
    "tsv": delimited.read,
    "wikiextractor": wikiextractor.read,
    "text": plain_text.read,
}


def read_records(
    file: InputFile, request: Request, span: Span | None = None, absent: Absent | None = None
) -> Iterator[Item]:
    """The records of a file, or of a span of it. A fault of the whole file is an InputError."""
    items = _read(file, request, span)
    if len(request.fields) > 1 and not request.whole_rows:
        return with_optional_fields(items, request.fields, {} if absent is None else absent)
    return items


def with_optional_fields(items: Iterator[Item], fields: Sequence[str], absent: Absent) -> Iterator[Item]:
    """Give a record that has only some of the fields nulls for the rest, and note those in `absent`."""
    for item in items:
        if isinstance(item, Record) and isinstance(item.value, dict):
            lacking = [field for field in fields if lookup(item.value, field) is MISSING]
            if len(lacking) < len(fields):
                for field in fields:
                    if field not in lacking:
                        absent[field] = None
                    elif field not in absent:
                        absent[field] = no_such_field(field, field_names(item.value))
                item.value.update(dict.fromkeys(lacking))
        yield item


def never_found(absent: Sequence[Absent]) -> str | None:
    """The message for a field that no record has, given what was noted in each file or part of one."""
    found = {field for one in absent for field, reason in one.items() if reason is None}
    return next((reason for one in absent for field, reason in one.items() if field not in found), None)


def _read(file: InputFile, request: Request, span: Span | None) -> Iterator[Item]:
    with opened(file) as raw:
        if span:
            yield from _read_span(raw, request, span)
            return
        with decompressed(raw, file.name) as stream:
            format = formats.detect(file.name, stream, request)
            _check_records(format, request)
            stream.seek(0)
            if format in ("parquet", "arrow"):
                yield from unnest(columnar.read(stream, request, format, stream is not raw), request)
            elif format == "tfrecord":
                yield from tfrecord.read(stream)
            elif format == "jsonl":
                chunks = recode(read_chunks(stream), request.encoding)
                yield from unnest(json_lines.read(chunks, request), request)
            elif format in formats.JSON_FORMATS:
                on_one_line = format == formats.ONE_JSON_LINE
                is_line = on_one_line and formats.declares_lines(file.name, request)
                yield from json_values.read_file(
                    lambda: _text(stream, request), request, on_one_line, is_line
                )
            else:
                yield from TEXT_READERS[format](_text(stream, request), _as_format(request, format))


def _read_span(raw: IO[bytes], request: Request, span: Span) -> Iterator[Item]:
    _check_records(span.format, request)
    if span.format == "parquet":
        return unnest(columnar.read(raw, request, "parquet", span=span), request)
    raw.seek(span.start)
    chunks = recode(read_chunks(raw, span.end - span.start), request.encoding)
    return unnest(json_lines.read(chunks, request, span.first_line), request, whole_file=False)


def _text(stream: IO[bytes], request: Request) -> Iterator[str]:
    stream.seek(0)
    return decode(read_chunks(stream), request.encoding)


def _check_records(format: str, request: Request) -> None:
    if request.records and format not in formats.JSON_FORMATS:
        raise Unreadable(
            f"`records` says where a JSON file keeps its records, but this file's format is {format}. "
            "Remove `records`, or give the file a source of its own"
        )


@functools.lru_cache(maxsize=64)
def _as_format(request: Request, format: str) -> Request:
    return replace(request, format=format)


def file_format(file: InputFile, request: Request) -> tuple[str, bool]:
    """A file's format, and whether it is compressed."""
    with opened(file) as raw, decompressed(raw, file.name) as stream:
        format = formats.detect(file.name, stream, request)
        return "json" if format == formats.ONE_JSON_LINE else format, stream is not raw
