"""Sorting a folder's files into sources, each of which one set of settings reads."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lmcore.base.errors import InputError
from lmcore.commands.init.held_out import held_out_names
from lmcore.commands.init.probing import TELLING_BYTES, Probe, probe
from lmcore.sources.files import InputFile

MOST_PROBES = 1000  # with more files, some of each kind stand for the rest


class Reading(NamedTuple):
    field: str | None
    encoding: str | None
    separator: str | None
    records: str | None
    held_out: bool


@dataclass
class Group:
    reading: Reading
    files: dict[InputFile, Probe] = field(default_factory=dict)


@dataclass
class Survey:
    groups: list[Group]
    left_out: dict[InputFile, str]  # with the reason


def survey(files: Sequence[InputFile]) -> Survey:
    probes, left_out = {}, {}
    for file, result in _probe_all(files):
        if isinstance(result, str):
            left_out[file] = result
        else:
            probes[file] = result
    probes = _agree(probes)
    held_out = held_out_names([file.name for file in probes])

    groups: list[Group] = []
    # Files that constrain the settings most come first, and the others join any group that reads them.
    for file, found in sorted(probes.items(), key=lambda pair: (not pair[1].field) + (not pair[1].encoding)):
        reading = Reading(found.field, found.encoding, found.separator, found.records, file.name in held_out)
        for group in groups:
            if merged := _merge(group.reading, reading):
                group.reading = merged
                break
        else:
            groups.append(group := Group(reading))
        group.files[file] = found
    return Survey(groups, left_out)


def _agree(probes: dict[InputFile, Probe]) -> dict[InputFile, Probe]:
    """A short file says little, so it takes the encoding of most others, and the field of its like."""
    guesses = Counter(found.encoding for found in probes.values() if found.encoding not in (None, "utf-8"))
    if len(guesses) > 1:
        usual = guesses.most_common(1)[0][0]
        for file, found in probes.items():
            if found.encoding not in (None, usual) and file.size < TELLING_BYTES:
                with suppress(InputError):
                    probes[file] = probe(file, usual)
    pooled: dict[frozenset[str], Counter[str]] = {}
    for found in probes.values():
        pooled.setdefault(frozenset(found.sizes), Counter()).update(found.sizes)
    return {file: replace(found, sizes=pooled[frozenset(found.sizes)]) for file, found in probes.items()}


def _merge(one: Reading, other: Reading) -> Reading | None:
    if one.held_out != other.held_out or one.records != other.records:
        return None
    if any(a and b and a != b for a, b in zip(one[:3], other[:3], strict=True)):
        return None
    if None in (one.field, other.field) and (one.field or other.field or "text") != "text":
        return None  # plain text beside a table of another shape is most likely another source
    encodings = {one.encoding, other.encoding}
    if None in encodings and encodings & {"utf-16le", "utf-16be"}:
        return None  # plain ASCII suits every encoding but these
    return Reading(
        one.field or other.field,
        one.encoding or other.encoding,
        one.separator or other.separator,
        one.records,
        one.held_out,
    )


def _probe_all(files: Sequence[InputFile]) -> Iterator[tuple[InputFile, Probe | str]]:
    stride = -(-len(files) // MOST_PROBES)
    seen: Counter[tuple[str, str]] = Counter()
    latest: dict[tuple[str, str], Probe | str] = {}
    for file in files:
        kind = (file.name.partition("/")[0] if "/" in file.name else "", _suffix(file))
        if seen[kind] % stride == 0 or isinstance(latest[kind], str):
            try:
                latest[kind] = probe(file)
            except InputError as error:
                latest[kind] = str(error)
        seen[kind] += 1
        yield file, latest[kind]


def _suffix(file: InputFile) -> str:
    return os.path.splitext(file.name)[1]
