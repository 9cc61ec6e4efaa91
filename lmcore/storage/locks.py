"""Locks that end with their process, and say who holds them."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime

import filelock

from lmcore.base.errors import BusyError
from lmcore.storage import leases
from lmcore.storage.object_store import ObjectStore
from lmcore.storage.store import Store

DATASET_LOCK = "dataset"


def hold(store: Store, name: str, doing: str) -> AbstractContextManager[None]:
    since = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    who = f"process {os.getpid()} on {socket.gethostname()}, {doing} since {since}"
    if isinstance(store, ObjectStore):
        return leases.hold(store, f".locks/{name}", who)
    return _hold_file(store, f".locks/{name}", who)


def is_held(store: Store, name: str) -> bool:
    if isinstance(store, ObjectStore):
        return leases.holder(store, f".locks/{name}") is not None
    if not store.exists(f".locks/{name}.holder"):
        return False
    try:
        with filelock.FileLock(store.path(f".locks/{name}"), timeout=0):
            return False
    except filelock.Timeout:
        return True


@contextmanager
def _hold_file(store: Store, name: str, who: str) -> Iterator[None]:
    path = store.path(name)
    lock = filelock.FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=0.5)
    except filelock.Timeout:
        holder = "another process"
        with suppress(OSError), open(f"{path}.holder") as file:
            holder = file.read() or holder
        raise BusyError(f"{store.root} is in use by {holder}. Try again when it has finished.") from None
    try:
        with suppress(OSError), open(f"{path}.holder", "w") as file:  # a full disk must not stop a clean-up
            file.write(who)
        yield
    finally:
        lock.release()
