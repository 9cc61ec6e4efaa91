"""Deciding whether a file of one JSON object is one record, or where in it the records are.

There are three ways to decide, in this order: by the recipe's `records`, by where the fields asked for are,
and by shape alone. json_shapes.py shows the shapes, and explains `keys` and `is_line`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from lmcore.base.errors import quoted_names
from lmcore.sources.readers import json_shapes as shapes
from lmcore.sources.readers.fields import fields_present, fold, matching, merge_items, split_field
from lmcore.sources.readers.json_shapes import MAX_DEPTH, ONE_RECORD, JsonObject, Layout, length, text_size
from lmcore.sources.readers.nesting import (
    SHORT_LIST,
    Keys,
    innermost_shared,
    is_one_text,
    is_records_name,
    lists_along,
    no_records_at,
)
from lmcore.sources.readers.records import TOP_LEVEL, Request, UnclearRecords, Unreadable

DATASET_METADATA = {
    "name",
    "dataset",
    "version",
    "description",
    "license",
    "licence",
    "split",
    "language",
    "status",
}
POST_NAMES = ("body", "content", "article", "post", "selftext")
MAX_METADATA_CHARS = 200  # more than a version, a date and an address take


def find_layout(top: JsonObject, request: Request, is_line: bool) -> Layout:
    """Return where the records are. `top` may be an outline, in which long lists and strings are cut short."""
    if request.records == TOP_LEVEL:
        return ONE_RECORD
    if request.records:
        return _by_path(top, request.records, request.fields)
    if request.fields:
        return _by_fields(top, request, is_line)
    return _by_shape(top, (), is_line)


def _by_path(top: JsonObject, path: str, fields: Sequence[str]) -> Layout:
    """Follow the recipe's `records`, and return the layout of what is there."""
    keys: Keys = ()
    parent: Any = None
    value: Any = top
    rest = path
    while rest:
        if value == []:
            return Layout("rows", keys + tuple(rest.split(".")))
        parent = _as_object(value)
        if not isinstance(parent, dict) or not (step := split_field(parent, rest)):
            raise Unreadable(no_records_at(path, parent))
        key, rest = step
        keys += (key,)
        value = parent[key]

    if isinstance(value, list):
        if (table := shapes.row_lists_layout(parent, keys[:-1])) and table.keys == keys:
            return table
        if not merge_items(value) and any(matching(field, keys[-1:]) for field in fields):
            return Layout("columns", keys[:-1], shapes.lists_as_long(parent, value))  # `path` names a column
        return Layout("rows", keys)
    if isinstance(value, dict):
        has_only_lists = all(isinstance(column, list) for column in value.values())
        if value and has_only_lists and not shapes.row_lists_layout(value, keys):
            return Layout("columns", keys, tuple(value))
        fields = [field.removeprefix(path + ".") for field in fields]
        layout = _follow_fields(value, fields, keys) if fields else shapes.table_layout(value, keys)
        if layout and layout != ONE_RECORD:
            return layout
        if all(isinstance(row, dict) for row in value.values()):
            return Layout("rows", keys)
    raise Unreadable(no_records_at(path, value))


def _by_fields(top: JsonObject, request: Request, is_line: bool) -> Layout:
    """Return the layout whose records have the most of the fields."""
    fields = request.fields
    record_lists = {
        key: value for key, value in top.items() if isinstance(value, list) and is_records_name(key)
    }
    if not record_lists and all(isinstance(top.get(field), str) for field in fields):
        return ONE_RECORD
    direct = _follow_fields(top, fields, (), is_line)
    if direct and direct != ONE_RECORD:
        return direct

    count_at_top = len(fields_present(top, fields)) if direct else 0
    could_be_one_record = count_at_top == len(fields) or (count_at_top and request.whole_rows)
    # A post may list its replies, so only a list that is named like records casts doubt on it.
    nested = _search(record_lists if could_be_one_record else top, fields, ())
    counts = {layout: _count_fields(top, layout, fields) for layout in nested} | {ONE_RECORD: count_at_top}
    if best_count := max(counts.values()):
        return _choose(top, [layout for layout, count in counts.items() if count == best_count])

    # The fields are nowhere. Take the likeliest records, so that the error lists their fields.
    lists = [key for key, items in record_lists.items() if not is_one_text(key, items)]
    if len(lists) == 1 and (merge_items(top[lists[0]]) or not top[lists[0]]):
        return Layout("rows", (lists[0],))
    return shapes.table_layout(top, (), is_line) or ONE_RECORD


def _follow_fields(
    node: JsonObject, fields: Sequence[str], keys: Keys, is_line: bool = False
) -> Layout | None:
    """Return the layout in which the fields start at `node` or at its rows, or None if they do not."""
    table = shapes.row_lists_layout(node, keys)
    if table and _count_columns(table, [field.removeprefix("data.") for field in fields]):
        return table
    steps = [step for field in fields if (step := split_field(node, field))]
    if not steps:
        if shapes.are_keyed_rows(node) and _starting_in(merge_items(list(node.values())), fields):
            return Layout("rows", keys)
        return None
    if layout := _fields_as_columns(node, steps, keys, is_line):
        return layout
    if layout := _fields_in_lists(node, _starting_in(node, fields), keys, is_line):
        return layout
    key = steps[0][0]
    if isinstance(node[key], dict) and all(name == key and rest for name, rest in steps):
        return _follow_fields(node[key], [rest for _, rest in steps], (*keys, key), is_line) or ONE_RECORD
    return ONE_RECORD


def _fields_as_columns(
    node: JsonObject, steps: list[tuple[str, str]], keys: Keys, is_line: bool
) -> Layout | None:
    """Return the layout if the fields are columns of `node`, as `text` is in {"id": [1, 2], "text": ["a", "b"]}."""
    key, rest = steps[0]
    column = node[key]
    if shapes.are_keyed_columns(node) and not (rest and split_field(column, rest)):
        return Layout("columns", keys, tuple(node))
    if not isinstance(column, list) or (rest and len(steps) == 1 and merge_items(column)):
        return None
    if shapes.are_list_columns(node, is_line) and not all(map(merge_items, node.values())):
        return Layout("columns", keys, tuple(node))

    # A list of strings may hold many documents, or the lines of one.
    are_strings = not rest and all(isinstance(item, str | None) for item in column)
    if is_line or not are_strings or shapes.are_lines(key, column):
        return None
    if is_records_name(key) and len(steps) == 1:
        return Layout("rows", (*keys, key))
    has_title = any(
        isinstance(value, str) and fold(name) not in DATASET_METADATA for name, value in node.items()
    )
    if length(column) > SHORT_LIST and (len(shapes.lists_as_long(node, column)) > 1 or not has_title):
        path = ".".join((*keys, key))
        raise UnclearRecords(
            f"{path!r} is a list of {length(column):,} strings. Set `records: {path}` if each is a document, "
            f"or `records: {TOP_LEVEL}` if they are the lines of one",
            [path, TOP_LEVEL],
        )
    return None


def _fields_in_lists(node: JsonObject, fields: Sequence[str], keys: Keys, is_line: bool) -> Layout | None:
    """Return the layout if the fields all lead through one list of objects, as `articles.text` does."""
    routes = [lists_along(node, field) for field in fields]
    if shared := innermost_shared(routes):
        rows = Layout("rows", keys + shared)
        if not is_line or is_records_name(shared[0]) or max(map(len, routes)) > 1:
            return rows
        if length(_value_at(node, shared)) > SHORT_LIST:
            raise _unclear([rows.path, TOP_LEVEL])
        return ONE_RECORD  # its list is joined, as it would be if more lines followed
    if (
        all(routes)
        and not is_line
        and any(length(_value_at(node, route[0])) > SHORT_LIST for route in routes)
    ):
        raise _unclear([".".join(keys + route[0]) for route in routes] + [TOP_LEVEL])
    return None


def _search(node: JsonObject, fields: Sequence[str], keys: Keys) -> Iterator[Layout]:
    """Yield every layout below `node` whose records have one of the fields."""
    for key, child in node.items():
        child_keys = (*keys, key)
        if len(child_keys) > MAX_DEPTH or (key == "schema" and "data" in node):  # pandas' orient="table"
            continue
        if isinstance(child, dict):
            layout = _follow_fields(child, fields, child_keys)
            if layout is None:
                yield from _search(child, fields, child_keys)
            elif layout != ONE_RECORD:
                yield layout
        elif isinstance(child, list) and not is_one_text(key, child):
            item = merge_items(child)
            if routes := [lists_along(item, field) for field in _starting_in(item, fields)]:
                yield Layout("rows", child_keys + innermost_shared(routes))
            else:
                yield from (layout for layout in _search(item, fields, child_keys) if layout.kind == "rows")


def _count_fields(top: JsonObject, layout: Layout, fields: Sequence[str]) -> int:
    """Count the fields that the records of a nested layout have."""
    if layout.names:
        return _count_columns(layout, fields)
    rows = _value_at(top, layout.keys)
    if isinstance(rows, dict):
        rows = list(rows.values())
    # A field may start above the innermost list, as paragraphs.context does in data.paragraphs.
    ancestors = [_value_at(top, layout.keys[:end]) for end in range(1, len(layout.keys))]
    return max(len(fields_present(_as_object(value), fields)) for value in (rows, *ancestors))


def _choose(top: JsonObject, candidates: list[Layout]) -> Layout:
    """Return the one plausible layout among equals. With several, the recipe must say."""
    if ONE_RECORD in candidates:
        candidates = [layout for layout in candidates if not layout.keys or is_records_name(layout.keys[0])]
    if len(candidates) > 1:
        candidates.sort(key=lambda layout: -text_size(_value_at(top, layout.keys)) if layout.keys else 0)
        raise _unclear([layout.path for layout in candidates])
    (layout,) = candidates
    if layout.keys and not is_records_name(layout.keys[0]) and _is_post(top, layout.keys[0]):
        raise _unclear([layout.path, TOP_LEVEL])
    return layout


def _is_post(top: JsonObject, key: str) -> bool:
    """Whether the object looks like a post with its replies under `key`, and not like a wrapper around them."""
    strings = {name: value for name, value in top.items() if isinstance(value, str)}
    if any(fold(name) in POST_NAMES for name in strings):
        return True
    return text_size(strings) > max(MAX_METADATA_CHARS, text_size(top[key]) / 4)


def _by_shape(node: JsonObject, keys: Keys, is_line: bool) -> Layout:
    """Return a layout with no field to look for. An object is unwrapped only if that loses little of its text."""
    if table := shapes.table_layout(node, keys, is_line):
        return table
    children = {key: child for key, child in node.items() if isinstance(child, dict | list)}
    if "data" in children:
        children.pop("schema", None)
    if not children or len(keys) >= MAX_DEPTH:
        return ONE_RECORD
    key = max(children, key=lambda key: (text_size(children[key]), is_records_name(key)))
    largest = children[key]
    if text_size(largest) < 0.9 * text_size(children if is_records_name(key) else node):
        return ONE_RECORD
    if isinstance(largest, dict):
        return _by_shape(largest, (*keys, key), is_line)
    may_be_rows = is_records_name(key) or (merge_items(largest) and not is_line)
    return Layout("rows", (*keys, key)) if may_be_rows and not is_one_text(key, largest) else ONE_RECORD


def _starting_in(node: JsonObject, fields: Sequence[str]) -> list[str]:
    return [field for field in fields if split_field(node, field)]


def _count_columns(layout: Layout, fields: Sequence[str]) -> int:
    return len(_starting_in(dict.fromkeys(layout.names), fields))


def _as_object(value: Any) -> Any:
    return merge_items(value) if isinstance(value, list) else value


def _value_at(value: Any, keys: Keys) -> Any:
    for key in keys:
        value = _as_object(value)[key]
    return value


def _unclear(paths: list[str]) -> UnclearRecords:
    itself = f", where {TOP_LEVEL!r} is the object itself" if TOP_LEVEL in paths else ""
    reason = f"its records could be at {quoted_names(paths)}{itself}. Name the right one in `records`"
    return UnclearRecords(reason, paths)
