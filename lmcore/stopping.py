"""A flag that long work checks between batches, since a thread cannot be interrupted from outside."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lmcore.errors import LmcoreError

requested = threading.Event()


class Stopped(LmcoreError):
    """The work was abandoned on request."""


def check() -> None:
    if requested.is_set():
        raise Stopped("Stopped before the work was finished.")


@contextmanager
def everything() -> Iterator[None]:
    """Ask all work to stop, for as long as the caller waits for it."""
    already = requested.is_set()
    requested.set()
    try:
        yield
    finally:
        if not already:
            requested.clear()
