"""Small pieces of wording that several commands print."""

import os

from lmcore.base.terminal import one_line
from lmcore.base.urls import is_url


def short_path(path: str) -> str:
    relative = path if is_url(path) else os.path.relpath(path)
    return one_line(path if relative.startswith("..") else relative)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)
