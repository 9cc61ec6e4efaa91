"""Lists inside a record: the turns of one conversation, or records of their own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lmcore.base.errors import quoted_names
from lmcore.sources.readers.fields import (
    MISSING,
    SAMPLE_ITEMS,
    are_typed_parts,
    fold,
    lookup,
    matching,
    merged,
)
from lmcore.sources.readers.records import TOP_LEVEL, Broken, Item, Record, Request, Unreadable

Keys = tuple[str, ...]  # the way to a value through objects, and through every item of a list

SHORT_LIST = 20  # items that one poem or one exchange may well have
RECORDS_NAMES = ("data", "records", "rows", "items", "results", "examples", "documents", "docs", "texts")
TURNS_NAMES = (
    "messages",
    "conversation",
    "conversations",
    "turns",
    "dialog",
    "dialogue",
    "chat",
    "utterances",
)
SPEAKER_NAMES = ("role", "from", "speaker", "author", "sender")
SPEAKERS = ("system", "user", "assistant", "human", "gpt", "bot", "model", "tool")


def is_one_text(name: str, items: list[Any]) -> bool:
    """Whether the objects listed under `name` are the turns of a conversation, or the parts of a message."""
    item = merged(items)
    if name.lower() in RECORDS_NAMES and len(items) > SHORT_LIST:
        return False
    speakers = [key for key in SPEAKER_NAMES if key in item]
    turns = [one for one in items[:SAMPLE_ITEMS] if isinstance(one, Mapping)]
    if any(all(str(turn.get(key)).lower() in SPEAKERS for turn in turns) for key in speakers):
        return True
    if {"role", "content"} <= item.keys() or {"from", "value"} <= item.keys():
        return name.lower() not in RECORDS_NAMES
    if fold(name) in ("content", "parts"):
        return are_typed_parts(items)
    if fold(name) not in TURNS_NAMES or not item:
        return False
    holds_conversations = any(
        isinstance(inner, list) and not are_typed_parts(inner) and is_one_text(key, inner)
        for key, inner in item.items()
    )
    return not holds_conversations and (bool(speakers) or len(items) <= SHORT_LIST)


def first_step(record: Mapping[str, Any], field: str) -> tuple[str, str] | None:
    """The key of `record` that a dotted field starts with, and the rest of the field."""
    if field in record:
        return field, ""
    outer, _, inner = field.partition(".")
    for name, rest in ((field, ""), (outer, inner)):
        if len(keys := matching(name, record)) == 1:
            return keys[0], rest
    return None


def lists_on_the_way(record: Mapping[str, Any], field: str, keys: Keys = ()) -> list[Keys]:
    """The lists of records that a field leads through, outermost first."""
    key, rest = first_step(record, field) or ("", "")
    if not rest:
        return []
    inner, keys = record[key], (*keys, key)
    if isinstance(inner, Mapping):
        return lists_on_the_way(inner, rest, keys)
    if isinstance(inner, list) and (merged(inner) or not inner) and not is_one_text(key, inner):
        return [keys, *lists_on_the_way(merged(inner), rest, keys)]
    return []


def innermost_shared(ways: Sequence[list[Keys]]) -> Keys:
    """The last list that all of these fields lead through."""
    return max((keys for keys in ways[0] if all(keys in way for way in ways)), key=len, default=())


def spelled_prefix(keys: Keys, request: Request) -> Keys:
    """The end of the way to the records that the request's fields repeat, as `data` in `data.text`."""
    for start in range(len(keys)):
        prefix = fold(".".join(keys[start:])) + "."
        if any(fold(field).startswith(prefix) for field in (*request.fields, *request.metadata)):
            return keys[start:]
    return ()


def as_record(line: int, value: Any, request: Request, prefix: Keys = ()) -> Record | Broken:
    """An item of a list as a record. Its fields are found both with and without `prefix`."""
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


def no_records_at(place: str, value: Any) -> str:
    found = (
        f"Keys found: {quoted_names(value)}" if isinstance(value, Mapping) else f"Found: {repr(value)[:40]}"
    )
    return f"there is no list of records at {place!r}. {found}. Name the right key in `records`"


def unnest(items: Iterator[Item], request: Request, whole_file: bool = True) -> Iterator[Item]:
    """Replace each record by those inside it, if `records` says so or the way to the text does."""
    if request.records == TOP_LEVEL:
        return items
    if request.records:
        return _named(items, request, tuple(request.records.split(".")), whole_file)
    starts = [field.partition(".")[0].lower() for field in request.fields if "." in field]
    if any(field.count(".") > 1 for field in request.fields) or set(starts).intersection(RECORDS_NAMES):
        return _evident(items, request)
    return items


def _named(items: Iterable[Item], request: Request, keys: Keys, whole_file: bool) -> Iterator[Item]:
    prefix = spelled_prefix(keys, request)
    applies, first_miss = False, None
    for item in items:
        if not isinstance(item, Record):
            yield item
        elif isinstance(item.value, dict) and isinstance(lookup(item.value, ".".join(keys)), list | None):
            applies = True
            yield from _inside(item.line, item.value, keys, request, prefix)
        else:
            miss = Broken(item.line, no_records_at(".".join(keys), item.value))
            first_miss = first_miss or miss
            yield miss
    if first_miss and whole_file and not applies:
        raise Unreadable(first_miss.reason, first_miss.line)


def _evident(items: Iterable[Item], request: Request) -> Iterator[Item]:
    """Unnest text that is two lists deep, or in a list with a name such as `data`."""
    for item in items:
        if isinstance(item, Record) and isinstance(item.value, dict):
            ways = [lists_on_the_way(item.value, field) for field in request.fields]
            keys = innermost_shared(ways)
            if keys and (max(map(len, ways)) > 1 or keys[0].lower() in RECORDS_NAMES):
                yield from _inside(item.line, item.value, keys, request, keys)
                continue
        yield item


def _inside(line: int, value: Any, keys: Keys, request: Request, prefix: Keys) -> Iterator[Record | Broken]:
    if not keys:
        yield as_record(line, value, request, prefix)
        return
    inner = lookup(value, keys[0]) if isinstance(value, dict) else MISSING
    if inner is MISSING:
        yield Broken(line, no_records_at(keys[0], value))
    elif inner is not None:
        for item in inner if isinstance(inner, list) else [inner]:
            yield from _inside(line, item, keys[1:], request, prefix)
