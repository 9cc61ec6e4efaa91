"""A report's parts. Users' text goes only into table cells, which no viewer reads as markup."""

import base64
from collections.abc import Iterable, Mapping
from itertools import islice, zip_longest
from typing import TypeVar

from lmcore.base.redaction import hide, secrets
from lmcore.base.terminal import one_line
from lmcore.storage.store import Stored

T = TypeVar("T")


class Section(Stored):
    key: str
    title: str
    rows: list[dict[str, str]] | None = None
    image: str | None = None  # a data: URL


def table(key: str, title: str, rows: Iterable[Mapping[str, object]]) -> Section:
    known = secrets()

    def cell(value: object) -> str:
        if isinstance(value, int | float):
            return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
        return one_line(hide(str(value), known)) if value is not None else ""

    return Section(
        key=key, title=title, rows=[{name: cell(value) for name, value in row.items()} for row in rows]
    )


def picture(key: str, title: str, png: bytes) -> Section:
    return Section(key=key, title=title, image=f"data:image/png;base64,{base64.b64encode(png).decode()}")


def take_in_turn(streams: Iterable[Iterable[T]], count: int) -> list[T]:
    """Return `count` items, taking one from each stream in turn."""
    return list(islice((item for items in zip_longest(*streams) for item in items if item), count))
