"""Small pieces of wording that several commands print."""

import os
from collections.abc import Mapping, Sequence

from lmcore.base.terminal import one_line
from lmcore.base.urls import is_url


def short_path(path: str) -> str:
    relative = path if is_url(path) else os.path.relpath(path)
    return one_line(path if relative.startswith("..") else relative)


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


def columns(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """Lay rows out as an indented table under their keys. A column that is empty in every row is left out."""
    from rich.cells import cell_len

    names = [
        name
        for name in dict.fromkeys(name for row in rows for name in row)
        if any(row.get(name) for row in rows)
    ]
    lines = [
        [one_line(cell) for cell in line]
        for line in (names, *([row.get(name, "") for name in names] for row in rows))
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return [
        "".join(
            f"  {cell}{' ' * (width - cell_len(cell))}" for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    ]
