"""Getting a document's text out of a record's fields."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, product
from typing import Any

from lmcore.base.errors import quoted_names
from lmcore.sources.readers.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    UNDECODABLE,
    Absent,
    Broken,
    Item,
    Record,
)
from lmcore.sources.readers.streams import BAD_CHARACTER

MISSING: Any = object()
SAMPLE_ITEMS = 32  # of a list, to tell what its items are like


def fold(name: str) -> str:
    """Normalize a field's name, so that letter case, spaces and underscores do not matter."""
    return " ".join(name.replace("\ufeff", "").replace("_", " ").split()).casefold()


def matching(wanted: str, names: Iterable[str]) -> list[str]:
    """Return the names that equal `wanted`, or if none does, those that equal it after `fold`."""
    names = list(names)
    return [name for name in names if name == wanted] or [n for n in names if fold(n) == fold(wanted)]


def lookup(record: Mapping[str, Any], field: str) -> Any:
    """Return a field's value, or MISSING. A dot leads into a nested record, unless it is part of a key."""
    if field in record:
        return record[field]
    if len(names := matching(field, record)) == 1:
        return record[names[0]]
    outer, dot, inner = field.partition(".")
    nested = lookup(record, outer) if dot else MISSING
    if nested is None:
        return None
    if isinstance(nested, list):
        return _lookup_each(nested, inner)
    return lookup(nested, inner) if isinstance(nested, Mapping) else MISSING


def fields_present(record: Mapping[str, Any], fields: Sequence[str]) -> list[str]:
    return [field for field in fields if lookup(record, field) is not MISSING]


def split_field(record: Mapping[str, Any], field: str) -> tuple[str, str] | None:
    """Return the key of `record` that a dotted field starts with, and the rest of the field."""
    if field in record:
        return field, ""
    outer, _, inner = field.partition(".")
    for name, rest in ((field, ""), (outer, inner)):
        if len(keys := matching(name, record)) == 1:
            return keys[0], rest
    return None


def _lookup_each(items: list[Any], field: str) -> Any:
    """Return the field of each item that has it, as in messages.content, or MISSING if none has."""
    items = [item for item in items if item is not None]
    if items and not any(isinstance(item, Mapping) for item in items):
        return MISSING
    values = [_lookup_item(item, field) for item in items]
    if values and all(value is MISSING for value in values):
        return MISSING
    flat: list[Any] = []
    for value in values:
        if isinstance(value, list):
            flat += value
        elif value is not MISSING and value is not None:
            flat.append(value)
    return flat


def _lookup_item(item: Any, field: str) -> Any:
    if not isinstance(item, Mapping):
        return item
    value = lookup(item, field)
    if value is MISSING and field.endswith(".text"):
        # Among turns that are made of typed parts, a turn of plain text is often just a string.
        plain = lookup(item, field.removesuffix(".text"))
        return plain if isinstance(plain, str) else MISSING
    if isinstance(value, list) and are_typed_parts(value):
        texts = _lookup_each(value, "text")
        return None if texts is MISSING else texts
    return value


def are_typed_parts(items: list[Any]) -> bool:
    """Whether these are the parts of a message, such as {"type": "text", "text": "Hello"}."""
    parts = [item for item in items if not isinstance(item, str)]
    return bool(parts) and all(isinstance(part, Mapping) and "type" in part for part in parts)


def merge_items(items: list[Any]) -> dict[str, Any]:
    """Merge the first objects of a list into one that has all their fields. It is empty if there are none."""
    fields: dict[str, Any] = {}
    for item in items[:SAMPLE_ITEMS]:
        if isinstance(item, Mapping):
            fields |= {name: value for name, value in item.items() if not fields.get(name)}
    return fields


def field_names(record: Mapping[str, Any], depth: int = 3) -> list[str]:
    names = []
    for name, value in record.items():
        value = merge_items(value) if isinstance(value, list) else value
        nested = field_names(value, depth - 1) if depth and isinstance(value, Mapping) else []
        names += [f"{name}.{inner}" for inner in nested] or [name]
    return names


def no_such_field(field: str, names: Sequence[str]) -> str:
    if any(BAD_CHARACTER in name for name in names):
        return UNDECODABLE
    return f"there is no field {field!r}. Fields found: {quoted_names(names)}. Name the right one in `text`"


def _not_in_record(field: str, record: Mapping[str, Any]) -> str:
    reason = no_such_field(field, field_names(record))
    for name, value in record.items():
        if isinstance(value, list) and lookup(merge_items(value), field) is not MISSING:
            return f"{reason}, or set `records: {name}` if each item of that list is a document"
    return reason


def _values(record: Mapping[str, Any], fields: Sequence[str]) -> list[tuple[str, Any]]:
    """Look the fields up in order. Neighbours in one list, such as qa.question and qa.answer, go item by item."""
    if len(fields) == 1:
        return [(fields[0], lookup(record, fields[0]))]
    values: list[tuple[str, Any]] = []
    for outer, group in groupby(fields, lambda field: field.rpartition(".")[0]):
        pairs = [(field, lookup(record, field)) for field in group]
        items = lookup(record, outer) if outer and len(pairs) > 1 else None
        if not (isinstance(items, list) and merge_items(items)):
            values += pairs
            continue
        listed = [field for field, value in pairs if isinstance(value, list)]
        values += [(field, value) for field, value in pairs if field not in listed]
        for item, field in product(items, listed):
            if (value := _lookup_each([item], field.rpartition(".")[2])) is not MISSING:
                values.append((field, value))
    return values


def document_text(record: Record, fields: Sequence[str]) -> bytes | Broken:
    """Return the record's text as UTF-8. Several fields, or a list of lines, are joined with line breaks."""
    line, value = record
    pieces: list[Any] = []
    if isinstance(value, dict):
        for field, content in _values(value, fields):
            if content is MISSING:
                return Broken(line, _not_in_record(field, value))
            if (not content and isinstance(content, str | bytes | None)) or content != content:
                continue  # null, which pandas writes as NaN
            for piece in content if isinstance(content, list) else [content]:
                if not isinstance(piece, str | bytes | None):
                    return Broken(line, _not_text(field, piece))
                pieces.append(piece or "")
    else:
        pieces = [value]
    try:
        text = b"\n".join([(p if isinstance(p, str) else p.decode()).encode() for p in pieces])
    except UnicodeDecodeError:
        return Broken(line, UNDECODABLE)
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        half_pair = f"the text holds {character!a}, half of a surrogate pair, which is not a character"
        return Broken(line, UNDECODABLE if character == BAD_CHARACTER else half_pair)
    return text if len(text) <= MAX_RECORD_BYTES else Broken(line, TOO_LARGE)


def _not_text(field: str, value: object) -> str:
    if isinstance(value, dict) and next(iter(value), None) == "0":
        return f'the field {field!r} holds a whole column. In pandas, save with orient="records"'
    if isinstance(value, dict):
        return f"the field {field!r} holds fields of its own, not text: {quoted_names(value)}"
    return f"the field {field!r} holds {repr(value)[:40]}, which is not text"


def metadata_text(record: Record, field: str) -> str | None:
    """Return a field as text, since its type may change from one record to the next."""
    value = lookup(record.value, field) if isinstance(record.value, dict) else None
    if value is MISSING or isinstance(value, dict | list | None) or value == "":
        return None
    text = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    return text.decode(errors="replace")


def with_optional_fields(items: Iterator[Item], fields: Sequence[str], absent: Absent) -> Iterator[Item]:
    """Give a record that has only some of the fields nulls for the rest, and note those in `absent`."""
    for item in items:
        if isinstance(item, Record) and isinstance(item.value, dict):
            missing = [field for field in fields if lookup(item.value, field) is MISSING]
            if len(missing) < len(fields):
                for field in fields:
                    if field not in missing:
                        absent[field] = None
                    elif field not in absent:
                        absent[field] = no_such_field(field, field_names(item.value))
                item.value.update(dict.fromkeys(missing))
        yield item


def never_found(absent: Sequence[Absent]) -> str | None:
    """Return the message for a field that no record has, given what was noted in each file or span."""
    notes = [note for part in absent for note in part.items()]
    seen = {field for field, reason in notes if reason is None}
    return next((reason for field, reason in notes if field not in seen), None)
