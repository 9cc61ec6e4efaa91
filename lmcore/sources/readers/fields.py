"""Getting a document's text out of a record's fields."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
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
    return " ".join(name.replace("\ufeff", "").replace("_", " ").split()).casefold()


def matching(wanted: str, names: Iterable[str]) -> list[str]:
    """The names that spell `wanted`: exactly if any does, else apart from letter case and spaces."""
    names = list(names)
    return [name for name in names if name == wanted] or [n for n in names if fold(n) == fold(wanted)]


def lookup(record: Mapping[str, Any], field: str) -> Any:
    """A field's value, or MISSING. A dot leads into a nested record unless a key holds it."""
    if field in record:
        return record[field]
    if len(names := matching(field, record)) == 1:
        return record[names[0]]
    outer, dot, inner = field.partition(".")
    nested = lookup(record, outer) if dot else MISSING
    if nested is None:
        return None
    if isinstance(nested, list):
        return _of_each(nested, inner)
    return lookup(nested, inner) if isinstance(nested, Mapping) else MISSING


def fields_present(record: Mapping[str, Any], fields: Sequence[str]) -> list[str]:
    return [field for field in fields if lookup(record, field) is not MISSING]


def _of_each(items: list[Any], field: str) -> Any:
    """The field of each item that has it, as in messages.content. MISSING if no item has it."""
    items = [item for item in items if item is not None]
    if items and not any(isinstance(item, Mapping) for item in items):
        return MISSING
    found = [_of_item(item, field) for item in items]
    if found and all(one is MISSING for one in found):
        return MISSING
    values: list[Any] = []
    for one in found:
        if isinstance(one, list):
            values += one
        elif one is not MISSING and one is not None:
            values.append(one)
    return values


def _of_item(item: Any, field: str) -> Any:
    if not isinstance(item, Mapping):
        return item
    found = lookup(item, field)
    if found is MISSING and field.endswith(".text"):
        # Among turns that are made of typed parts, a turn of plain text is often just a string.
        plain = lookup(item, field.removesuffix(".text"))
        return plain if isinstance(plain, str) else MISSING
    if isinstance(found, list) and are_typed_parts(found):
        texts = _of_each(found, "text")
        return None if texts is MISSING else texts
    return found


def are_typed_parts(items: list[Any]) -> bool:
    """Whether these are the parts of a message, such as {"type": "text", "text": "Hello"}."""
    parts = [item for item in items if not isinstance(item, str)]
    return bool(parts) and all(isinstance(part, Mapping) and "type" in part for part in parts)


def merged(items: list[Any]) -> dict[str, Any]:
    """One object with all the fields that the first objects of a list have, each with a value if any has one."""
    fields: dict[str, Any] = {}
    for item in items[:SAMPLE_ITEMS]:
        if isinstance(item, Mapping):
            fields |= {name: value for name, value in item.items() if not fields.get(name)}
    return fields


def field_names(record: Mapping[str, Any], depth: int = 3) -> list[str]:
    names = []
    for name, value in record.items():
        value = merged(value) if isinstance(value, list) else value
        nested = field_names(value, depth - 1) if depth and isinstance(value, Mapping) else []
        names += [f"{name}.{inner}" for inner in nested] or [name]
    return names


def no_such_field(field: str, found: Sequence[str]) -> str:
    if any(BAD_CHARACTER in name for name in found):
        return UNDECODABLE
    return f"there is no field {field!r}. Fields found: {quoted_names(found)}. Name the right one in `text`"


def _not_in_record(field: str, record: Mapping[str, Any]) -> str:
    reason = no_such_field(field, field_names(record))
    for name, value in record.items():
        if isinstance(value, list) and lookup(merged(value), field) is not MISSING:
            return f"{reason}, or set `records: {name}` if each item of that list is a document"
    return reason


def _values(record: Mapping[str, Any], fields: Sequence[str]) -> list[tuple[str, Any]]:
    """Look the fields up in order. Neighbours in one list, such as qa.question and qa.answer, go item by item."""
    if len(fields) == 1:
        return [(fields[0], lookup(record, fields[0]))]
    values: list[tuple[str, Any]] = []
    for outer, group in groupby(fields, lambda field: field.rpartition(".")[0]):
        found = [(field, lookup(record, field)) for field in group]
        items = lookup(record, outer) if outer and len(found) > 1 else None
        if isinstance(items, list) and merged(items):
            present = [field for field, value in found if isinstance(value, list)]
            values += [pair for pair in found if pair[0] not in present]
            each = (
                (field, _of_each([item], field.rpartition(".")[2])) for item in items for field in present
            )
            values += [pair for pair in each if pair[1] is not MISSING]
        else:
            values += found
    return values


def document_text(record: Record, fields: Sequence[str]) -> bytes | Broken:
    """The record's text as UTF-8. Several fields, or a list of lines, are joined with line breaks."""
    line, value = record
    pieces: list[Any] = []
    if isinstance(value, dict):
        for field, found in _values(value, fields):
            if found is MISSING:
                return Broken(line, _not_in_record(field, value))
            if (not found and isinstance(found, str | bytes | None)) or found != found:  # pandas' null is NaN
                continue
            for piece in found if isinstance(found, list) else [found]:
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
    """As text, since a field's type may change from one record to the next."""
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
