"""Cutting a source into units of work, at boundaries that depend only on its files."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TypeVar

import xxhash

from lmcore.base.hashing import digest
from lmcore.sources.files import InputFile
from lmcore.sources.fingerprints import Fingerprints, name_files
from lmcore.sources.readers.records import Request, Span

READER_VERSION = 2  # raise it when the same file would give other documents
# For files under each size, how many make a group on average. Larger files stand alone.
GROUP_LENGTHS = ((32 << 10, 1024), (256 << 10, 128), (1 << 20, 32))
T = TypeVar("T")


@dataclass(frozen=True)
class Unit:
    """A file, a span of a large file, or a group of small files."""

    key: str
    source: str
    files: tuple[InputFile, ...]
    request: Request
    span: Span | None
    size: int

    @property
    def label(self) -> str:
        return name_files(self.source, self.files) + (f" from {self.span.first_line:,}" if self.span else "")


def plan_units(
    source: str, files: Sequence[InputFile], request: Request, fingerprints: Fingerprints
) -> list[Unit]:
    def unit(files: Sequence[InputFile], content: object, span: Span | None, size: int) -> Unit:
        key = digest(READER_VERSION, source, asdict(request), [file.name for file in files], content, span)
        return Unit(key, source, tuple(files), request, span, size)

    units = []
    for group in _groups(files):
        size, spans = sum(file.size for file in group), fingerprints.of(source, group[0])[1]
        if spans:
            units += [unit(group, checksum, span, size // len(spans)) for span, checksum in spans]
        else:
            units.append(unit(group, [fingerprints.of(source, file)[0] for file in group], None, size))
    return sorted(units, key=lambda unit: unit.files[0].name)


def _groups(files: Sequence[InputFile]) -> Iterator[list[InputFile]]:
    sizes, lengths = [size for size, _ in GROUP_LENGTHS], [length for _, length in GROUP_LENGTHS]
    alone_from = max(sizes, default=0)
    yield from ([file] for file in files if file.size >= alone_from)
    small = [file for file in files if file.size < alone_from]
    yield from grouped(small, lambda file: (file.name, lengths[bisect_right(sizes, file.size)]))


def grouped(items: Iterable[T], boundary: Callable[[T], tuple[str, int]]) -> Iterator[list[T]]:
    """A group ends after an item whose name hashes so, which a new item cannot shift for other groups.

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
