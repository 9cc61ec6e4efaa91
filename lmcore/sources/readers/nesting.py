"""Lists inside a record: the turns of one conversation, or records of their own."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lmcore.base.errors import quoted_names
from lmcore.sources.readers.fields import (
    MISSING,
    SAMPLE_ITEMS,
    are_typed_parts,
    fold,
    lookup,
    merge_items,
    split_field,
)
from lmcore.sources.readers.records import TOP_LEVEL, Broken, Item, Record, Request, Unreadable

Keys = tuple[str, ...]  # the path to a value, through objects, and through every item of a list

SHORT_LIST = 20  # items that one poem or one exchange may well have
RECORDS_NAMES = ("data", "records", "rows", "items", "results", "examples", "documents", "docs", "texts")
TURNS_NAME = re.compile("messages|conversations?|turns|dialog(ue)?|chat|utterances")
SPEAKER_NAMES = ("role", "from", "speaker", "author", "sender")
SPEAKERS = ("system", "user", "assistant", "human", "gpt", "bot", "model", "tool")


def is_records_name(key: str) -> bool:
    return key.lower() in RECORDS_NAMES


def is_one_text(name: str, items: list[Any]) -> bool:
    """Whether the objects listed under `name` are the turns of a conversation, or the parts of a message."""
    item = merge_items(items)
    if is_records_name(name) and len(items) > SHORT_LIST:
        return False
    speaker_keys = [key for key in SPEAKER_NAMES if key in item]
    turns = [turn for turn in items[:SAMPLE_ITEMS] if isinstance(turn, Mapping)]
    if any(all(str(turn.get(key)).lower() in SPEAKERS for turn in turns) for key in speaker_keys):
        return True
    if {"role", "content"} <= item.keys() or {"from", "value"} <= item.keys():
        return not is_records_name(name)
    if fold(name) in ("content", "parts"):
        return are_typed_parts(items)
    if not TURNS_NAME.fullmatch(fold(name)) or not item:
        return False
    holds_conversations = any(
        isinstance(inner, list) and not are_typed_parts(inner) and is_one_text(key, inner)
        for key, inner in item.items()
    )
    return not holds_conversations and (bool(speaker_keys) or len(items) <= SHORT_LIST)


def lists_along(record: Mapping[str, Any], field: str, keys: Keys = ()) -> list[Keys]:
    """Return the paths of the lists of records that a field leads through, outermost first."""
    key, rest = split_field(record, field) or ("", "")
    if not rest:
        return []
    inner = record[key]
    keys += (key,)
    if isinstance(inner, Mapping):
        return lists_along(inner, rest, keys)
    if isinstance(inner, list) and (merge_items(inner) or not inner) and not is_one_text(key, inner):
        return [keys, *lists_along(merge_items(inner), rest, keys)]
    return []


def innermost_shared(routes: Sequence[list[Keys]]) -> Keys:
    """Return the innermost list that all fields lead through, given `lists_along` for each."""
    return max((keys for keys in routes[0] if all(keys in route for route in routes)), key=len, default=())


def field_prefix(keys: Keys, request: Request) -> Keys:
    """Return the end of the records' path that the request's fields start with, as `data` in `data.text`."""
    for start in range(len(keys)):
        prefix = fold(".".join(keys[start:])) + "."
        if any(
            fold(field).startswith(prefix) for field in (*request.fields, *request.metadata, *request.keep)
        ):
            return keys[start:]
    return ()


def as_record(line: int, value: Any, request: Request, prefix: Keys = ()) -> Record | Broken:
    """Make a record of a list's item. Its fields are found both with and without `prefix`."""
    if isinstance(value, str) and not (request.whole_rows and len(request.fields) > 1):
        return Record(line, value)
    if not isinstance(value, dict):
        return Broken(line, not_an_object(value))
    if not prefix:
        return Record(line, value)
    nested = value
    for key in reversed(prefix):
        nested = {key: nested}
    return Record(line, value | nested)


def not_an_object(value: object) -> str:
    return f'a record should be an object such as {{"text": "..."}}, but this is {repr(value)[:40]}'


def no_records_at(path: str, value: Any) -> str:
    seen = (
        f"Keys found: {quoted_names(value)}" if isinstance(value, Mapping) else f"Found: {repr(value)[:40]}"
    )
    return f"there is no list of records at {path!r}. {seen}. Name the right key in `records`"


def unnest(items: Iterator[Item], request: Request, whole_file: bool = True) -> Iterator[Item]:
    """Replace each record by those inside it, if `records` says so or the path of the text does."""
    if request.records == TOP_LEVEL:
        return items
    if request.records:
        return _unnest_at(items, request, request.records, whole_file)
    for field in request.fields:
        outer, dot, inner = field.partition(".")
        if dot and ("." in inner or is_records_name(outer)):
            return _unnest_by_fields(items, request)
    return items


def _unnest_at(items: Iterable[Item], request: Request, path: str, whole_file: bool) -> Iterator[Item]:
    """Unnest the records at `path`. If no item of a whole file has it, the recipe is wrong and not a record."""
    keys = tuple(path.split("."))
    prefix = field_prefix(keys, request)
    any_has_path = False
    first_miss = None
    for item in items:
        if not isinstance(item, Record):
            yield item
        elif isinstance(item.value, dict) and isinstance(lookup(item.value, path), list | None):
            any_has_path = True
            yield from _records_at(item.line, item.value, keys, request, prefix)
        else:
            miss = Broken(item.line, no_records_at(path, item.value))
            first_miss = first_miss or miss
            yield miss
    if first_miss and whole_file and not any_has_path:
        raise Unreadable(first_miss.reason, first_miss.line)


def _unnest_by_fields(items: Iterable[Item], request: Request) -> Iterator[Item]:
    """Unnest text that is two lists deep, or in a list with a name such as `data`."""
    for item in items:
        if isinstance(item, Record) and isinstance(item.value, dict):
            routes = [lists_along(item.value, field) for field in request.fields]
            keys = innermost_shared(routes)
            if keys and (max(map(len, routes)) > 1 or is_records_name(keys[0])):
                yield from _records_at(item.line, item.value, keys, request, keys)
                continue
        yield item


def _records_at(
    line: int, value: Any, keys: Keys, request: Request, prefix: Keys
) -> Iterator[Record | Broken]:
    if not keys:
        yield as_record(line, value, request, prefix)
        return
    inner = lookup(value, keys[0]) if isinstance(value, dict) else MISSING
    if inner is MISSING:
        yield Broken(line, no_records_at(keys[0], value))
    elif inner is not None:
        for item in inner if isinstance(inner, list) else [inner]:
            yield from _records_at(line, item, keys[1:], request, prefix)
