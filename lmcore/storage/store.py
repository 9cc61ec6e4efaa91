"""All reading and writing of an output goes through here. A file appears whole or not at all."""

import errno
import functools
import os
import shutil
import stat
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from lmcore.base.errors import InputError, LmcoreError, is_transient, quoted_names
from lmcore.base.hashing import checksum, digest
from lmcore.storage.layout import CACHE, CURRENT, MARKER, SCRATCH

FILES_AT_ONCE = 64
NOT_FOUND = (FileNotFoundError, NotADirectoryError)
HARMLESS_NAMES = {".DS_Store", "lost+found", ".gitkeep", ".gitignore"}


class Stored(BaseModel):
    """A frozen record that is saved or printed as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def model_post_init(self, context: object) -> None:
        # pydantic gives each record its own set of field names, which is larger than the record.
        object.__setattr__(self, "__pydantic_fields_set__", _field_names(type(self)))


@functools.cache
def _field_names(kind: Any) -> set[str]:
    return set(kind.model_fields)


class StoredFile(Stored):
    path: str
    bytes: int
    checksum: str


R = TypeVar("R", bound=Stored)


def stamp_of(status: os.stat_result) -> str:
    """Return a string that changes whenever a file's content does. Unlike mtime, ctime cannot be put back."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}:{status.st_ctime_ns}"


@contextmanager
def explaining_full_disk(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise LmcoreError(
            f"The disk that holds {place} is full ({os.strerror(error.errno)}). What was published is "
            "untouched. Free some space and run the same command again."
        ) from None


class Store:
    """Files in a local folder, named by their paths relative to it. ObjectStore does the same for a bucket.

    Only a file that is not there counts as absent. Any other failure to reach one raises its OSError.
    """

    has_links = True  # so that a version shares the cache's files, and does not depend on them
    reads_at_once = 1

    def __init__(self, root: str | os.PathLike[str], kind: str = "output") -> None:
        self.kind = kind
        self.root = os.path.abspath(os.path.expanduser(root))

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def exists(self, name: str) -> bool:
        return _mode(self.path(name), os.stat) != 0

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self.path(folder)))
        except NOT_FOUND:
            return []

    def walk(self, folder: str) -> list[str]:
        """List every file under a folder, by its path from there. Links are not followed."""

        def raise_unless_absent(error: OSError) -> None:
            if not isinstance(error, NOT_FOUND):
                raise error

        top = self.path(folder)
        return sorted(
            os.path.relpath(f"{place}/{name}", top)
            for place, _, names in os.walk(top, onerror=raise_unless_absent)
            for name in names
        )

    def size(self, name: str) -> int:
        return os.path.getsize(self.path(name))

    def open(self, name: str) -> IO[bytes]:
        return open(self.path(name), "rb")

    def open_for_ranges(self, file: StoredFile) -> IO[bytes]:
        """Open a file of which only a few scattered ranges will be read."""
        return self.open(file.path)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def read_each(self, names: Iterable[str]) -> Iterator[bytes]:
        """Read many small files, asking the disk for several at once. A missing file reads as empty."""
        remaining = map(self.path, names)
        while paths := list(islice(remaining, FILES_AT_ONCE)):
            with ExitStack() as stack:
                files = [_open_and_prefetch(path, stack) for path in paths]
                contents = [file.read() if file else b"" for file in files]
            yield from contents

    def modified(self, name: str) -> float:
        return os.path.getmtime(self.path(name))

    def stamp(self, name: str) -> str:
        return stamp_of(os.stat(self.path(name)))

    def stamps(self, folder: str) -> Iterator[tuple[str, int, str]]:
        """Yield the name, size and stamp of each file in a folder."""
        with suppress(FileNotFoundError), os.scandir(self.path(folder)) as entries:
            for entry in filter(os.DirEntry.is_file, entries):
                status = entry.stat()
                yield f"{folder}/{entry.name}", status.st_size, stamp_of(status)

    def cache_folders(self) -> list[str]:
        """List the folders in which jobs keep their results."""
        folders = [f"{CACHE}/{name}" for name in self.names(CACHE) if "." not in name]
        return [folder for folder in folders if folder != SCRATCH]

    def free_bytes(self) -> int | None:
        """Return the free space, or None if there is no limit."""
        path = self.root
        while not os.path.exists(path):
            path = os.path.dirname(path)
        return shutil.disk_usage(path).free

    def freed_bytes(self, names: Iterable[str]) -> int:
        """Return the bytes that deleting these files frees. A hard-linked file counts only if all its links go."""
        links = Counter[int]()
        freed = 0
        for name in names:
            status = os.lstat(self.path(name))
            links[status.st_ino] += 1
            if links[status.st_ino] == status.st_nlink:
                freed += status.st_size
        return freed

    def relative_path(self, local_path: str) -> str:
        """Return a path that stays right if the store and that file are moved together."""
        return os.path.relpath(local_path, os.path.realpath(self.root))

    def fetch(self, name: str) -> str:
        """Return a local path with the content of a file or a folder, for a library that needs one."""
        return self.path(name)

    def put_back(self, local: str, name: str) -> None:
        """Store the changes made to what `fetch` gave."""

    def describe(self, name: str) -> StoredFile:
        with self.open(name) as file:
            return StoredFile(path=name, checksum=checksum(file), bytes=file.tell())

    def check_reachable(self) -> None:
        """Raise if the store cannot be reached, which would otherwise look like an empty one."""
        if _mode(self.root, os.lstat) and not stat.S_ISDIR(_mode(self.root, os.stat)):
            raise InputError(f"The {self.kind} {self.root} is a file, but should be a folder.")

    def is_ours(self) -> bool:
        return self.exists(MARKER) and self.read(MARKER).strip() in (b"", self.kind.encode())

    def check_ours(self) -> None:
        """Refuse a folder that holds someone else's files, since lmcore replaces and removes things in it."""
        self.check_reachable()
        names = set(self.names("")) - HARMLESS_NAMES
        if MARKER in names:
            if (kind := self.read(MARKER).decode(errors="replace").strip()) not in ("", self.kind):
                raise InputError(
                    f"{self.root} is an lmcore {kind}. Choose a new or empty folder for the {self.kind}."
                )
        elif names:
            raise InputError(
                f"{self.root} holds files that lmcore did not write: {quoted_names(sorted(names), 5)}. "
                f"Choose a new or empty folder for the {self.kind}."
            )

    def claim(self) -> None:
        """Make the folder if need be, and mark it as lmcore's."""
        try:
            self.check_ours()
            with explaining_full_disk(self.root):
                os.makedirs(self.root, exist_ok=True)
                if not self.exists(MARKER):
                    with open(self.path(MARKER), "w") as marker:
                        marker.write(f"{self.kind}\n")
        except OSError as error:
            if is_transient(error):
                raise
            raise InputError(f"Cannot write to the {self.kind} {self.root}: {error.strerror}.") from None

    @contextmanager
    def staging(self, name: str, scratch: str = SCRATCH) -> Iterator[str]:
        """Yield a local path to make a file, link or folder at. On success it becomes `name`, in one step."""
        temporary = self.path(f"{scratch}/{uuid.uuid4().hex}")
        try:
            with explaining_full_disk(self.root):
                os.makedirs(os.path.dirname(temporary), exist_ok=True)
                yield temporary
                os.makedirs(os.path.dirname(self.path(name)), exist_ok=True)
                os.replace(temporary, self.path(name))
        finally:
            _remove(temporary)

    @contextmanager
    def create(self, name: str, durable: bool = False, scratch: str = SCRATCH) -> Iterator[IO[bytes]]:
        """Write a file. One that is `durable` also survives a power cut."""
        with self.staging(name, scratch) as temporary, open(temporary, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def write(self, name: str, data: bytes, durable: bool = False, scratch: str = SCRATCH) -> None:
        with self.create(name, durable, scratch) as file:
            file.write(data)

    def holds(self, name: str, data: bytes) -> bool:
        try:
            return self.read(name) == data
        except FileNotFoundError:
            return False

    def write_if_changed(self, name: str, data: bytes) -> None:
        if not self.holds(name, data):
            self.write(name, data, durable=True)

    def copy(self, source: str, name: str) -> None:
        with self.open(source) as original, self.create(name, durable=True) as file:
            shutil.copyfileobj(original, file)

    def link(self, source: str, name: str) -> str:
        """Give `source` a second name, sharing its bytes if possible. Return the name to read it by."""
        with suppress(FileNotFoundError):
            if os.path.samefile(self.path(source), self.path(name)):
                return name
        with self.staging(name) as temporary:
            try:
                os.link(self.path(source), temporary)
            except OSError:
                shutil.copyfile(self.path(source), temporary)
        return name

    def point(self, name: str, target: str, scratch: str = SCRATCH) -> None:
        """Make `name` a relative symbolic link to the folder `target`, in one step."""
        if stat.S_ISDIR(_mode(self.path(name), os.lstat)):
            # A copy of the output that followed links has a real folder here, which may hold anything.
            os.rename(self.path(name), self.path(f"{name}.replaced-{uuid.uuid4().hex[:8]}"))
        with self.staging(name, scratch) as temporary:
            os.symlink(target, temporary)

    def target(self, name: str) -> str:
        """Return the folder that `name` points to now, or `name` if it is no link."""
        return os.readlink(self.path(name)) if stat.S_ISLNK(_mode(self.path(name), os.lstat)) else name

    def current_revision(self) -> str | None:
        """Return a mark by which `make_current` notices another writer. A folder's lock makes one needless."""
        return None

    def make_current(self, version: str, manifest: bytes, revision: str | None) -> None:
        """Switch `dataset` to a version's folder, in one step."""
        if self.target(CURRENT) != version:
            self.point(CURRENT, version)

    def find_version(self, folder: str) -> tuple["Store", str]:
        """Return where to read a version from, such that a later switch of `dataset` cannot move it.

        If `folder` is not there, the root is taken to be a version's own folder.
        """
        path = self.path(folder) if self.exists(folder) else self.root
        return Store(os.path.realpath(path, strict=True)), "."

    def with_locations(self, locations: dict[str, str]) -> "Store":
        """Return a store that reads a version's files by the paths in its manifest."""
        return self

    def remove(self, name: str) -> None:
        _remove(self.path(name))

    def remove_files(self, names: Sequence[str]) -> None:
        """Remove files, and the folders that this leaves empty."""
        for name in names:
            self.remove(name)
        for folder in sorted({os.path.dirname(name) for name in names}, reverse=True):
            with suppress(OSError):
                os.removedirs(self.path(folder))  # the marker keeps it from going past the root

    def save_record(self, name: str, record: Stored, scratch: str = SCRATCH) -> None:
        text = record.model_dump_json()
        self.write(name, f"{digest(text)}\n{text}".encode(), scratch=scratch)

    def load_record(self, name: str, kind: type[R]) -> R | None:
        """Return a saved record, or None if it is missing or damaged."""
        return next(self.load_records([name], kind))

    def load_records(self, names: Iterable[str], kind: type[R]) -> Iterator[R | None]:
        for content in self.read_each(names):
            try:
                expected, _, text = content.decode().partition("\n")
                record = kind.model_validate_json(text) if digest(text) == expected else None
            except (UnicodeDecodeError, ValidationError):
                record = None
            yield record


def _open_and_prefetch(path: str, stack: ExitStack) -> IO[bytes] | None:
    try:
        file = stack.enter_context(open(path, "rb", buffering=0))  # noqa: SIM115
    except FileNotFoundError:
        return None
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)
    return file


def _mode(path: str, stat_call: Callable[[str], os.stat_result]) -> int:
    """Return a path's mode, or 0 if it is not there. os.path.exists would say that of any error."""
    try:
        return stat_call(path).st_mode
    except NOT_FOUND:
        return 0


def _remove(path: str) -> None:
    if stat.S_ISDIR(_mode(path, os.lstat)):
        shutil.rmtree(path)
    else:
        with suppress(*NOT_FOUND):
            os.unlink(path)
