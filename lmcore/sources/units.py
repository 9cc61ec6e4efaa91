"""Cutting a source into units of work, at boundaries that depend only on its files."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TypeVar

import xxhash

from lmcore.base.hashing import digest
from lmcore.sources.files import InputFile
from lmcore.sources.fingerprints import Fingerprint, files_label
from lmcore.sources.readers.records import Request, Span

READER_VERSION = 3  # raise it when the same file would give other documents
# For files under each size, how many make a group on average. Larger files stand alone.
GROUP_LENGTHS = ((32 << 10, 1024), (256 << 10, 128), (1 << 20, 32))
T = TypeVar("T")


@dataclass(frozen=True)
class Unit:
    """A file, a span of a large file, or a group of small files."""

    key: str  # of all that decides what is read from it
    source: str
    label: str
    files: tuple[InputFile, ...]
    request: Request
    size: int
    span: Span | None = None


def plan_units(
    source: str, files: Sequence[InputFile], request: Request, fingerprints: Mapping[str, Fingerprint]
) -> list[Unit]:
    """Cut a text source into units, in the order of their first files' names."""

    def unit(files: Sequence[InputFile], content: object, size: int, span: Span | None = None) -> Unit:
        key = digest(READER_VERSION, source, asdict(request), [file.choices for file in files], content, span)
        label = files_label(source, files) + (f" from {span.first_line:,}" if span else "")
        return Unit(key, source, label, tuple(files), request, size, span)

    units = []
    for group in _groups(files):
        size = sum(file.size for file in group)
        if spans := fingerprints[group[0].name].spans:
            units += [unit(group, checksum, size // len(spans), span) for span, checksum in spans]
        else:
            units.append(unit(group, [fingerprints[file.name].checksum for file in group], size))
    return sorted(units, key=lambda unit: unit.files[0].name)


def _groups(files: Sequence[InputFile]) -> Iterator[list[InputFile]]:
    sizes, lengths = [size for size, _ in GROUP_LENGTHS], [length for _, length in GROUP_LENGTHS]
    alone_from = max(sizes, default=0)
    yield from ([file] for file in files if file.size >= alone_from)
    small = [file for file in files if file.size < alone_from]
    yield from grouped(small, lambda file: (file.name, lengths[bisect_right(sizes, file.size)]))


def grouped(items: Iterable[T], boundary: Callable[[T], tuple[str, int]]) -> Iterator[list[T]]:
    """Cut items into groups at boundaries that their names' hashes decide, so a new item changes only its own group.

    `boundary` gives an item's name, and how many such items make a group on average.
    """
    group: list[T] = []
    for item in items:
        group.append(item)
        name, length = boundary(item)
        if xxhash.xxh3_64_intdigest(name.encode()) % length == 0:
            yield group
            group = []
    if group:
        yield group
