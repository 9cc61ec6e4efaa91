"""A JSON array, objects spread over several lines, or one object that holds the records."""

from collections.abc import Iterable, Iterator

from lmcore.sources.readers import json_lines, json_tables
from lmcore.sources.readers.formats import declares_lines
from lmcore.sources.readers.json_cursor import Cursor
from lmcore.sources.readers.json_layout import find_layout
from lmcore.sources.readers.json_shapes import ONE_RECORD, JsonObject
from lmcore.sources.readers.nesting import as_record, not_an_object, unnest
from lmcore.sources.readers.records import Broken, Item, Record, Request, Unreadable
from lmcore.sources.readers.streams import Content


def read(content: Content, request: Request) -> Iterator[Item]:
    """Read a JSON file. One object is read twice: to find where its records are, and to stream them."""
    cursor = Cursor(content.text(request.encoding))
    if cursor.peek() != "{":
        yield from unnest(top_level_values(cursor, request), request)
        return
    is_line = content.is_one_line and declares_lines(content.name, request)
    line = cursor.line
    whole = cursor.buffered_value()
    outline: JsonObject = whole or {}
    try:
        if whole is None:
            json_tables.read_outline(cursor, outline)
        is_one_object = not cursor.peek()
        if content.is_one_line and not is_one_object:
            raise Unreadable("it is not valid JSON (more follows the object)", line)
    except Unreadable:
        # One broken record can be skipped, but not a broken file of many.
        if not content.is_one_line or _holds_records(outline, request, is_line):
            raise
        is_one_object = False
    if is_one_object and (layout := find_layout(outline, request, is_line)) != ONE_RECORD:
        yield from json_tables.read(Cursor(content.text(request.encoding)), layout, request)
    elif is_one_object and whole is not None:
        yield from unnest(iter([Record(line, whole)]), request)
    elif content.is_one_line:
        content.stream.seek(0)
        yield from json_lines.read(content, request)
    else:
        yield from unnest(top_level_values(Cursor(content.text(request.encoding)), request), request)


def outline_of_file(chunks: Iterable[str]) -> JsonObject | None:
    """Return the outline of a file that is one object, and None for any other file."""
    cursor = Cursor(chunks)
    if cursor.peek() != "{":
        return None
    outline: JsonObject = {}
    json_tables.read_outline(cursor, outline)
    return None if cursor.peek() else outline


def _holds_records(outline: JsonObject, request: Request, is_line: bool) -> bool:
    try:
        return find_layout(outline, request, is_line) != ONE_RECORD
    except Unreadable:
        return True


def top_level_values(cursor: Cursor, request: Request) -> Iterator[Record | Broken]:
    """Yield each top-level object, and each item of a top-level array."""
    while start := cursor.peek():
        if start == "[":
            for _ in cursor.items():
                yield as_record(*cursor.value(), request)
        else:
            line, value = cursor.value()
            yield Record(line, value) if isinstance(value, dict) else Broken(line, not_an_object(value))
