"""The shapes in which a JSON object holds a table, with pandas' name for each:

    row lists      {"columns": ["id", "text"], "data": [[1, "a"], [2, "b"]]}    orient="split"
    keyed rows     {"0": {"id": 1, "text": "a"}, "1": {"id": 2, "text": "b"}}   orient="index"
    keyed columns  {"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}}       orient="columns"
    list columns   {"id": [1, 2], "text": ["a", "b"]}                           to_dict("list")

Throughout, `keys` lead from the top of the file to `node`, and `is_line` says that the file is one line of
JSON Lines. Such a line is most likely one record, so it takes more evidence to read it as a table.
"""

from typing import Any, Literal, NamedTuple

from lmcore.sources.readers.fields import SAMPLE_ITEMS, fold, merge_items
from lmcore.sources.readers.nesting import SHORT_LIST, Keys, is_one_text, is_records_name
from lmcore.sources.readers.records import TOP_LEVEL

MAX_DEPTH = 6  # at which records are looked for
LINES_NAMES = ("lines", "paragraphs", "verses", "stanzas", "sentences", "tokens", "words")
SPLIT_NAMES = ("train", "validation", "valid", "val", "dev", "test")
JsonObject = dict[str, Any]


class Layout(NamedTuple):
    """Where a JSON object keeps its records, and in which form."""

    # "rows" are the items of a list or the values of an object. "columns" are a list or object for each field.
    kind: Literal["record", "rows", "columns"]
    keys: Keys = ()
    names: Keys = ()  # of the columns, or of the cells of rows that are lists

    @property
    def path(self) -> str:
        """The value of the recipe's `records` that chooses this layout."""
        return ".".join(self.keys) or TOP_LEVEL


ONE_RECORD = Layout("record")


class ListOutline(list[Any]):
    """The first items of a list, and how many it has in all."""

    length = 0


def length(items: list[Any]) -> int:
    return items.length if isinstance(items, ListOutline) else len(items)


def text_size(value: Any) -> float:
    """Estimate how many characters of text a value holds."""
    if isinstance(value, dict):
        return sum(map(text_size, value.values()))
    if isinstance(value, list) and value:
        sample = value[:SAMPLE_ITEMS]
        return sum(map(text_size, sample)) * length(value) / len(sample)
    return len(value) if isinstance(value, str) else 0


def lists_as_long(node: JsonObject, items: list[Any]) -> Keys:
    """Return the keys of the lists in `node` that are as long as `items`."""
    return tuple(
        key for key, value in node.items() if isinstance(value, list) and length(value) == length(items)
    )


def table_layout(node: JsonObject, keys: Keys, is_line: bool = False) -> Layout | None:
    """Return the layout if all of `node` is a table, going by its shape alone."""
    values = list(node.values())
    if are_list_columns(node, is_line) and not any(map(merge_items, values)):
        return Layout("columns", keys, tuple(node))
    if are_keyed_columns(node) and not _is_numbered(node) and _inner_keys_are_an_index(node):
        return Layout("columns", keys, tuple(node))
    if (
        are_keyed_rows(node)
        and (_is_numbered(node) or len(node) > 2)
        and set(values[0]).intersection(*values)
    ):
        return Layout("rows", keys)
    return row_lists_layout(node, keys)


def row_lists_layout(node: JsonObject, keys: Keys) -> Layout | None:
    names = node.get("columns")
    if not isinstance(names, list) or not names or any(isinstance(name, dict | list) for name in names):
        return None
    for key, rows in node.items():
        if is_records_name(key) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
            return Layout("rows", (*keys, key), tuple(map(str, names)))
    return None


def are_keyed_rows(node: JsonObject) -> bool:
    if not node or not all(isinstance(row, dict) for row in node.values()):
        return False
    return (len(node) > 1 or _is_numbered(node)) and not any(key in SPLIT_NAMES for key in node)


def are_keyed_columns(node: JsonObject) -> bool:
    first = next(iter(node.values()), None)
    if not isinstance(first, dict) or (len(node) == 1 and not _is_numbered(first)):
        return False
    return all(isinstance(column, dict) and column.keys() == first.keys() for column in node.values())


def are_list_columns(node: JsonObject, is_line: bool) -> bool:
    if len(node) < 2 or not all(isinstance(column, list) for column in node.values()):
        return False
    lengths = {length(column) for column in node.values()}
    if len(lengths) > 1 or (is_line and max(lengths) <= SHORT_LIST):
        return False
    return not any(are_lines(key, column) or is_one_text(key, column) for key, column in node.items())


def are_lines(key: str, items: list[Any]) -> bool:
    """Whether the list under `key` holds the lines of one text."""
    return fold(key) in LINES_NAMES and all(isinstance(item, str) for item in items)


def _is_numbered(node: JsonObject) -> bool:
    return all(key.isdigit() for key in node)


def _inner_keys_are_an_index(node: JsonObject) -> bool:
    """Whether the inner keys of a grid name its rows: they are numbers, or many, over cells of one type."""
    first = next(iter(node.values()))
    if _is_numbered(first):
        return True
    types = [
        {isinstance(cell, str) for cell in column.values() if cell is not None} for column in node.values()
    ]
    return len(first) > max(len(node), 2) and max(map(len, types)) <= 1
