"""A flag that long work checks between batches, since a thread cannot be interrupted from outside."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from lmcore.base.errors import LmcoreError


class _Flag:
    """Unlike threading.Event it takes no lock, on which a signal handler that interrupts another would deadlock."""

    _value = False

    def set(self) -> None:
        self._value = True

    def clear(self) -> None:
        self._value = False

    def is_set(self) -> bool:
        return self._value


requested = _Flag()


class Stopped(LmcoreError):
    """The work was abandoned on request."""


def request() -> None:
    requested.set()


def check() -> None:
    if requested.is_set():
        raise Stopped("Stopped before the work was finished.")


@contextmanager
def stopping_all() -> Iterator[None]:
    """Ask all work to stop, for as long as the caller waits for it."""
    was_requested = requested.is_set()
    requested.set()
    try:
        yield
    finally:
        if not was_requested:
            requested.clear()


@contextmanager
def heeding_one_sigterm() -> Iterator[None]:
    """Pass only the block's first SIGTERM to its handler, since a second would cut the winding up short.

    SIGTERM stays ignored after the block, until whoever set the handler replaces it.
    """
    handler = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def once(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        handler(number, frame)

    signal.signal(signal.SIGTERM, once)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Turn Ctrl-C and SIGTERM into a request to stop, and deliver them afterwards. A second Ctrl-C does not wait."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def defer(number: int, frame: object) -> None:
        received.append(number)
        requested.set()
        # SIGTERM stays deferred: a scheduler sends it to every process, and torchrun passes on its own too.
        signal.signal(signal.SIGINT, previous[signal.SIGINT])

    previous = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if received:
            requested.clear()
            signal.raise_signal(received[0])
