"""Locks that end with their process, and say who holds them."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

import filelock

from lmcore.dataset.store import Store
from lmcore.errors import BusyError

DATASET_LOCK = "dataset"


@contextmanager
def hold(store: Store, name: str, doing: str) -> Iterator[None]:
    if not store.is_local:  # there, a conditional write of the manifest settles who wins
        yield
        return
    path = store.path(f".locks/{name}")
    lock = filelock.FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=0.5)
    except filelock.Timeout:
        holder = "another process"
        with suppress(OSError), open(f"{path}.holder") as file:
            holder = file.read() or holder
        raise BusyError(f"{store.root} is in use by {holder}. Try again when it has finished.") from None
    try:
        since = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
        with suppress(OSError), open(f"{path}.holder", "w") as file:  # a full disk must not stop a clean-up
            file.write(f"process {os.getpid()} on {socket.gethostname()}, {doing} since {since}")
        yield
    finally:
        lock.release()


def is_held(store: Store, name: str) -> bool:
    if not store.is_local:
        return True  # there is no telling
    if not store.exists(f".locks/{name}.holder"):
        return False
    try:
        with filelock.FileLock(store.path(f".locks/{name}"), timeout=0):
            return False
    except filelock.Timeout:
        return True
