"""Locks that end with their process, and say who holds them."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import datetime

import filelock

from lmcore.base.errors import BusyError
from lmcore.base.terminal import printable
from lmcore.storage import leases
from lmcore.storage.layout import LOCKS
from lmcore.storage.object_store import ObjectStore
from lmcore.storage.store import Store

DATASET_LOCK = "dataset"
MODEL_LOCK = "model"  # for switching the model, and for removing weights
SWEEP_LOCK = "sweep"


def hold(store: Store, name: str, doing: str) -> AbstractContextManager[None]:
    """Take a lock, or raise BusyError. `doing` tells whoever is refused what this process is busy with."""
    since = datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    who = f"process {os.getpid()} on {socket.gethostname()}, {printable(doing)} since {since}"
    if isinstance(store, ObjectStore):
        return leases.hold(store, f"{LOCKS}/{name}", who)
    return _hold_file(store, f"{LOCKS}/{name}", who)


@contextmanager
def hold_once(store: Store, name: str, doing: str) -> Iterator[None]:
    """Take a lock whose name is this process's alone, and leave no file of it behind."""
    with hold(store, name, doing):
        try:
            yield
        finally:
            if not isinstance(store, ObjectStore):  # a lease removes itself
                with suppress(OSError):
                    _remove(store, name)


def remove_abandoned(store: Store, prefix: str) -> None:
    """Remove what killed processes left of the locks that `hold_once` took under names like this."""
    if isinstance(store, ObjectStore):  # a lease that has lapsed may be that of a laptop that is asleep
        return
    for file in store.names(LOCKS):
        name = file.removesuffix(".holder")
        if file.startswith(prefix) and file != name and not is_held(store, name):
            _remove(store, name)


def _remove(store: Store, name: str) -> None:
    store.remove(f"{LOCKS}/{name}.holder")
    store.remove(f"{LOCKS}/{name}")


@contextmanager
def wait_and_hold(store: Store, name: str, doing: str) -> Iterator[None]:
    """Take a lock that others hold only briefly. It waits long enough to outlast a killed holder's lease."""
    deadline = time.monotonic() + 1.5 * leases.LEASE_SECONDS
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(hold(store, name, doing))
                break
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        yield


def is_held(store: Store, name: str) -> bool:
    if isinstance(store, ObjectStore):
        return leases.holder(store, f"{LOCKS}/{name}") is not None
    return store.exists(f"{LOCKS}/{name}.holder") and leases.is_locked(store.path(f"{LOCKS}/{name}"))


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
