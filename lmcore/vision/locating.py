"""Which of the listed files are tables, and which file a path in a table may mean."""

import errno
import itertools
import os
from os.path import splitext
from typing import NamedTuple

from lmcore.base.errors import InputError
from lmcore.base.urls import is_url, is_web
from lmcore.chat.names import public_name, stored_name
from lmcore.chat.values import kind_of
from lmcore.sources.files import InputFile, Listing, describe_file

TABLE_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")
NOT_FOUND_ERRNOS = (errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class NoFileError(Exception):
    """A table names a file that is not there. The reason is stored in a version, and so names no folder."""

    def __init__(self, reason: str, folders: list[str]) -> None:
        super().__init__(reason)
        self.reason, self.folders = reason, folders


class FilesByRole(NamedTuple):
    tables: list[InputFile]
    loose: list[tuple[InputFile, InputFile | None]]  # each picture or clip that is a sample, and its caption
    unused: list[InputFile]  # media that count only if a table names them, and files that go with none


def sort_files(listing: Listing) -> FilesByRole:
    """Sort a source's files into tables, media with their captions, and the rest."""
    media = [file for file in listing.files if kind_of(file.name)]
    if not media:
        return FilesByRole(listing.files, [], [])
    stems = {stem for file in media for stem in (splitext(file.name)[0], file.name)}
    captions: dict[str, InputFile] = {}
    tables, unused = [], []
    for file in listing.files:
        stem, suffix = splitext(file.name)
        if kind_of(file.name):
            continue
        if suffix.lower() == ".txt" and stem in stems and stem not in captions:
            captions[stem] = file
        elif suffix.lower() == ".txt" or (stem in stems and suffix.lower() not in TABLE_SUFFIXES):
            unused.append(file)
        else:
            tables.append(file)
    pairs = [(file, captions.get(file.name) or captions.get(splitext(file.name)[0])) for file in media]
    paired = {caption for _, caption in pairs}
    unused += [caption for caption in captions.values() if caption not in paired]
    # Beside a table, a picture with no caption of its own is there for the table's sake.
    unused += [file for file, caption in pairs if tables and not caption]
    return FilesByRole(tables, [(file, caption) for file, caption in pairs if caption or not tables], unused)


def locate(name: str, table: InputFile, root: str | None, root_key: str = "vision.root") -> InputFile:
    """Find the file that a table names. Tables come from anywhere, so it must be under the table's folder or `root`.

    Raises NoFileError only if the file is not there or not allowed. One that cannot be read now is another error.
    """
    # A URL's query belongs to the table, and may hold slashes.
    location = table.location.partition("?")[0] if is_web(table.location) else table.location
    folders = [folder for folder in (root, os.path.dirname(location)) if folder]
    spellings = dict.fromkeys([name, name.replace("\\", "/")]) if "\0" not in name else ()
    outside = False
    try:
        for folder, spelling in itertools.product(folders, spellings):
            if (path := _path_within(folder, spelling, folders)) is None:
                outside = True
            elif file := _file_at(path):
                return file
    except PermissionError as error:
        raise InputError(f"Cannot read {error.filename or name}: {error.strerror or error}.") from None
    allowed = f"{root_key} or the table's folder" if root else "the table's folder"
    if outside:
        raise NoFileError(
            f"{public_name(name)!r} leads outside {allowed}. To allow it, set {root_key} to a folder that holds it",
            folders,
        )
    raise NoFileError(
        f"there is no file {public_name(name)!r} in {allowed}. If the media are elsewhere, set {root_key}",
        folders,
    )


def _path_within(folder: str, name: str, allowed: list[str]) -> str | None:
    """Return where `name` leads from `folder`, or None if that is outside all of the allowed folders."""
    if is_url(folder):
        if ".." in name.split("/") or name.startswith("/"):
            return None
        base, mark, query = folder.partition("?") if is_web(folder) else (folder, "", "")
        return f"{base.rstrip('/')}/{name}{mark}{query}"
    path = _real_path(os.path.join(folder, name))
    inside = any(path.startswith(os.path.join(_real_path(root), "")) for root in allowed)
    return path if inside else None


def _real_path(path: str) -> str:
    """Resolve links, strictly if it can: `realpath` otherwise takes an unreadable link for a plain name."""
    try:
        return os.path.realpath(path, strict=True)
    except OSError as error:
        if not _is_not_found(error):
            raise
        return os.path.realpath(path)


def _file_at(path: str) -> InputFile | None:
    try:
        return describe_file(path, stored_name(path))
    except OSError as error:
        if not _is_not_found(error):
            raise
    except InputError:
        if is_url(path):  # a refusal by the server; on a disk it is a folder or a pipe, and so no file
            raise
    return None


def _is_not_found(error: OSError) -> bool:
    return isinstance(error, FileNotFoundError) or error.errno in NOT_FOUND_ERRNOS
