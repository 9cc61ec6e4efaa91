"""Deciding whether a file of one JSON object is one record, or where in it the records are.

The object may be an outline of a large file, in which long lists and strings are cut short.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from lmcore.base.errors import quoted_names
from lmcore.sources.readers.fields import MISSING, SAMPLE_ITEMS, fold, lookup, matching, merged
from lmcore.sources.readers.nesting import (
    RECORDS_NAMES,
    SHORT_LIST,
    Keys,
    first_step,
    innermost_shared,
    is_one_text,
    lists_on_the_way,
    no_records_at,
)
from lmcore.sources.readers.records import TOP_LEVEL, Request, UnclearRecords, Unreadable

LINES_NAMES = ("lines", "paragraphs", "verses", "stanzas", "sentences", "tokens", "words")
SPLIT_NAMES = ("train", "validation", "valid", "val", "dev", "test")
ABOUT_A_DATASET = (
    "name",
    "dataset",
    "version",
    "description",
    "license",
    "licence",
    "split",
    "language",
    "status",
)
MAX_DEPTH = 6
OWN_TEXT_CHARS = 200  # more than a version, a date and an address take
POST_NAMES = ("body", "content", "article", "post", "selftext")


class Sample(list[Any]):
    """The first items of a list, and how many it has in all."""

    length = 0


class Layout(NamedTuple):
    # "rows" are the items of a list or the values of an object, and "columns" are one list or object a field.
    kind: Literal["record", "rows", "columns"]
    keys: Keys = ()
    names: Keys = ()  # of the columns, or of the cells of rows that are lists

    @property
    def place(self) -> str:
        """As `records` would name it."""
        return ".".join(self.keys) or TOP_LEVEL


ONE_RECORD = Layout("record")


def find_layout(top: dict[str, Any], request: Request, is_line: bool) -> Layout:
    """Where the records are. `is_line` says that the file is declared to have one record a line."""
    if request.records:
        return ONE_RECORD if request.records == TOP_LEVEL else _named(top, request.records, request.fields)
    if not request.fields:
        return _without_fields(top, is_line)
    named_lists = {key: one for key, one in top.items() if isinstance(one, list) and _is_records_name(key)}
    if not named_lists and all(isinstance(top.get(field), str) for field in request.fields):
        return ONE_RECORD
    own = _follow(top, request.fields, (), is_line)
    own_count = _count(top, own, request.fields) if own else 0
    if own and own != ONE_RECORD:
        return own
    inside = top
    if own_count == len(request.fields) or (own_count and request.whole_rows):
        # A post may list its replies, so only a list that is named like records casts doubt on it.
        inside = named_lists
    counts = {layout: _count(top, layout, request.fields) for layout in _search(inside, request.fields, ())}
    counts[ONE_RECORD] = own_count
    most = max(counts.values())
    if not most:
        return _named_like_records(top) or _table(top, (), is_line) or ONE_RECORD
    best = [layout for layout, count in counts.items() if count == most]
    if ONE_RECORD in best:
        best = [one for one in best if one == ONE_RECORD or (one.keys and _is_records_name(one.keys[0]))]
    if len(best) > 1:
        best.sort(key=lambda layout: -_size(_at(top, layout.keys)) if layout.keys else 0)
        raise _unclear([layout.place for layout in best])
    if best[0].keys and not _is_records_name(best[0].keys[0]) and _has_own_text(top, best[0].keys[0]):
        raise _unclear([best[0].place, TOP_LEVEL])
    return best[0]


def _has_own_text(top: dict[str, Any], key: str) -> bool:
    """Whether the object looks like a post with its replies under `key`, and not like a wrapper around those."""
    strings = {name: value for name, value in top.items() if isinstance(value, str)}
    if any(fold(name) in POST_NAMES for name in strings):
        return True
    return _size(strings) > max(OWN_TEXT_CHARS, _size(top[key]) / 4)


def _unclear(places: list[str]) -> UnclearRecords:
    itself = f", where {TOP_LEVEL!r} is the object itself" if TOP_LEVEL in places else ""
    reason = f"its records could be at {quoted_names(places)}{itself}. Name the right one in `records`"
    return UnclearRecords(reason, places)


def _is_records_name(key: str) -> bool:
    return key.lower() in RECORDS_NAMES


def _length(items: list[Any]) -> int:
    return items.length if isinstance(items, Sample) else len(items)


def _size(value: Any) -> float:
    """About how much text a value holds."""
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list) and value:
        return sum(map(_size, value[:SAMPLE_ITEMS])) * _length(value) / len(value[:SAMPLE_ITEMS])
    return len(value) if isinstance(value, str) else 0


def _at(value: Any, keys: Keys) -> Any:
    for key in keys:
        value = (merged(value) if isinstance(value, list) else value)[key]
    return value


def _count(top: dict[str, Any], layout: Layout, fields: Sequence[str]) -> int:
    """How many of the fields the records at `layout` have."""
    if layout.names:
        return sum(first_step(dict.fromkeys(layout.names), field) is not None for field in fields)
    if layout == ONE_RECORD:
        return sum(lookup(top, field) is not MISSING for field in fields)
    rows = _at(top, layout.keys)
    rows = list(rows.values()) if isinstance(rows, dict) else rows
    # A field may start above the innermost list, as paragraphs.context does in data.paragraphs.
    starts = [_at(top, layout.keys[:end]) for end in range(1, len(layout.keys))]
    records = [merged(one) if isinstance(one, list) else one for one in (rows, *starts)]
    return max(sum(lookup(record, field) is not MISSING for field in fields) for record in records)


def _follow(node: dict[str, Any], fields: Sequence[str], keys: Keys, is_line: bool = False) -> Layout | None:
    """The layout in which `fields` are read from `node`. None if neither it nor its rows have any."""
    steps = [step for field in fields if (step := first_step(node, field))]
    if split := _split(node, keys):
        cells = [field.removeprefix("data.") for field in fields]
        if any(first_step(dict.fromkeys(split.names), cell) for cell in cells):
            return split
    if not steps:
        has_field = _are_keyed_rows(node) and any(first_step(merged(list(node.values())), f) for f in fields)
        return Layout("rows", keys) if has_field else None
    if table := _columns(node, steps, keys, is_line):
        return table
    fields = [field for field in fields if first_step(node, field)]
    ways = [lists_on_the_way(node, field) for field in fields]
    if inner_keys := innermost_shared(ways):
        rows = Layout("rows", keys + inner_keys)
        if not is_line or _is_records_name(inner_keys[0]) or max(map(len, ways)) > 1:
            return rows
        if _length(_at(node, inner_keys)) > SHORT_LIST:
            raise _unclear([rows.place, TOP_LEVEL])
        return ONE_RECORD  # its list is joined, as it would be if more lines followed
    if all(ways) and not is_line and any(_length(_at(node, way[0])) > SHORT_LIST for way in ways):
        raise _unclear([".".join(keys + way[0]) for way in ways] + [TOP_LEVEL])
    key = steps[0][0]
    if isinstance(node[key], dict) and all(name == key and rest for name, rest in steps):
        return _follow(node[key], [rest for _, rest in steps], (*keys, key), is_line) or ONE_RECORD
    return ONE_RECORD


def _search(node: dict[str, Any], fields: Sequence[str], keys: Keys) -> Iterator[Layout]:
    """Every place under `node` whose records have one of the fields."""
    for key, inner in node.items():
        here = (*keys, key)
        if len(here) > MAX_DEPTH or (key == "schema" and "data" in node):  # as pandas' orient="table"
            continue
        if isinstance(inner, dict):
            layout = _follow(inner, fields, here)
            if layout is None:
                yield from _search(inner, fields, here)
            elif layout != ONE_RECORD:
                yield layout
        elif isinstance(inner, list) and not is_one_text(key, inner):
            item = merged(inner)
            if found := [field for field in fields if first_step(item, field)]:
                yield Layout("rows", here + innermost_shared([lists_on_the_way(item, f) for f in found]))
            else:
                yield from (layout for layout in _search(item, fields, here) if layout.kind == "rows")


def _split(node: dict[str, Any], keys: Keys) -> Layout | None:
    """The names of the columns beside rows that are lists, as pandas' orient="split" has them."""
    names = node.get("columns")
    if not (isinstance(names, list) and names and not any(isinstance(one, dict | list) for one in names)):
        return None
    for key, rows in node.items():
        if _is_records_name(key) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
            return Layout("rows", (*keys, key), tuple(map(str, names)))
    return None


def _are_keyed_rows(node: dict[str, Any]) -> bool:
    """Whether each value is a record under its id, as pandas' orient="index" has them."""
    if not node or not all(isinstance(row, dict) for row in node.values()):
        return False
    return (len(node) > 1 or _is_numbered(node)) and not any(key in SPLIT_NAMES for key in node)


def _is_numbered(node: dict[str, Any]) -> bool:
    return all(key.isdigit() for key in node)


def _are_keyed_columns(node: dict[str, Any]) -> bool:
    """Whether each value is a column with the same index, as pandas' orient="columns" has them."""
    first = next(iter(node.values()), None)
    if not isinstance(first, dict) or (len(node) == 1 and not _is_numbered(first)):
        return False
    return all(isinstance(column, dict) and column.keys() == first.keys() for column in node.values())


def _are_list_columns(node: dict[str, Any], is_line: bool) -> bool:
    if len(node) < 2 or not all(isinstance(column, list) for column in node.values()):
        return False
    lengths = {_length(column) for column in node.values()}
    if len(lengths) > 1 or (is_line and max(lengths) <= SHORT_LIST):
        return False
    return not any(_are_lines(key, column) or is_one_text(key, column) for key, column in node.items())


def _are_lines(key: str, items: list[Any]) -> bool:
    return fold(key) in LINES_NAMES and all(isinstance(item, str) for item in items)


def _columns(node: dict[str, Any], steps: list[tuple[str, str]], keys: Keys, is_line: bool) -> Layout | None:
    """The layout if the fields are columns of `node`, and not the fields of one record."""
    key, rest = steps[0]
    column = node[key]
    if _are_keyed_columns(node) and not (rest and first_step(column, rest)):
        return Layout("columns", keys, tuple(node))
    if not isinstance(column, list) or (rest and len(steps) == 1 and merged(column)):
        return None
    if _are_list_columns(node, is_line) and not all(map(merged, node.values())):
        return Layout("columns", keys, tuple(node))
    if rest or _are_lines(key, column) or not all(isinstance(item, str | None) for item in column):
        return None
    if _is_records_name(key) and len(steps) == 1 and not is_line:
        return Layout("rows", (*keys, key))
    has_title = any(
        isinstance(value, str) and fold(name) not in ABOUT_A_DATASET for name, value in node.items()
    )
    as_long = [one for one in node.values() if isinstance(one, list) and _length(one) == _length(column)]
    if _length(column) > SHORT_LIST and (len(as_long) > 1 or not has_title) and not is_line:
        place = ".".join((*keys, key))
        raise UnclearRecords(
            f"{place!r} is a list of {_length(column):,} strings. Set `records: {place}` if each is a document, "
            f"or `records: {TOP_LEVEL}` if they are the lines of one",
            [place, TOP_LEVEL],
        )
    return None


def _named(top: dict[str, Any], place: str, fields: Sequence[str]) -> Layout:
    keys: Keys = ()
    parent: Any = None
    value, rest = top, place
    while rest:
        parent = merged(value) if isinstance(value, list) else value
        if value == []:
            return Layout("rows", keys + tuple(rest.split(".")))
        if not isinstance(parent, dict) or not (step := first_step(parent, rest)):
            raise Unreadable(no_records_at(place, parent))
        keys, value, rest = (*keys, step[0]), parent[step[0]], step[1]
    if isinstance(value, list):
        if (split := _split(parent, keys[:-1])) and split.keys == keys:
            return split
        if not merged(value) and any(matching(field, [keys[-1]]) for field in fields):
            beside = [
                k for k, one in parent.items() if isinstance(one, list) and _length(one) == _length(value)
            ]
            return Layout("columns", keys[:-1], tuple(beside))
        return Layout("rows", keys)
    if isinstance(value, dict):
        inner = [field.removeprefix(place + ".") for field in fields]
        if value and all(isinstance(column, list) for column in value.values()) and not _split(value, keys):
            return Layout("columns", keys, tuple(value))
        layout = _follow(value, inner, keys) if inner else _table(value, keys, False)
        if layout and layout != ONE_RECORD:
            return layout
        if all(isinstance(row, dict) for row in value.values()):
            return Layout("rows", keys)
    raise Unreadable(no_records_at(place, value))


def _table(node: dict[str, Any], keys: Keys, is_line: bool) -> Layout | None:
    """The layout if all of `node` is a table, going by its shape alone."""
    rows = list(node.values())
    if _are_list_columns(node, is_line) and not any(merged(column) for column in rows):
        return Layout("columns", keys, tuple(node))
    if _are_keyed_columns(node) and not _is_numbered(node) and _has_index_inside(node):
        return Layout("columns", keys, tuple(node))
    if _are_keyed_rows(node) and (_is_numbered(node) or len(node) > 2) and set(rows[0]).intersection(*rows):
        return Layout("rows", keys)
    return _split(node, keys)


def _has_index_inside(node: dict[str, dict[str, Any]]) -> bool:
    """Whether the inner keys of a grid name its rows: they are numbers, or many, over cells of one type."""
    first = next(iter(node.values()))
    if _is_numbered(first):
        return True
    types = [{isinstance(cell, str) for cell in one.values() if cell is not None} for one in node.values()]
    return len(first) > max(len(node), 2) and max(map(len, types)) <= 1


def _named_like_records(top: dict[str, Any]) -> Layout | None:
    """The only list of objects or strings with a name such as `data`, even if it is empty."""
    lists = [
        k for k, v in top.items() if _is_records_name(k) and isinstance(v, list) and not is_one_text(k, v)
    ]
    if len(lists) == 1 and (merged(top[lists[0]]) or not top[lists[0]]):
        return Layout("rows", (lists[0],))
    return None


def _without_fields(node: dict[str, Any], is_line: bool, keys: Keys = ()) -> Layout:
    """With no field to look for, the object is unwrapped only where that leaves out little of its text."""
    if table := _table(node, keys, is_line):
        return table
    nested = {key: inner for key, inner in node.items() if isinstance(inner, dict | list)}
    if "data" in nested:
        nested.pop("schema", None)
    if not nested or len(keys) >= MAX_DEPTH:
        return ONE_RECORD
    key = max(nested, key=lambda key: (_size(nested[key]), _is_records_name(key)))
    inner, is_named = nested[key], _is_records_name(key)
    total = _size(nested if is_named else node)
    if _size(inner) < total * 0.9:
        return ONE_RECORD
    if isinstance(inner, dict):
        return _without_fields(inner, is_line, (*keys, key))
    if is_one_text(key, inner) or not (is_named or (merged(inner) and not is_line)):
        return ONE_RECORD
    return Layout("rows", (*keys, key))
