"""Getting a document's text out of a record's fields."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lmcore.documents.readers.records import MAX_RECORD_BYTES, TOO_LARGE, UNDECODABLE, Broken, Record
from lmcore.documents.readers.streams import BAD_CHARACTER
from lmcore.errors import listing

MISSING: Any = object()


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
    if isinstance(nested, list) and all(isinstance(item, Mapping) for item in nested):
        found = [lookup(item, inner) for item in nested]  # such as messages.content
        return MISSING if any(one is MISSING for one in found) else found
    return lookup(nested, inner) if isinstance(nested, Mapping) else MISSING


def field_names(record: Mapping[str, Any], depth: int = 3) -> list[str]:
    names = []
    for name, value in record.items():
        value = value[0] if isinstance(value, list) and value else value
        nested = field_names(value, depth - 1) if depth and isinstance(value, Mapping) else []
        names += [f"{name}.{inner}" for inner in nested] or [name]
    return names


def no_such_field(field: str, found: Sequence[str]) -> str:
    if any(BAD_CHARACTER in name for name in found):
        return UNDECODABLE
    return f"there is no field {field!r}. Fields found: {listing(found)}. Name the right one in `text`"


def document_text(record: Record, fields: Sequence[str]) -> bytes | Broken:
    """The record's text as UTF-8. Several fields, or a list of lines, are joined with line breaks."""
    line, value = record
    pieces: list[Any] = []
    if isinstance(value, dict):
        for field in fields:
            found = lookup(value, field)
            if found is MISSING:
                return Broken(line, no_such_field(field, field_names(value)))
            if not found and isinstance(found, str | bytes | None):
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
        return f"the field {field!r} holds fields of its own, not text: {listing(value)}"
    return f"the field {field!r} holds {repr(value)[:40]}, which is not text"


def metadata_text(record: Record, field: str) -> str | None:
    """As text, since a field's type may change from one record to the next."""
    value = lookup(record.value, field) if isinstance(record.value, dict) else None
    if value is MISSING or isinstance(value, dict | list | None) or value == "":
        return None
    text = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    return text.decode(errors="replace")
