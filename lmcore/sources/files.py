"""An input file: opening it, and telling whether it has changed without reading it."""

import io
import os
import stat
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from lmcore.base.errors import FileChangedError, InputError
from lmcore.base.redaction import redact
from lmcore.base.urls import is_url, is_web
from lmcore.sources.patterns import MemberChoice
from lmcore.storage.remote import UNRELIABLE, explaining_remote_errors, filesystem, remote_stamp
from lmcore.storage.store import stamp_of

READ_WHOLE_BYTES = 1 << 16
TINY_BYTES = 1 << 14

_tiny_files_lock = threading.Lock()


class Details(NamedTuple):
    size: int
    stamp: str  # changes when the file does
    can_seek: bool = True  # without fetching the whole file
    inode: str | None = None  # of a local file that has several hard links


@dataclass(frozen=True, slots=True)
class InputFile:
    location: str = field(repr=False)  # absolute path, or a URL that may hold a password
    name: str  # relative to the source's root, so that moving the whole source changes nothing
    size: int
    stamp: str
    can_seek: bool = True
    is_named: bool = False  # in `path` itself, so that it is never passed over
    members: MemberChoice | None = None  # of an archive or a workbook, unless all are read

    @property
    def choices(self) -> tuple[object, ...]:
        """What decides the file's documents, beside its content and the request."""
        return self.name, self.is_named, self.members

    def open(self) -> IO[bytes]:
        if not is_url(self.location):
            return open(self.location, "rb") if self.size > READ_WHOLE_BYTES else io.BytesIO(self.read())
        if is_web(self.location):
            from lmcore.sources import web

            return web.open_file(self.location, self.size, self.can_seek)
        fs, path = filesystem(self.location)
        options = {"block_size": 8 << 20, "size": self.size} if "s3" in fs.protocol else {}
        return fs.open(path, "rb", **options)

    def read(self) -> bytes:
        """Read all of a small file. One that has grown fails `check_unchanged`."""
        if is_url(self.location) or self.size > READ_WHOLE_BYTES:
            with self.open() as stream:
                return stream.read()
        # With very many files, each call to the system counts.
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            return os.read(descriptor, self.size + 1)
        finally:
            os.close(descriptor)

    def check_unchanged(self) -> None:
        try:
            if not is_url(self.location):
                unchanged = stamp_of(os.stat(self.location)) == self.stamp
            else:
                now = details_of(self.location)
                same_stamp = now.stamp == self.stamp or self.stamp.endswith(UNRELIABLE)
                unchanged = same_stamp and now.size == self.size
        except FileNotFoundError:
            unchanged = False
        if not unchanged:
            raise changed(self.location)


@dataclass(frozen=True)
class Listing:
    files: list[InputFile]  # sorted by name
    passed_over: dict[str, str]  # why, by location
    identities: list[str] = field(default_factory=list)  # what each of the files resolves to
    pinned: dict[str, str] = field(
        default_factory=dict
    )  # each path on the hub, with the commit that was listed


def changed(location: str) -> FileChangedError:
    return FileChangedError(f"{location} changed while it was being read. Run again once it is complete.")


def are_many_and_tiny(files: Sequence[InputFile]) -> bool:
    """Whether opening the files takes longer than reading them."""
    return len(files) > 100 and sum(file.size for file in files) < len(files) * TINY_BYTES


def one_thread_for_tiny_files(files: Sequence[InputFile]) -> AbstractContextManager[object]:
    """Return a lock if the files are many and tiny. Threads would pass the GIL at each, and be slower than one."""
    return _tiny_files_lock if are_many_and_tiny(files) and not is_url(files[0].location) else nullcontext()


def describe_file(location: str, name: str) -> InputFile:
    details = details_of(location)
    return InputFile(location, as_utf8_name(name), details.size, details.stamp, details.can_seek)


def as_utf8_name(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, which a Parquet string cannot hold."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def shown_location(location: str) -> str:
    """Return a file's location as valid text, and with no credentials."""
    return redact(location) if is_url(location) else as_utf8_name(location)


def details_of(location: str) -> Details:
    """Return a file's size and stamp. FileNotFoundError means that it is not there, and nothing else."""
    if not is_url(location):
        status = os.stat(location)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{location} is a pipe or a device. Save its content to a file and name that.")
        inode = f"{status.st_dev}:{status.st_ino}" if status.st_nlink > 1 else None
        return Details(status.st_size, stamp_of(status), True, inode)
    if is_web(location):
        from lmcore.sources import web

        file = web.describe(location)
        return Details(file.size, file.stamp, file.has_ranges)
    fs, path = filesystem(location)
    with explaining_remote_errors(location):
        info = fs.info(path)
    return Details(info["size"] or 0, remote_stamp(info))
