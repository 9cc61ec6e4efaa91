"""Trying again after a transient error."""

import time
from collections.abc import Callable
from typing import TypeVar

from lmcore.base import stopping
from lmcore.base.errors import is_transient

PAUSES_SECONDS = (1.0, 4.0, 16.0)

T = TypeVar("T")


def retrying(work: Callable[[], T]) -> T:
    """Return what `work` returns, calling it again after each pause while it fails with a transient error."""
    for pause in PAUSES_SECONDS:
        try:
            return work()
        except Exception as error:
            if not is_transient(error) or stopping.requested.is_set():
                raise
        time.sleep(pause)
    return work()
