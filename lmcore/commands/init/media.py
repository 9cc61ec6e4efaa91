"""Telling a folder of pictures and clips, or a table of them, from a folder of text."""

import itertools
from typing import Any

from lmcore.base.errors import InputError
from lmcore.chat.rows import RowError, kind_of, parse_row
from lmcore.sources.files import Listing
from lmcore.sources.readers import read_records
from lmcore.sources.readers.fields import MISSING, lookup
from lmcore.sources.readers.records import Record, Request
from lmcore.vision.locating import sort_files

LIKELY_NAMES = {
    "text": ("caption", "captions", "answer", "response", "label"),
    "prompt": ("question", "query"),
}


def vision_source(listing: Listing, path: str) -> dict[str, Any] | None:
    """The recipe's `vision` for these files, or None if they are text."""
    found = sort_files(listing)
    if not found.tables:
        return {"path": path} if len(found.loose) > len(found.unused) else None
    try:
        items = itertools.islice(read_records(found.tables[0], Request((), whole_rows=True)), 20)
        rows = [item.value for item in items if isinstance(item, Record) and isinstance(item.value, dict)]
        media = [given.value for row in rows for draft in parse_row(row, {}) for given in draft.media]
    except (InputError, RowError):
        return None
    # An article's metadata often holds its picture's URL.
    if not any(isinstance(value, bytes) or (kind_of(value) and "://" not in value) for value in media):
        return None
    columns = {
        role: name
        for role, names in LIKELY_NAMES.items()
        for name in reversed(names)
        if lookup(rows[0], role) is MISSING and lookup(rows[0], name) is not MISSING
    }
    return {"path": path, **({"columns": columns} if columns else {})}
