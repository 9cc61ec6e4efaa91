"""Reading a table's row as an item, or as pairs of them."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from lmcore.base.errors import quoted_names
from lmcore.chat.rows import KINDS, USUAL_NAMES
from lmcore.chat.turns import Kind
from lmcore.chat.values import (
    FILE_KEYS,
    Media,
    RowError,
    as_list,
    as_media,
    as_text,
    check_encodes,
    check_not_url,
    is_absent,
    kind_of,
    non_empty,
)
from lmcore.retrieval.items import Item, Pair
from lmcore.sources.readers.fields import field_names, fields_present, fold, lookup, matching

KIND_BY_FIELD: dict[str, Kind] = {fold(name): kind for kind in KINDS for name in USUAL_NAMES[kind]}
MEDIA_FIELDS = (*USUAL_NAMES["video"], *USUAL_NAMES["image"])
ITEM_FIELDS = (*MEDIA_FIELDS, "text")
CAPTION_FIELDS = ("text", "caption", "captions")
PAIR_FIELDS = {
    "query": ("query", "anchor"),
    "positive": ("positive", "positives", "pos"),
    "negatives": ("negatives", "negative", "neg", "hard_negatives", "hard_negative"),
}
JSON_LISTS = ('["', "[{", "[]")
NUMBERED_NEGATIVE = re.compile(r"negative[ _]?\d+", re.IGNORECASE)  # as sentence-transformers names them


class ItemReader:
    """Reads the rows of one table. It remembers which columns hold paths, which a string alone does not tell."""

    def __init__(self, format: str = "") -> None:
        self._has_only_cells = format in ("csv", "tsv", "excel")
        self._holds_paths: dict[str, bool] = {}

    def item(self, row: Mapping[str, Any], fields: Iterable[str]) -> Item[Media]:
        """Return what some fields hold together. It is empty if they hold nothing."""
        values = non_empty({field: lookup(row, field) for field in present(row, fields)})
        has_media = any(map(_kind_in, values.keys() - {"file_name"}))
        if has_media or not kind_of(str(values.get("file_name"))):
            values.pop("file_name", None)  # it only says what a picture's or a text's file was called
        return _joined([self.read(value, field) for field, value in values.items()])

    def read(self, value: Any, field: str) -> Item[Media]:
        """Return the item in one field's value. The parts of a list are joined."""
        kind = _kind_in(field)
        if isinstance(value, list):
            return _joined([self.read(part, field) for part in as_list(value)])
        if is_absent(value):
            return Item("")
        if isinstance(value, dict) and present(value, ITEM_FIELDS):
            return self.item(value, ITEM_FIELDS)
        if kind or _is_file(value) or self._is_path(value, field):
            medium = as_media(kind or "image", value)
            check_not_url(medium)
            if isinstance(medium.value, str):
                check_encodes(medium.value)
            return Item("", (medium,))
        if isinstance(value, dict):
            raise RowError(
                f"its {field} should have `text`, `image` or `video`, but has {quoted_names(value)}"
            )
        text = as_text(value, field) or ""
        check_encodes(text)
        return Item(text)

    def several(self, value: Any, field: str) -> list[Item[Media]]:
        """Return an item for each part of a list, which a cell holds as JSON, or else the one item."""
        if self._has_only_cells and isinstance(value, str) and value.startswith(JSON_LISTS):
            with suppress(ValueError):
                value = json.loads(value)
        return [self.read(part, field) for part in as_list(value)]

    def _is_path(self, value: Any, field: str) -> bool:
        """Return whether a value names a picture or clip, as its column's first did. One in `text` never does."""
        is_named_so = isinstance(value, str) and field != "text" and bool(kind_of(value.strip()))
        return self._holds_paths.setdefault(field, is_named_so) and is_named_so


def present(row: Mapping[str, Any], fields: Iterable[str]) -> list[str]:
    """Return the fields that a row has. Most that are asked for are absent, and its keys alone rule those out."""
    return fields_present(row, _possible(tuple(row), tuple(fields)))


@functools.lru_cache(maxsize=1024)
def _possible(keys: tuple[str, ...], fields: tuple[str, ...]) -> list[str]:
    return [field for field in fields if "." in field or matching(field, keys)]


@functools.lru_cache(maxsize=1024)
def _kind_in(field: str) -> Kind | None:
    return KIND_BY_FIELD.get(fold(field.rpartition(".")[2]))


def pair_fields(role: str, columns: Mapping[str, str]) -> tuple[str, ...]:
    return (columns[role],) if role in columns else PAIR_FIELDS[role]


def is_pair(row: object) -> bool:
    """Return whether a record has a query and a positive under their usual names."""
    return isinstance(row, dict) and all(present(row, PAIR_FIELDS[role]) for role in ("query", "positive"))


def is_mismatch(row: Mapping[str, Any]) -> bool:
    """Return whether a row's `label` says that its positive is none, as in tables of yes and no."""
    return (
        bool(present(row, ["label"])) and lookup(row, "label") in (0, "0", "false", "False") and is_pair(row)
    )


def fields_by_role(row: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the row's fields for each role. Without fields of their own, a picture is the query of its caption."""
    fields = {role: present(row, pair_fields(role, columns))[:1] for role in PAIR_FIELDS}
    if "negatives" not in columns:
        fields["negatives"] += filter(NUMBERED_NEGATIVE.fullmatch, row)
    taken = {fold(name) for names in fields.values() for name in names}
    media = [name for name in present(row, MEDIA_FIELDS) if fold(name) not in taken]
    captions = [name for name in present(row, CAPTION_FIELDS) if fold(name) not in taken]
    spare = [names for names in (media, captions[:1]) if names]
    has_media = bool(media) or not taken.isdisjoint(KIND_BY_FIELD)
    for role in ("query", "positive"):
        if not fields[role] and role not in columns and has_media and spare:
            fields[role] = spare.pop(0)
        if not fields[role]:
            raise RowError(
                f"there is no field {pair_fields(role, columns)[0]!r}. Fields found: "
                f"{quoted_names(field_names(row, 0))}. Name the right one in `columns`, as in "
                "{query: title, positive: body}"
            )
    return fields


def read_pairs(
    row: Mapping[str, Any], fields: Mapping[str, Sequence[str]], reader: ItemReader
) -> list[Pair[Media]]:
    """Return a pair for each of the row's positives, or none if a side is empty or wrong. `fields` are by role."""
    if is_mismatch(row):
        return []
    query, (first, *_) = reader.item(row, fields["query"]), fields["positive"]
    if fold(first) in (*PAIR_FIELDS["positive"], *CAPTION_FIELDS):
        positives = reader.several(lookup(row, first), first)
    else:  # a list there is one document's lines, as in a source of text
        positives = [reader.item(row, fields["positive"])]
    negatives = [item for field in fields["negatives"] for item in reader.several(lookup(row, field), field)]
    usable = tuple(filter(has_content, negatives))
    return [Pair(query, one, usable) for one in positives if has_content(query) and has_content(one)]


def has_content(item: Item[Any]) -> bool:
    return bool(item.text or item.media)


def _is_file(value: Any) -> bool:
    """Return whether a value is a file as Hugging Face's tables hold one, or bytes that are no text."""
    if isinstance(value, dict):
        return any(key in non_empty(value) for key in FILE_KEYS)
    return isinstance(value, bytes) and b"\0" in value[:1024]


def _joined(items: Sequence[Item[Media]]) -> Item[Media]:
    if len(items) == 1:
        return items[0]
    media = sorted(
        (medium for item in items for medium in item.media), key=lambda medium: medium.kind != "video"
    )
    return Item("\n".join(item.text for item in items if item.text), tuple(media))
