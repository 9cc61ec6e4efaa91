"""A disk, a bucket and a web server, each seen as folders of entries, so that one walk serves them all."""

import errno
import glob
import os
import stat
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from lmcore.base.errors import InputError
from lmcore.base.redaction import without_user
from lmcore.base.urls import is_url, is_web
from lmcore.sources.files import Details
from lmcore.storage.remote import explaining_remote_errors, filesystem, remote_stamp

LISTED_FLAT = {"s3", "gs", "az"}  # one request there covers a thousand files, in any number of folders


class Entry(NamedTuple):
    name: str
    location: str
    real: str  # what it resolves to
    is_folder: bool
    is_link: bool = False
    details: Details | None = None  # if the listing gave them, which saves a request for each file


class Tree(Protocol):
    """Lists folders. It raises FileNotFoundError for what is not there, and for no other failure."""

    def entry(self, location: str) -> Entry: ...

    def children(self, folder: Entry, deep: bool) -> list[Entry]:
        """List a folder. `deep` says that the folders below will be listed too. Links are left for `follow`."""

    def is_pattern(self, location: str) -> bool: ...


def tree_for(path: str) -> Tree:
    if not is_url(path):
        return Disk()
    return WebServer() if is_web(path) else Remote()


def follow(link: Entry) -> Entry:
    try:
        is_folder = stat.S_ISDIR(os.stat(link.location).st_mode)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        # If the link itself has just gone, reading it raises FileNotFoundError.
        raise InputError(
            f"Cannot read {link.location}: it is a broken link to {os.readlink(link.location)}. "
            "Mend or remove it, or name it in `exclude`."
        ) from None
    return link._replace(real=os.path.realpath(link.location), is_folder=is_folder)


class Disk:
    def entry(self, location: str) -> Entry:
        try:
            mode = os.lstat(location).st_mode
        except NotADirectoryError:
            raise FileNotFoundError(location) from None
        entry = Entry(os.path.basename(location), location, os.path.realpath(location), stat.S_ISDIR(mode))
        return follow(entry) if stat.S_ISLNK(mode) else entry

    def children(self, folder: Entry, deep: bool) -> list[Entry]:
        real = folder.real.rstrip("/")
        with os.scandir(folder.location) as scan:
            entries = []
            for child in scan:
                is_folder = child.is_dir(follow_symlinks=False)
                entries.append(
                    Entry(child.name, child.path, f"{real}/{child.name}", is_folder, child.is_symlink())
                )
        return entries

    def is_pattern(self, location: str) -> bool:
        return glob.has_magic(location)


class Remote:
    """Any file system that fsspec knows."""

    def __init__(self) -> None:
        self._listed: dict[str, list[Entry]] = {}

    def entry(self, location: str) -> Entry:
        fs, path = filesystem(location)
        with explaining_remote_errors(location):
            info = fs.info(path)
            # In a bucket, an object and a folder may have the same name.
            may_mark_a_folder = location.endswith("/") or not info["size"]
            if info["type"] != "directory" and may_mark_a_folder and set(fs.find(path)) - {info["name"]}:
                info = {"type": "directory"}
        return self._entry(location.rstrip("/"), info)

    def children(self, folder: Entry, deep: bool) -> list[Entry]:
        if folder.location not in self._listed:
            fs, path = filesystem(folder.location)
            with explaining_remote_errors(folder.location):
                if deep and LISTED_FLAT.intersection(fs.protocol):
                    self._add(folder, path, list(fs.find(path, detail=True).values()))
                else:
                    self._add(folder, path, fs.ls(path, detail=True))
        entries = self._listed.get(folder.location, [])
        # Some tools mark a folder with an empty object of its name.
        folders = {entry.name for entry in entries if entry.is_folder}
        return [e for e in entries if not (e.name in folders and e.details and not e.details.size)]

    def is_pattern(self, location: str) -> bool:
        return glob.has_magic(location)

    def _add(self, folder: Entry, path: str, infos: list[Mapping[str, Any]]) -> None:
        listed: dict[str, list[Entry]] = {folder.location: []}
        for info in infos:
            relative = info["name"].lstrip("/").removeprefix(path.strip("/")).removeprefix("/")
            *between, name = relative.split("/")
            if info["type"] == "directory" and between and not name:
                name = between.pop()
            parent = folder.location
            for step in between:
                if f"{parent}/{step}" not in listed:
                    listed[parent].append(self._entry(f"{parent}/{step}", {"type": "directory"}))
                    listed[f"{parent}/{step}"] = []
                parent = f"{parent}/{step}"
            if name:
                listed[parent].append(self._entry(f"{parent}/{name}", info))
        self._listed |= listed

    def _entry(self, location: str, info: Mapping[str, Any]) -> Entry:
        is_folder = info["type"] == "directory"
        details = None if is_folder else Details(info["size"] or 0, remote_stamp(info))
        return Entry(location.rpartition("/")[2], location, location, is_folder, False, details)


class WebServer:
    """A web server, on which a folder is an index page whose address ends in a slash."""

    def entry(self, location: str) -> Entry:
        from lmcore.sources import web

        if self.is_pattern(location):
            raise FileNotFoundError(without_user(location))
        file = web.describe(location)
        if location.endswith("/") and file.is_page:
            return self._entry(location.rstrip("/"), True)
        details = Details(file.size, file.stamp, file.has_ranges)
        return self._entry(location, False)._replace(details=details)

    def children(self, folder: Entry, deep: bool) -> list[Entry]:
        from lmcore.sources import web

        names = web.links(folder.location)
        return [self._entry(f"{folder.location}/{name.rstrip('/')}", name.endswith("/")) for name in names]

    def is_pattern(self, location: str) -> bool:
        return glob.has_magic(location.partition("?")[0].partition("://")[2].partition("/")[2])

    def _entry(self, location: str, is_folder: bool) -> Entry:
        from lmcore.sources import web

        name = location.partition("?")[0].rstrip("/").rpartition("/")[2]
        return Entry(name, location, web.identity(location), is_folder)
