"""zip and tar files as folders. Their members are read in turn, and never unpacked to disk."""

import io
import lzma
import os
import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple

from lmcore.base import stopping
from lmcore.sources.extraction.failures import LOCKED
from lmcore.sources.files import InputFile, as_utf8_name
from lmcore.sources.passing_over import DATASET_CARD, EXCLUDED, dataset_cards, is_readme, reason_to_pass_over
from lmcore.sources.readers.members import Budget, Member, check_found, choice_of
from lmcore.sources.readers.records import Dropped, Item, PassedOver, Unreadable
from lmcore.sources.readers.streams import Content, read_chunks

MAX_DEPTH = 3
MAX_EXPANSION, MIN_BUDGET_BYTES = 200, 256 << 20
IN_MEMORY_BYTES = 32 << 20
MAX_CARD_BYTES = 256 << 10  # a larger README is a document
HEAD_BUFFER_BYTES = 4 << 20  # going back within it costs nothing, where a compressed stream would start again
UTF8_NAME, ENCRYPTED = 0x800, 0x1  # flags of a zip's member


class _Entry(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes]]
    instead: Item | None = None


@contextmanager
def open_archive(file: InputFile, content: Content, with_media: bool = False) -> Iterator[Iterator[Member]]:
    """Yield an archive's members. Read them inside the block, which explains the errors of a damaged one."""
    if isinstance(file, Member) and file.depth >= MAX_DEPTH:
        raise Unreadable(
            f"archives may be nested {MAX_DEPTH} deep, and this one is deeper. `exclude` can leave it out"
        )
    budget = (file.budget if isinstance(file, Member) else None) or Budget(
        max(MIN_BUDGET_BYTES, MAX_EXPANSION * file.size)
    )
    try:
        entries = _zip_entries(content, budget) if content.format == "zip" else _tar_entries(content, budget)
        yield _members(file, entries, budget, with_media)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError):
        raise Unreadable("the archive is cut short or damaged. Fetch or make it again") from None
    except NotImplementedError:
        raise Unreadable(
            "it is packed in a way that Python cannot read, such as Deflate64. Pack it again"
        ) from None


def _members(
    file: InputFile, entries: Iterator[_Entry], budget: Budget, with_media: bool
) -> Iterator[Member]:
    choice, depth = choice_of(file), file.depth + 1 if isinstance(file, Member) else 1

    def member(name: str, **others: Any) -> Member:
        place = f"{file.location}/{name}", f"{file.name}/{name}"
        return Member(*place, stamp="", depth=depth, budget=budget, members=choice.inside(name), **others)

    readmes, others = [], []
    names, passed_over = set[str](), set[tuple[str, str]]()
    for entry in entries:
        stopping.check()
        name = posixpath.normpath("/" + entry.name.replace("\\", "/")).lstrip("/")
        if name in names and choice.includes(name) and not _unwanted(file, name, with_media, False):
            raise Unreadable(
                f"it holds {name!r} twice, as after `tar -u`. Pack it again, so that only one is read"
            )
        names.add(name)
        if not choice.includes(name):
            continue
        is_named = name in choice.only
        if unwanted := _unwanted(file, name, with_media, is_named):
            if unwanted not in passed_over:
                passed_over.add(unwanted)
                yield member(unwanted[0], size=0, instead=PassedOver(unwanted[1]))
            continue
        found = member(name, size=entry.size, is_named=is_named, opener=_opener(entry), instead=entry.instead)
        if is_readme(name) and not (is_named or entry.instead) and entry.size <= MAX_CARD_BYTES:
            # What it is depends on the members that are still to come.
            readmes.append(replace(found, opener=partial(io.BytesIO, found.open().read())))
        else:
            others.append(found.name)
            yield found
    check_found(file, names)
    cards = dataset_cards((readme.name for readme in readmes), others) if readmes else set()
    for readme in readmes:
        yield replace(readme, instead=PassedOver(DATASET_CARD)) if readme.name in cards else readme


def _unwanted(file: InputFile, name: str, with_media: bool, is_named: bool) -> tuple[str, str] | None:
    """Return the member, or the folder above it, that is passed over, and why."""
    parts = name.split("/")
    for end, part in enumerate(parts, 1):
        path, is_folder = "/".join(parts[:end]), end < len(parts)
        if choice_of(file).excludes(f"{path}/" if is_folder else path):
            return path, EXCLUDED
        if not is_named and (reason := reason_to_pass_over(part, is_folder, (), with_media)):
            return path, reason
    return None


def _opener(entry: _Entry) -> Callable[[], IO[bytes]]:
    """Return a function that opens a member. Readers go back and forth in it, so a small one is held in memory."""
    if entry.size > IN_MEMORY_BYTES:
        return lambda: io.BufferedReader(entry.open(), HEAD_BUFFER_BYTES)  # type: ignore[type-var]
    content: list[bytes] = []

    def open_whole() -> IO[bytes]:
        if not content:
            with entry.open() as stream:
                content.append(stream.read())
        return io.BytesIO(content[0])

    return open_whole


def _spend(budget: Budget, size: int) -> None:
    budget.left -= size
    if budget.left < 0:
        raise Unreadable(
            f"the archive unpacks to over {MAX_EXPANSION} times its size and over {MIN_BUDGET_BYTES >> 20} MiB, which "
            "is the limit. Unpack it yourself, or leave it out with `exclude`"
        )


def _zip_entries(content: Content, budget: Budget) -> Iterator[_Entry]:
    archive = zipfile.ZipFile(content.stream)
    _spend(budget, sum(info.file_size for info in archive.infolist()))
    for info in archive.infolist():
        name = info.filename
        instead: Item | None = None
        if not info.flag_bits & UTF8_NAME:
            with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
                name = name.encode("cp437").decode()
        if stat.S_ISLNK(info.external_attr >> 16):
            instead = PassedOver("a link in an archive")
        elif info.flag_bits & ENCRYPTED:
            instead = Dropped(1, LOCKED)
        if not name.endswith(("/", "\\")):
            yield _Entry(name, info.file_size, partial(archive.open, info), instead)


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end. This takes only the end mark for that."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError from None


def _tar_entries(content: Content, budget: Budget) -> Iterator[_Entry]:
    archive: Any = tarfile.TarFile(fileobj=content.stream, tarinfo=_StrictHeader)
    while info := archive.next():
        archive.members.clear()  # it would remember every one
        _spend(budget, tarfile.BLOCKSIZE + info.size)
        if not info.isdir():
            instead = None if info.isfile() else PassedOver("a link in an archive")
            yield _Entry(
                as_utf8_name(os.fsdecode(info.name)), info.size, partial(archive.extractfile, info), instead
            )
    # This also makes the decompressor test its checksum.
    for chunk in read_chunks(content.stream):
        _spend(budget, len(chunk))
        if chunk.strip(b"\0"):
            raise Unreadable(
                "more follows the archive's end, as when two are joined with cat. Keep them apart"
            )
