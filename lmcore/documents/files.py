"""Finding a source's files, and telling whether one has changed without reading it."""

import glob
import io
import json
import os
import re
import stat
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import IO, Any

from lmcore.dataset.store import OUTPUT_MARKER, stamp_of
from lmcore.errors import FileChangedError, InputError, matches_nothing
from lmcore.redaction import redact
from lmcore.remote import filesystem, reaching, remote_stamp

# Whole names only: __local_c4_builder-train.tfrecord and license_plates.csv are data.
ABOUT_THE_FOLDER = re.compile(
    r"(readme([._-][a-z]{2}([_-][a-z]{2})?)?|licen[cs]e(-\w+)?|copying|notice|changelog)(\.(md|txt|rst))?",
    re.IGNORECASE,
)
COMPANION = re.compile(
    r""".*:zone\.identifier
    | _success | _(common_)?metadata | _(started|committed)_\d+ | _delta_log | _temporary
    | dataset_(info|infos|dict)\.json | citation\.cff | (md5|sha\d+)sums(\.txt)?
    | .*\.(crc|md5|sha1|sha256|lock|crdownload|bak|orig|tmp) | thumbs\.db | desktop\.ini | __macosx | __pycache__
    | lost\+found | ~\$.* | .*~""",
    re.IGNORECASE | re.VERBOSE,
)
# These are companions only beside a dataset_info.json, in a dataset saved by Hugging Face or TFDS.
DATASET_COMPANION = re.compile(r"state\.json|features\.json|cache-[0-9a-f_of]+\.arrow")

READ_WHOLE_BYTES, TINY_BYTES = 1 << 16, 1 << 14
_turn = threading.Lock()


@dataclass(frozen=True, slots=True)
class InputFile:
    location: str  # absolute path or URL
    name: str  # relative to the source's root, so that moving the whole source changes nothing
    size: int
    stamp: str

    def open(self) -> IO[bytes]:
        if "://" not in self.location:
            return open(self.location, "rb") if self.size > READ_WHOLE_BYTES else io.BytesIO(self.read())
        fs, path = filesystem(self.location)
        return fs.open(
            path, "rb", **({"block_size": 8 << 20, "size": self.size} if "s3" in fs.protocol else {})
        )

    def read(self) -> bytes:
        """All of a small file. One that has grown fails `check_unchanged`."""
        if "://" in self.location or self.size > READ_WHOLE_BYTES:
            with self.open() as stream:
                return stream.read(self.size + 1)
        # With very many files, each call to the system counts.
        descriptor = os.open(self.location, os.O_RDONLY)
        try:
            return os.read(descriptor, self.size + 1)
        finally:
            os.close(descriptor)

    def check_unchanged(self) -> None:
        try:
            unchanged = _describe(self.location)[1] == self.stamp
        except FileNotFoundError:
            unchanged = False
        if not unchanged:
            raise FileChangedError(
                f"{self.location} changed while it was being read. Run again once it is complete."
            )


def taking_turns(files: Sequence[InputFile]) -> AbstractContextManager[object]:
    """Threads that each go through many tiny files pass Python's lock at every one, and are slower than one."""
    tiny = (
        len(files) > 100
        and "://" not in files[0].location
        and sum(f.size for f in files) < len(files) * TINY_BYTES
    )
    return _turn if tiny else nullcontext()


@dataclass(frozen=True)
class Listing:
    files: list[InputFile]  # sorted by name
    passed_over: list[str]


def list_files(paths: Sequence[str], exclude: Collection[str] = ()) -> Listing:
    """Every file under `paths`, once. `exclude` holds files and folders that are never input."""
    finder = _Finder(exclude)
    roots, locations = [], []
    for path in paths:
        try:
            with reaching(path) if "://" in path else nullcontext():
                root, found = finder.remote(path) if "://" in path else finder.local(path)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None
        if not found:
            passed = f" Passed over: {', '.join(finder.passed_over[:5])}." if finder.passed_over else ""
            raise InputError(matches_nothing(path) + passed)
        roots.append(root.rstrip("/") + "/")
        locations += found
    start = os.path.commonprefix(roots).rfind("/") + 1  # noqa: RUF071 (commonpath mangles URLs)
    # A signed URL's query is a credential, and changes while its file does not.
    names = {
        one: one[start:].partition("?")[0] if one.startswith("http") else one[start:] for one in locations
    }
    files = []
    for location in sorted(set(locations)):
        try:
            known = finder.described.get(location)
            files.append(
                InputFile(location, names[location], *known)
                if known
                else describe_file(location, names[location])
            )
        except OSError as error:
            raise InputError(f"Cannot read {location}: {error.strerror}. Is it a broken link?") from None
    return Listing(
        files, sorted({redact(one) if "://" in one else _printable(one) for one in finder.passed_over})
    )


def describe_file(location: str, name: str) -> InputFile:
    return InputFile(location, _printable(name), *_describe(location))


def _printable(name: str) -> str:
    """A file name need not be valid UTF-8, but a Parquet string must."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _describe(location: str) -> tuple[int, str]:
    if "://" in location:
        fs, path = filesystem(location)
        info = fs.info(path)
        return info["size"] or 0, remote_stamp(info)
    status = os.stat(location)
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{location} is a pipe or a device. Save its content to a file and name that.")
    return status.st_size, stamp_of(status)


def _is_companion(name: str, siblings: Collection[str], is_file: bool) -> bool:
    return bool(
        name.startswith(".")
        or COMPANION.fullmatch(name)
        or (is_file and ABOUT_THE_FOLDER.fullmatch(name))
        or ("dataset_info.json" in siblings and DATASET_COMPANION.fullmatch(name))
    )


def _within_companion(path: str, in_saved_dataset: bool, is_file: bool) -> str | None:
    """The start of `path` that is a companion, if any is."""
    *folders, name = path.split("/")
    for place, folder in enumerate(folders):
        if _is_companion(folder, [], False):
            return "/".join(folders[: place + 1])
    return path if _is_companion(name, ["dataset_info.json"] * in_saved_dataset, is_file) else None


def _is_one_file(fs: Any, path: str, url: str) -> bool:
    """In a bucket, an object and a folder may have the same name."""
    if not fs.isfile(path):
        return False
    may_mark_a_folder = not url.startswith("http") and (url.endswith("/") or not fs.size(path))
    return not (may_mark_a_folder and set(fs.find(path)) - {path})


def _remote_entries(fs: Any, path: str) -> tuple[str, dict[str, Any]]:
    """As on a disk: a pattern starts after the last folder that exists, and a folder that it matches is read whole."""
    root = path
    while glob.has_magic(root) and not fs.exists(root):
        root = root.rpartition("/")[0]
    if root == path:
        return root, fs.find(path, detail=True)
    entries = fs.glob(glob.escape(root) + path[len(root) :], detail=True)
    folders = [name for name, info in entries.items() if info["type"] == "directory" or not info["size"]]
    for folder in folders if not path.endswith("**") else ():
        entries |= fs.find(folder, detail=True)
    return root, entries


def _stale_shards(folder: str, names: Collection[str]) -> set[str]:
    """Saving a Hugging Face dataset over a larger one leaves shards that are no longer part of it."""
    if "state.json" in names and "dataset_info.json" in names:
        with suppress(ValueError, KeyError, TypeError), open(f"{folder}/state.json", "rb") as file:
            current = {entry["filename"] for entry in json.load(file)["_data_files"]}
            return {name for name in names if name.endswith(".arrow")} - current
    return set()


class _Finder:
    def __init__(self, exclude: Collection[str]) -> None:
        self.urls = [path for path in exclude if "://" in path]
        self.exclude = {os.path.realpath(path) for path in exclude}
        self.passed_over: list[str] = []
        self.described: dict[str, tuple[int, str]] = {}  # from a listing, which saves a request for each

    def local(self, path: str) -> tuple[str, list[str]]:
        if os.path.isdir(path):
            return path, list(self._walk(path))
        if os.path.lexists(path):
            return os.path.dirname(path), [path]
        # The pattern starts after the last folder that exists, whose own name may hold brackets.
        root = path
        while not os.path.isdir(root):
            root = os.path.dirname(root)
        found: list[str] = []
        for name in glob.glob(os.path.relpath(path, root), root_dir=root, recursive=True):
            match = os.path.normpath(os.path.join(root, name))
            if self._inside_ours(match, root):
                continue
            beside = os.path.exists(os.path.join(os.path.dirname(match), "dataset_info.json"))
            if _within_companion(name, beside, os.path.isfile(match)):
                self.passed_over.append(match)
            else:
                found += self._walk(match) if os.path.isdir(match) else [match]
        return root, found

    def remote(self, url: str) -> tuple[str, list[str]]:
        fs, path = filesystem(url)
        if _is_one_file(fs, path, url):
            return url.partition("?")[0].rpartition("/")[0], [url]
        root, entries = _remote_entries(fs, path.rstrip("/"))
        # Some tools mark a folder with an empty object of its name.
        folders = {os.path.dirname(name) for name in entries}
        found = []
        outputs = tuple(
            name.removesuffix(OUTPUT_MARKER) for name in entries if name.endswith(f"/{OUTPUT_MARKER}")
        )
        outputs += tuple(f"{url.partition('://')[2].rstrip('/')}/" for url in self.urls)
        for name, info in entries.items():
            if name.startswith(outputs) or name.endswith("/") or (name in folders and not info["size"]):
                continue
            beside = f"{os.path.dirname(name)}/dataset_info.json" in entries
            if companion := _within_companion(name[len(root) :], beside, True):
                self.passed_over.append(fs.unstrip_protocol(root + companion))
            elif info["type"] == "file":
                found.append(fs.unstrip_protocol(name))
                self.described[found[-1]] = info["size"], remote_stamp(info)
        return fs.unstrip_protocol(root), found

    def _is_ours(self, path: str) -> bool:
        real = os.path.realpath(path)
        # A recipe's export is a link to one version among several.
        marked = [real, os.path.dirname(real)] if os.path.islink(path) else [real]
        return real in self.exclude or any(os.path.exists(f"{folder}/{OUTPUT_MARKER}") for folder in marked)

    def _inside_ours(self, path: str, root: str) -> bool:
        return self._is_ours(path) or (path != root and self._inside_ours(os.path.dirname(path), root))

    def _walk(self, folder: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in ancestors or self._is_ours(folder):  # a link may lead back up
            self.passed_over.append(folder)
            return
        with os.scandir(folder) as scan:
            entries = {entry.name: entry for entry in scan}
        stale = _stale_shards(folder, entries)
        for name, entry in entries.items():
            if (
                _is_companion(name, entries, not entry.is_dir())
                or name in stale
                or f"{real}/{name}" in self.exclude
            ):
                self.passed_over.append(entry.path)
            elif entry.is_dir():
                yield from self._walk(entry.path, (*ancestors, real))
            else:
                yield entry.path
