"""The unit in which an export is written, and shared with the next."""

from collections.abc import Callable
from typing import NamedTuple


class Piece(NamedTuple):
    """Files that are written together. The same key always gives the same bytes."""

    names: list[str]
    key: str
    write: Callable[..., object]  # takes an open file for each name
