"""Streaming the records that one JSON object holds as rows or as columns."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import zip_longest
from typing import IO, Any

from lmcore.base.errors import quoted_names
from lmcore.sources.readers.fields import SAMPLE_ITEMS, split_field
from lmcore.sources.readers.json_cursor import Cursor
from lmcore.sources.readers.json_shapes import MAX_DEPTH, JsonObject, Layout, ListOutline
from lmcore.sources.readers.nesting import Keys, as_record, field_prefix, no_records_at
from lmcore.sources.readers.records import BATCH_BYTES, Broken, Record, Request, Unreadable

OUTLINE_KEYS = 1000  # of an object; and as many cells of a row, or names of columns
OUTLINE_CHARS = 1000  # of a string


def read_outline(cursor: Cursor, into: JsonObject) -> None:
    """Read an object of any size, and keep the start of each part in `into`, even if its syntax then fails."""
    try:
        _outline(cursor, into, OUTLINE_KEYS, 0)
    except RecursionError:
        raise Unreadable("the JSON is nested too deeply", cursor.line) from None


def _outline(cursor: Cursor, into: JsonObject | ListOutline, max_entries: int, depth: int) -> None:
    for number, key in enumerate(cursor.entries()):
        if isinstance(into, ListOutline):
            into.length += 1
        if number >= max_entries:
            cursor.skip()
            continue
        start = cursor.peek()
        value: Any
        if start in ("{", "["):
            value = {} if start == "{" else ListOutline()
        else:
            value = cursor.value()[1]
            value = value[:OUTLINE_CHARS] if isinstance(value, str) else value
        if isinstance(into, ListOutline):
            into.append(value)
        else:
            into[str(key)] = value
        if isinstance(value, dict | ListOutline):
            inner_limit = OUTLINE_KEYS if start == "{" or key == "columns" else SAMPLE_ITEMS
            _outline(cursor, value, inner_limit if depth < 2 * MAX_DEPTH else 0, depth + 1)


def read(cursor: Cursor, layout: Layout, request: Request) -> Iterator[Record | Broken]:
    prefix = field_prefix(layout.keys, request)
    for broken in _seek(cursor, layout.keys):
        if broken:
            yield broken
            continue
        rows = _from_columns(cursor, layout, request) if layout.kind == "columns" else _rows(cursor, layout)
        for row in rows:
            yield row if isinstance(row, Broken) else as_record(row.line, row.value, request, prefix)


def _seek(cursor: Cursor, keys: Keys) -> Iterator[Broken | None]:
    """Yield None with the cursor at each list or object that `keys` lead to, or say why they lead nowhere."""
    start = cursor.peek()
    if start not in ("{", "["):
        line, value = cursor.value()
        if value is not None:
            yield Broken(line, f"records were expected here, but this is {repr(value)[:40]}")
    elif not keys:
        yield None
    elif start == "[":
        for _ in cursor.items():
            yield from _seek(cursor, keys)
    else:
        line = cursor.line
        seen = {}
        for key in cursor.members():
            seen[key] = True
            if key == keys[0]:
                yield from _seek(cursor, keys[1:])
            else:
                cursor.skip()
        if keys[0] not in seen:
            yield Broken(line, no_records_at(keys[0], seen))


def _rows(cursor: Cursor, layout: Layout) -> Iterator[Record | Broken]:
    for _ in cursor.entries():
        line, row = cursor.value()
        if not (layout.names and isinstance(row, list)):
            yield Record(line, row)
        elif len(row) == len(layout.names):
            yield Record(line, dict(zip(layout.names, row, strict=True)))
        else:
            yield Broken(line, f"the row has {len(row)} cells but `columns` has {len(layout.names)}")


def _from_columns(cursor: Cursor, layout: Layout, request: Request) -> Iterator[Record]:
    """Yield the rows of a table of columns. A row's cells lie far apart, so each column goes to a temporary file."""
    prefix = ".".join(field_prefix(layout.keys, request)) + "."
    steps = [
        split_field(dict.fromkeys(layout.names), field.removeprefix(prefix))
        for field in (*request.fields, *request.metadata, *request.keep)
    ]
    wanted = [step[0] for step in steps if step]
    if request.whole_rows or not wanted or None in steps[: len(request.fields)]:
        wanted += layout.names  # a message about a missing field lists them all
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        for name in cursor.members():
            if name not in wanted:
                cursor.skip()
                continue
            files[name] = stack.enter_context(tempfile.SpooledTemporaryFile(BATCH_BYTES))
            for index in cursor.entries():
                files[name].write(pickle.dumps((index, *cursor.value())))
        names = [name for name in dict.fromkeys(wanted) if name in files]
        for cells in zip_longest(*(_cells(files[name]) for name in names)):
            if None in cells or len({index for index, _, _ in cells}) > 1:
                raise Unreadable(f"the columns {quoted_names(names)} do not have the same rows")
            yield Record(cells[0][1], {name: cell[2] for name, cell in zip(names, cells, strict=True)})


def _cells(file: IO[bytes]) -> Iterator[Any]:
    file.seek(0)
    with suppress(EOFError):
        while True:
            yield pickle.load(file)
