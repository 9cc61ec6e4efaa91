"""The names of a Hugging Face ClassLabel, which a table stores as numbers."""

import json
from typing import Any

from lmcore.chat.values import RowError
from lmcore.sources.files import InputFile
from lmcore.sources.readers.columnar import read_schema
from lmcore.sources.readers.reading import open_content
from lmcore.sources.readers.records import Request


def class_names(table: InputFile, format: str) -> dict[str, list[str]]:
    """Return the class names of each column that the schema declares a ClassLabel, or a list of them."""
    if format not in ("parquet", "arrow"):
        return {}
    with open_content(table, Request(format=format)) as content:
        metadata = read_schema(content).metadata or {}
    try:
        features = dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (KeyError, ValueError, TypeError):
        return {}
    names = {}
    for column, feature in features.items():
        # A list of labels is declared as [label], or as {"feature": label}.
        if isinstance(feature, list) and feature:
            feature = feature[0]
        if isinstance(feature, dict):
            feature = feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            names[column] = feature["names"]
    return names


def named(value: Any, names: list[str]) -> Any:
    """Replace a class number, or each in a list, by its name."""
    if isinstance(value, list):
        return [named(item, names) for item in value]
    if not isinstance(value, int):
        return value
    if value >= len(names):
        raise RowError(f"its label is {value}, but the file names only {len(names)} classes")
    return names[value] if value >= 0 else None  # -1 stands for no label
