"""The names of a Hugging Face ClassLabel, which a table stores as numbers."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from lmcore.chat.values import RowError
from lmcore.sources.files import InputFile
from lmcore.sources.readers.archives import decompressed


def class_names(table: InputFile, format: str) -> dict[str, list[str]]:
    """The names for each column that the file's schema declares a ClassLabel, or a list of them."""
    if format not in ("parquet", "arrow"):
        return {}
    found = {}
    for column, feature in _features(table, format).items():
        feature = feature[0] if isinstance(feature, list) and feature else feature
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[column] = feature["names"]
    return found


def named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [named(one, names) for one in value]
    if not isinstance(value, int):
        return value
    if value >= len(names):
        raise RowError(f"its label is {value}, but the file names only {len(names)} classes")
    return names[value] if value >= 0 else None  # -1 stands for no label


def _features(table: InputFile, format: str) -> Mapping[str, Any]:
    with table.open() as raw, decompressed(raw, table.name) as stream:
        metadata = _schema(stream, format).metadata or {}
    with suppress(KeyError, ValueError, TypeError):
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    return {}


def _schema(stream: IO[bytes], format: str) -> pa.Schema:
    if format == "parquet":
        return pq.read_schema(stream)
    has_footer = stream.read(6) == b"ARROW1"
    stream.seek(0)
    return (pa.ipc.open_file(stream) if has_footer else pa.ipc.open_stream(stream)).schema
