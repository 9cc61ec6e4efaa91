"""Locks in a bucket. A lease is an object that its holder keeps renewing, and that only a conditional write takes.

A killed holder's lease is free at once on its own machine, and after LEASE_SECONDS on any other.
"""

import fcntl
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock
from pydantic import ValidationError

from lmcore.base.errors import BusyError
from lmcore.storage.object_store import ObjectStore, write_guards
from lmcore.storage.store import Stored

LEASE_SECONDS = 120.0


class _LeaseRecord(Stored):
    holder: str  # in words
    token: str  # names a file that the holder keeps locked on its own machine
    renewals: int = 0  # so that each renewal is another revision


def holder(store: ObjectStore, name: str) -> str | None:
    """Return who holds the lease, if anyone does."""
    return _read_lease(store, name)[1]


@contextmanager
def hold(store: ObjectStore, name: str, who: str) -> Iterator[None]:
    revision, other = _read_lease(store, name)
    if other:
        raise BusyError(
            f"{store.root} is in use by {other}. Try again when it has finished, or {LEASE_SECONDS:.0f} seconds "
            "after it was killed."
        )
    lease = _Lease(store, name, _LeaseRecord(holder=who, token=uuid.uuid4().hex), revision)
    with filelock.FileLock(_liveness_file(lease.record.token), thread_local=False):
        lease.renew()
        renewer = threading.Thread(target=lease.keep_renewing, daemon=True)
        renewer.start()
        guard = (store.root, lease.check)
        write_guards.append(guard)
        try:
            yield
        finally:
            write_guards.remove(guard)
            lease.released.set()
            renewer.join()
            lease.release()


class _Lease:
    def __init__(self, store: ObjectStore, name: str, record: _LeaseRecord, revision: str | None) -> None:
        self.store, self.name, self.record, self.revision = store, name, record, revision
        self.renewed = 0.0
        self.released = threading.Event()
        self._renewing = threading.Lock()

    def renew(self) -> None:
        with self._renewing:
            started = time.time()  # which, unlike a monotonic clock, goes on while a laptop sleeps
            record = self.record.model_copy(update={"renewals": self.record.renewals + 1})
            revision = self.store.replace(self.name, record.model_dump_json().encode(), self.revision)
            if revision is None:
                raise BusyError(f"Another command has taken over {self.store.root}, so this one stopped.")
            self.record, self.revision, self.renewed = record, revision, started

    def keep_renewing(self) -> None:
        while not self.released.wait(LEASE_SECONDS / 8):
            with suppress(Exception):  # `check` tries again before the next write, and reports it there
                self.renew()

    def check(self) -> None:
        """Raise if the lease is lost. A process that was paused or cut off must know that before it writes."""
        if time.time() - self.renewed > LEASE_SECONDS / 2:
            self.renew()

    def release(self) -> None:
        with suppress(Exception):  # a lease that is left behind is free as a killed holder's is
            self.check()
            self.store.fs.rm_file(self.store.path(self.name))
            os.unlink(_liveness_file(self.record.token))


def _read_lease(store: ObjectStore, name: str) -> tuple[str | None, str | None]:
    """Return the lease's revision, and who holds it."""
    try:
        revision, age = store.revision_and_age(name)
        if age > LEASE_SECONDS:
            return revision, None
        record = _LeaseRecord.model_validate_json(store.read(name))
    except FileNotFoundError:
        return None, None
    except ValidationError:
        return revision, "another process"
    return revision, None if _has_ended(record.token) else record.holder


def _liveness_file(token: str) -> str:
    return os.path.join(tempfile.gettempdir(), f"lmcore-lease-{os.path.basename(token)}")


def _has_ended(token: str) -> bool:
    path = _liveness_file(token)
    is_ours = os.access(path, os.W_OK)  # and not another machine's, or another account's
    return is_ours and not is_locked(path)


def is_locked(path: str) -> bool:
    """Return whether a live process holds the lock on a local file."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, or two that ask would see each other
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
