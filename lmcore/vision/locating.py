"""Which of the listed files are tables, and which file a path in a table may mean."""

import os
import re
from typing import NamedTuple

from lmcore.documents.files import InputFile, Listing, describe_file
from lmcore.errors import InputError
from lmcore.vision.rows import RowError, kind_of

TABLE_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")
URL = re.compile(r"[a-zA-Z][\w+.-]+://")


class Sorted(NamedTuple):
    tables: list[InputFile]
    loose: list[tuple[InputFile, InputFile | None]]  # media, and its caption
    unused: list[InputFile]  # media that only a table can bring in, and files that describe none


def sort_files(listing: Listing) -> Sorted:
    media = [file for file in listing.files if kind_of(file.name)]
    if not media:
        return Sorted(listing.files, [], [])
    stems = {stem for file in media for stem in (os.path.splitext(file.name)[0], file.name)}
    captions: dict[str, InputFile] = {}
    tables, unused = [], []
    for file in listing.files:
        stem, suffix = os.path.splitext(file.name)
        if kind_of(file.name):
            continue
        if suffix.lower() == ".txt" and stem in stems:
            captions[stem] = file
        elif suffix.lower() == ".txt" or (stem in stems and suffix.lower() not in TABLE_SUFFIXES):
            unused.append(file)
        else:
            tables.append(file)
    pairs = [
        (file, captions.get(file.name) or captions.get(os.path.splitext(file.name)[0])) for file in media
    ]
    # Beside a table, a picture with no caption of its own is there for the table's sake.
    unused += [file for file, caption in pairs if tables and not caption]
    return Sorted(tables, [(file, caption) for file, caption in pairs if caption or not tables], unused)


def locate(name: str, table: InputFile, root: str | None) -> InputFile:
    """Tables come from anywhere, so one may name only files under its own folder or `root`."""
    if URL.match(name):
        raise RowError(
            f"{name[:80]!r} is a URL, and lmcore fetches none from a table. Download it, and give its path"
        )
    folders = [folder for folder in (root, os.path.dirname(table.location)) if folder]
    outside = False
    for folder in folders:
        for spelling in dict.fromkeys([name, name.replace("\\", "/")]) if "\0" not in name else ():
            if "://" in folder:
                path, inside = f"{folder}/{spelling}", ".." not in spelling.split("/") and spelling[0] != "/"
            else:
                path = os.path.realpath(os.path.join(folder, spelling))
                inside = any(
                    path.startswith(os.path.join(os.path.realpath(allowed), "")) for allowed in folders
                )
            outside |= not inside
            try:
                if inside:
                    return describe_file(path, path)
            except (OSError, InputError):
                continue
    if outside:
        raise RowError(
            f"{name!r} leads outside {' and '.join(folders)}. To allow it, set vision.root to a folder that holds it"
        )
    raise RowError(
        f"there is no file {name[:200]!r} in {' or '.join(folders)}. If the media are elsewhere, set vision.root"
    )
