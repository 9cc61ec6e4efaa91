"""A JSON array, objects spread over several lines, or one object that holds the records."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from lmcore.sources.readers import json_lines, json_tables
from lmcore.sources.readers.json_cursor import Cursor
from lmcore.sources.readers.json_layout import ONE_RECORD, find_layout
from lmcore.sources.readers.nesting import as_record, unnest
from lmcore.sources.readers.records import Broken, Item, Record, Request, Unreadable
from lmcore.sources.readers.streams import as_utf8


def read_file(
    from_start: Callable[[], Iterator[str]], request: Request, on_one_line: bool, is_line: bool
) -> Iterator[Item]:
    """A file that is one object is read twice: to see where its records are, and then to stream them.

    `on_one_line` says that the file has one line, and `is_line` that it is declared to have a record on each.
    """
    cursor = Cursor(from_start())
    if cursor.peek() != "{":
        yield from unnest(_values(cursor, request), request)
        return
    line = cursor.line
    whole = cursor.buffered_value()
    top: dict[str, Any] = whole or {}
    try:
        if whole is None:
            json_tables.read_outline(cursor, top)
        has_more = bool(cursor.peek())
        if has_more and on_one_line:
            raise Unreadable("it is not valid JSON (more follows the object)", line)
    except Unreadable:
        # One broken record can be skipped, but not a broken file of many.
        if not on_one_line or _holds_records(top, request, is_line):
            raise
        has_more = True
    if not has_more and (layout := find_layout(top, request, is_line)) != ONE_RECORD:
        yield from json_tables.read(Cursor(from_start()), layout, request)
    elif not has_more and whole is not None:
        yield from unnest(iter([Record(line, whole)]), request)
    elif on_one_line:
        yield from unnest(json_lines.read(as_utf8(from_start()), request), request)
    else:
        yield from unnest(read(from_start(), request), request)


def outline_of_file(chunks: Iterable[str]) -> dict[str, Any] | None:
    """The start of each part of a file that is one object. None for any other file."""
    cursor = Cursor(chunks)
    if cursor.peek() != "{":
        return None
    top: dict[str, Any] = {}
    json_tables.read_outline(cursor, top)
    return None if cursor.peek() else top


def _holds_records(start: dict[str, Any], request: Request, is_line: bool) -> bool:
    with suppress(Unreadable):
        return find_layout(start, request, is_line) != ONE_RECORD
    return True


def read(chunks: Iterable[str], request: Request) -> Iterator[Record | Broken]:
    """Each top-level object, and each item of a top-level array."""
    return _values(Cursor(chunks), request)


def _values(cursor: Cursor, request: Request) -> Iterator[Record | Broken]:
    while start := cursor.peek():
        if start == "[":
            for _ in cursor.items():
                yield as_record(*cursor.value(), request)
        else:
            line, value = cursor.value()
            is_record = isinstance(value, dict)
            yield Record(line, value) if is_record else Broken(line, json_lines.not_an_object(value))
