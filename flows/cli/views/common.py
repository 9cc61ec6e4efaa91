"""Small pieces of wording that several commands print."""

import os
from typing import Any

from lmcore.base.terminal import one_line


def short_path(path: str) -> str:
    relative = os.path.relpath(path) if "://" not in path else path
    return one_line(path if relative.startswith("..") else relative)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def place(row: dict[str, Any]) -> str:
    return one_line(f"{row['source']}: {row['path']}, line {row['line']}")


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
