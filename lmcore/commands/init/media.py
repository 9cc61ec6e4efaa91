"""Telling a folder of pictures and clips, or a table of them, from a folder of text."""

import itertools
from typing import Any

from lmcore.base.errors import InputError
from lmcore.base.urls import is_url
from lmcore.chat.rows import RowError, kind_of, parse_row
from lmcore.sources.files import InputFile, Listing
from lmcore.sources.kinds import is_container
from lmcore.sources.readers import read_records
from lmcore.sources.readers.fields import fields_present
from lmcore.sources.readers.records import Record, Request
from lmcore.vision.locating import sort_files
from lmcore.vision.webdataset import holds_media

LIKELY_NAMES = {
    "text": ("caption", "captions", "answer", "response", "label"),
    "prompt": ("question", "query"),
}


def vision_settings(files: list[InputFile]) -> dict[str, Any] | None:
    """Return the keys that the recipe's `vision` needs besides `path`, or None if the files are text."""
    kinds = sort_files(Listing(files, {}))
    if not kinds.tables:
        return {} if len(kinds.loose) > len(kinds.unused) else None
    try:
        if all(is_container(table.name) for table in kinds.tables) and holds_media(
            kinds.tables[0], Request(())
        ):
            return {}
        items = itertools.islice(read_records(kinds.tables[0], Request((), whole_rows=True)), 20)
        rows = [item.value for item in items if isinstance(item, Record) and isinstance(item.value, dict)]
        media = [item.value for row in rows for draft in parse_row(row, {}) for item in draft.media]
    except (InputError, RowError):
        return None
    # An article's metadata often holds its picture's URL.
    if not any(isinstance(value, bytes) or (kind_of(value) and not is_url(value)) for value in media):
        return None
    columns = {}
    for role, names in LIKELY_NAMES.items():
        present = fields_present(rows[0], (role, *names))
        if present and present[0] != role:
            columns[role] = present[0]
    return {"columns": columns} if columns else {}
