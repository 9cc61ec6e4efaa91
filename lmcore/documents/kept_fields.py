"""The fields that go with a document into shards and exports. A part holds them as one JSON object for each row."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa

from lmcore.sources.readers.fields import MISSING, lookup

# `json` is for lists, objects, and fields whose type varies. Such a column holds each value's JSON.
FieldType = Literal["string", "integer", "float", "boolean", "json", "null"]
ARROW_TYPES = {"integer": pa.int64(), "float": pa.float64(), "boolean": pa.bool_()}
OWN_COLUMNS = (
    *("input_ids", "text", "source", "path", "line", "text_hash", "text_bytes", "split_hash"),
    *("is_answer", "tokens", "answer_tokens", "answer_bytes"),
)


def kept_values(record: object, fields: Sequence[str]) -> dict[str, Any]:
    """Return the fields that a record has, by their columns' names, as values of JSON's kinds."""
    values = {field: lookup(record, field) for field in fields} if isinstance(record, dict) else {}
    return {column_name(field): _plain(value) for field, value in values.items() if value is not MISSING}


def column_name(field: str) -> str:
    return f"record_{field}" if field in OWN_COLUMNS else field


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {_plain(str(key)): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and value - value != 0:  # JSON has no NaN and no infinity
        return None
    if isinstance(value, int | float | None):
        return value
    content = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    return content.decode(errors="replace")


def type_of(value: object) -> FieldType:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int):
        return "integer" if -(2**63) <= value < 2**63 else "json"
    if isinstance(value, float):
        return "float"
    return "string" if isinstance(value, str) else "json"


def common_types(seen: Iterable[tuple[str, FieldType]]) -> dict[str, FieldType]:
    """Return each field's one type, so that every shard has the same columns."""
    types: dict[str, set[FieldType]] = {}
    for field, kind in seen:
        types.setdefault(field, set()).update({kind} - {"null"})
    common: dict[str, FieldType] = {}
    for field, kinds in sorted(types.items()):
        if kinds == {"integer", "float"}:  # as JavaScript writes 1.0
            common[field] = "float"
        else:
            common[field] = "json" if len(kinds) > 1 else next(iter(kinds), "string")
    return common


def schema_of(types: Mapping[str, FieldType]) -> pa.Schema:
    return pa.schema([(field, ARROW_TYPES.get(kind, pa.string())) for field, kind in types.items()])


def rows_of(documents: pa.Table) -> list[dict[str, Any]]:
    return [json.loads(row or "{}") for row in documents["kept_fields"].to_pylist()]


def columns_of(documents: pa.Table, types: Mapping[str, FieldType]) -> list[pa.Array]:
    """Return a column of `schema_of(types)` for each field."""

    def stored(value: Any, kind: FieldType) -> Any:
        if value is not None and kind == "json":
            return json.dumps(value, ensure_ascii=False)
        return float(value) if value is not None and kind == "float" else value

    rows = rows_of(documents) if types else []
    return [
        pa.array([stored(row.get(column.name), types[column.name]) for row in rows], column.type)
        for column in schema_of(types)
    ]
