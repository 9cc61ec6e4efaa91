"""An output on S3, where there are no links, renames or locks, but an object appears whole or not at all."""

import atexit
import errno
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice
from typing import IO

from lmcore.dataset.store import (
    FILES_AT_ONCE,
    OUTPUT_MARKER,
    SCRATCH,
    Store,
    StoredFile,
    explaining_full_disk,
)
from lmcore.errors import BusyError, InputError
from lmcore.hashing import checksum, digest
from lmcore.remote import filesystem, reaching, remote_stamp

READ_AHEAD_BYTES = 4 << 20


@functools.cache
def _local_folder() -> str:
    folder = tempfile.mkdtemp(prefix="lmcore-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


class ObjectStore(Store):
    is_local = False

    def __init__(self, root: str, kind: str = "output", places: dict[str, str] | None = None) -> None:
        """`places` gives other names to files, so that a version can be read as if it were a folder."""
        if not root.startswith("s3://") or kind != "output":
            raise InputError(
                f"The {kind} {root} should be a folder{' or an s3:// URL' * (kind == 'output')}."
            )
        self.root, self.kind, self.places = root.rstrip("/"), kind, places or {}
        self.fs, _ = filesystem(root)
        self._written: dict[str, StoredFile] = {}

    def path(self, name: str) -> str:
        return f"{self.root}/{os.path.normpath(self.places.get(name, name))}".removesuffix("/.")

    def walk(self, folder: str) -> list[str]:
        if self.places:
            return sorted(self.places)
        top = self.path(folder).removeprefix("s3://")
        return sorted(path[len(top) + 1 :] for path in self.fs.find(top))

    def size(self, name: str) -> int:
        return self.fs.size(self.path(name))

    def open(self, name: str) -> IO[bytes]:
        return self.fs.open(self.path(name), "rb", block_size=READ_AHEAD_BYTES)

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

    def age_seconds(self, name: str) -> float:
        return (datetime.now(UTC) - self.fs.info(self.path(name))["LastModified"]).total_seconds()

    def describe(self, name: str) -> StoredFile:
        return self._written.pop(name, None) or super().describe(name)

    def check_reachable(self) -> None:
        bucket = self.root.removeprefix("s3://").partition("/")[0]
        with reaching(self.root):
            if not self.exists(OUTPUT_MARKER):
                self.fs.call_s3(
                    "list_objects_v2", Bucket=bucket, Prefix=self.root[len(f"s3://{bucket}/") :], MaxKeys=1
                )

    def check_ours(self) -> None:
        with reaching(self.root):
            super().check_ours()

    def claim(self) -> None:
        self.check_ours()
        with reaching(self.root):
            if not self.exists(OUTPUT_MARKER):
                self.fs.pipe_file(self.path(OUTPUT_MARKER), f"{self.kind}\n".encode())

    @contextmanager
    def staging(self, name: str, scratch: str = SCRATCH) -> Iterator[str]:
        with (
            explaining_full_disk(_local_folder()),
            tempfile.TemporaryDirectory(dir=_local_folder()) as folder,
        ):
            yield f"{folder}/draft"
            self.put_back(f"{folder}/draft", name)

    def fetch(self, name: str) -> str:
        """A folder is fetched once, since none is changed after it is written."""
        local, within = (
            f"{_local_folder()}/{digest(self.root, name, self.places.get(f'{name}/tokenizer.json'))}",
            f"{name}/",
        )
        files = (
            [one.removeprefix(within) for one in self.places if one.startswith(within)]
            if self.places
            else self.walk(name)
        )
        if not any(files):
            self.fs.get_file(self.path(name), local)
        elif not os.path.exists(local):
            draft = f"{local}-{uuid.uuid4().hex}"
            for file in files:
                os.makedirs(os.path.dirname(f"{draft}/{file}"), exist_ok=True)
                self.fs.get_file(self.path(within + file), f"{draft}/{file}")
            os.rename(draft, local)
        return local

    def put_back(self, local: str, name: str) -> None:
        if os.path.isdir(local):
            for entry in sorted(os.listdir(local), key="config.json".__eq__):  # which marks a model as whole
                self.put_back(f"{local}/{entry}", f"{name}/{entry}")
            return
        self.fs.put_file(local, self.path(name))
        if name.endswith((".parquet", ".pack")):  # these are described next, which would download them again
            with open(local, "rb") as file:
                self._written[name] = StoredFile(path=name, checksum=checksum(file), bytes=file.tell())

    def revision(self, name: str) -> str | None:
        try:
            return self.fs.info(self.path(name))["ETag"]
        except FileNotFoundError:
            return None

    def replace(self, name: str, data: bytes, revision: str | None) -> None:
        """Write only if the object is still at `revision`, or still absent."""
        condition = {"IfMatch": revision} if revision else {"IfNoneMatch": "*"}
        try:
            self.fs.pipe_file(self.path(name), data, chunksize=max(len(data), 5 << 20), **condition)
        except OSError as error:
            refused = (
                error.errno in (errno.EEXIST, errno.EINVAL, errno.EBUSY) or "condition" in str(error).lower()
            )
            if not refused or self.revision(name) == revision:
                raise
            raise BusyError(
                f"Another run published to {self.root} while this one worked, so this one published nothing. "
                "Its work is cached: run it again."
            ) from None

    def point(self, name: str, target: str, scratch: str = SCRATCH) -> None:
        self.write(f"{name}.txt", f"{target}\n".encode())

    def target(self, name: str) -> str:
        return self.read(f"{name}.txt").decode().strip() if self.exists(f"{name}.txt") else name

    def remove(self, name: str) -> None:
        if self.exists(name):
            self.fs.rm(self.path(name), recursive=True)

    def remove_files(self, names: Sequence[str]) -> None:
        for name in names:
            self.fs.rm_file(self.path(name))
