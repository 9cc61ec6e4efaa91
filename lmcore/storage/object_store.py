"""An output on S3, where there are no links or renames, but an object appears whole or not at all."""

import atexit
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from itertools import islice
from typing import IO

from lmcore.base.errors import BusyError, InputError
from lmcore.base.hashing import checksum, digest
from lmcore.storage import layout
from lmcore.storage.layout import MARKER, SCRATCH
from lmcore.storage.remote import explaining_remote_errors, filesystem, remote_stamp
from lmcore.storage.store import FILES_AT_ONCE, Store, StoredFile, explaining_full_disk

READ_AHEAD_BYTES = 4 << 20

# For each lease that this process holds: the output's root, and a check that raises once the lease is lost.
write_guards: list[tuple[str, Callable[[], None]]] = []


@functools.cache
def _local_folder() -> str:
    folder = tempfile.mkdtemp(prefix="lmcore-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


class ObjectStore(Store):
    has_links = False
    reads_at_once = 16  # since each waits for the network

    def __init__(self, root: str, kind: str = "output", locations: dict[str, str] | None = None) -> None:
        """`locations` says where each of a version's paths really is, so that it reads as if it were a folder."""
        if not root.startswith("s3://") or kind != "output":
            choices = "a folder or an s3:// URL" if kind == "output" else "a folder"
            raise InputError(f"The {kind} {root} should be {choices}.")
        self.root, self.kind, self.locations = root.rstrip("/"), kind, locations or {}
        self.fs, _ = filesystem(root)
        self._written: dict[str, StoredFile] = {}

    def path(self, name: str) -> str:
        return f"{self.root}/{os.path.normpath(self.locations.get(name, name))}".removesuffix("/.")

    def exists(self, name: str) -> bool:
        try:
            self.fs.info(self.path(name))
        except FileNotFoundError:
            return False
        return True

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.path.basename(path) for path in self.fs.ls(self.path(folder), detail=False))
        except FileNotFoundError:
            return []

    def walk(self, folder: str) -> list[str]:
        if self.locations:
            return sorted(self.locations)
        top = self.path(folder).removeprefix("s3://")
        return sorted(path[len(top) + 1 :] for path in self.fs.find(top))

    def size(self, name: str) -> int:
        return self.fs.size(self.path(name))

    def open(self, name: str) -> IO[bytes]:
        return self.fs.open(self.path(name), "rb", block_size=READ_AHEAD_BYTES)

    def open_for_ranges(self, file: StoredFile) -> IO[bytes]:
        stream = self.fs.open(self.path(file.path), "rb", size=file.bytes, cache_type="none")
        stream.details = {"name": stream.path, "size": file.bytes}  # or it would ask the bucket for them
        return stream

    def read(self, name: str) -> bytes:
        return self.fs.cat_file(self.path(name))

    def read_each(self, names: Iterable[str]) -> Iterator[bytes]:
        remaining = map(self.path, names)
        while paths := list(islice(remaining, FILES_AT_ONCE)):
            for found in self.fs.cat_ranges(paths, None, None, on_error="return"):
                if isinstance(found, Exception) and not isinstance(found, FileNotFoundError):
                    raise found
                yield found if isinstance(found, bytes) else b""

    def stamp(self, name: str) -> str:
        return f"{remote_stamp(self.fs.info(self.path(name)))}:"

    def stamps(self, folder: str) -> Iterator[tuple[str, int, str]]:
        for path, info in self.fs.find(self.path(folder), detail=True).items():
            yield f"{folder}/{os.path.basename(path)}", info["size"], f"{remote_stamp(info)}:"

    def modified(self, name: str) -> float:
        return self.fs.info(self.path(name))["LastModified"].timestamp()

    def describe(self, name: str) -> StoredFile:
        return self._written.pop(name, None) or super().describe(name)

    def check_reachable(self) -> None:
        bucket, _, prefix = self.root.removeprefix("s3://").partition("/")
        try:
            with explaining_remote_errors(self.root):
                self.fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
        except FileNotFoundError as error:
            raise InputError(f"Cannot reach {self.root}: {error}") from None

    def free_bytes(self) -> None:
        return None

    def freed_bytes(self, names: Iterable[str]) -> int:
        return sum(map(self.size, names))

    def relative_path(self, local_path: str) -> str:
        return local_path

    def claim(self) -> None:
        self.check_ours()
        with explaining_remote_errors(self.root):
            if not self.exists(MARKER):
                self.fs.pipe_file(self.path(MARKER), f"{self.kind}\n".encode())

    @contextmanager
    def staging(self, name: str, scratch: str = SCRATCH) -> Iterator[str]:
        with (
            explaining_full_disk(_local_folder()),
            tempfile.TemporaryDirectory(dir=_local_folder()) as folder,
        ):
            yield f"{folder}/draft"
            self.put_back(f"{folder}/draft", name)

    def fetch(self, name: str) -> str:
        """Download a file or a folder. A folder is fetched only once, since none changes after it is written."""
        prefix = f"{name}/"
        local = f"{_local_folder()}/{digest(self.root, name, self.locations.get(f'{name}/tokenizer.json'))}"
        if self.locations:
            files = [path.removeprefix(prefix) for path in self.locations if path.startswith(prefix)]
        else:
            files = self.walk(name)
        if not any(files):
            self.fs.get_file(self.path(name), local)
        elif not os.path.exists(local):
            draft = f"{local}-{uuid.uuid4().hex}"
            for file in files:
                os.makedirs(os.path.dirname(f"{draft}/{file}"), exist_ok=True)
                self.fs.get_file(self.path(prefix + file), f"{draft}/{file}")
            os.rename(draft, local)
        return local

    def put_back(self, local: str, name: str) -> None:
        if os.path.isdir(local):
            for entry in sorted(os.listdir(local), key="config.json".__eq__):  # which marks a model as whole
                self.put_back(f"{local}/{entry}", f"{name}/{entry}")
            return
        self._check_leases()
        self.fs.put_file(local, self.path(name))
        if name.endswith((".parquet", ".pack")):  # these are described next, which would download them again
            with open(local, "rb") as file:
                self._written[name] = StoredFile(path=name, checksum=checksum(file), bytes=file.tell())

    def revision(self, name: str) -> str | None:
        try:
            return self.fs.info(self.path(name))["ETag"]
        except FileNotFoundError:
            return None

    def revision_and_age(self, name: str) -> tuple[str, float]:
        """Return an object's ETag and its age in seconds, by the server's clock, since this machine's may be wrong."""
        bucket, key, _ = self.fs.split_path(self.path(name))
        found = self.fs.call_s3("head_object", Bucket=bucket, Key=key)
        now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])
        return found["ETag"], (now - found["LastModified"]).total_seconds()

    def replace(self, name: str, data: bytes, revision: str | None) -> str | None:
        """Write only if the object is still at `revision`, or still absent. Return the new revision, if written."""
        condition = {"IfMatch": revision} if revision else {"IfNoneMatch": "*"}
        bucket, key, _ = self.fs.split_path(self.path(name))
        try:
            return self.fs.call_s3("put_object", Bucket=bucket, Key=key, Body=data, **condition)["ETag"]
        except OSError:
            if (now := self.revision(name)) == revision:
                raise
            # The write may have arrived although its answer did not.
            return now if self.holds(name, data) else None

    def link(self, source: str, name: str) -> str:
        return source

    def current_revision(self) -> str | None:
        return self.revision(layout.manifest())

    def make_current(self, version: str, manifest: bytes, revision: str | None) -> None:
        name = layout.manifest()
        if not self.holds(name, manifest) and not self.replace(name, manifest, revision):
            raise BusyError(
                f"Another run published to {self.root} while this one worked, so this one published nothing. "
                "Its work is cached: run it again."
            )

    def find_version(self, folder: str) -> tuple[Store, str]:
        with explaining_remote_errors(self.root):
            return self, folder if self.exists(layout.manifest(folder)) else "."

    def with_locations(self, locations: dict[str, str]) -> Store:
        return ObjectStore(self.root, locations=locations)

    def point(self, name: str, target: str, scratch: str = SCRATCH) -> None:
        self.write(f"{name}.txt", f"{target}\n".encode())

    def target(self, name: str) -> str:
        return self.read(f"{name}.txt").decode().strip() if self.exists(f"{name}.txt") else name

    def remove(self, name: str) -> None:
        if self.exists(name):
            self._check_leases()
            self.fs.rm(self.path(name), recursive=True)

    def remove_files(self, names: Sequence[str]) -> None:
        for name in names:
            self._check_leases()
            self.fs.rm_file(self.path(name))

    def _check_leases(self) -> None:
        for root, check in list(write_guards):
            if root == self.root:
                check()
