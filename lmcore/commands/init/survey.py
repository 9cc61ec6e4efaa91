"""Sorting a folder's files into sources, each of which one set of settings reads."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from lmcore.base.errors import InputError
from lmcore.commands.init.held_out import held_out_names
from lmcore.commands.init.probing import MIN_BYTES_TO_GUESS, Probe, probe_file
from lmcore.sources.files import InputFile

MAX_PROBES = 1000  # with more files, some of each kind stand for the rest


class ReadSettings(NamedTuple):
    """How files must be read. For the first three, None means that the files do not care."""

    field: str | None
    encoding: str | None
    separator: str | None
    records: str | None
    held_out: bool


@dataclass
class Group:
    settings: ReadSettings
    files: dict[InputFile, Probe]


def survey(files: Sequence[InputFile]) -> tuple[list[Group], dict[InputFile, str]]:
    """Return groups of files that the same settings read, and each unreadable file with the reason."""
    probes, left_out = {}, {}
    for file, result in _probe_all(files):
        if isinstance(result, str):
            left_out[file] = result
        else:
            probes[file] = result
    probes = _pool_evidence(probes)
    held_out = held_out_names([file.name for file in probes])

    groups: list[Group] = []
    # Files that constrain the settings most come first, and the others join any group that reads them.
    for file, probe in sorted(probes.items(), key=lambda pair: _count_unset(pair[1])):
        settings = ReadSettings(
            probe.field, probe.encoding, probe.separator, probe.records, file.name in held_out
        )
        for group in groups:
            if merged := _merge(group.settings, settings):
                group.settings = merged
                break
        else:
            groups.append(group := Group(settings, {}))
        group.files[file] = probe
    return groups, left_out


def _count_unset(probe: Probe) -> int:
    return sum(not setting for setting in (probe.field, probe.encoding))


def _pool_evidence(probes: dict[InputFile, Probe]) -> dict[InputFile, Probe]:
    """Give short files the commonest encoding, and files with the same fields one text field. Alone they say little."""
    guesses = Counter(probe.encoding for probe in probes.values() if probe.encoding not in (None, "utf-8"))
    if len(guesses) > 1:
        usual = guesses.most_common(1)[0][0]
        for file, probe in probes.items():
            if probe.encoding not in (None, usual) and file.size < MIN_BYTES_TO_GUESS:
                with suppress(InputError):
                    probes[file] = probe_file(file, usual)
    pooled: dict[frozenset[str], Counter[str]] = {}
    for probe in probes.values():
        pooled.setdefault(frozenset(probe.sizes), Counter()).update(probe.sizes)
    return {file: replace(probe, sizes=pooled[frozenset(probe.sizes)]) for file, probe in probes.items()}


def _merge(first: ReadSettings, second: ReadSettings) -> ReadSettings | None:
    """Return settings that read both kinds of file, or None if there are none."""
    if first.held_out != second.held_out or first.records != second.records:
        return None
    pairs = list(zip(first[:3], second[:3], strict=True))
    if any(a and b and a != b for a, b in pairs):
        return None
    if None in (first.field, second.field) and (first.field or second.field or "text") != "text":
        return None  # plain text beside a table of another shape is most likely another source
    encodings = {first.encoding, second.encoding}
    if None in encodings and encodings & {"utf-16le", "utf-16be"}:
        return None  # plain ASCII suits every encoding but these
    field, encoding, separator = (a or b for a, b in pairs)
    return ReadSettings(field, encoding, separator, first.records, first.held_out)


def _probe_all(files: Sequence[InputFile]) -> Iterator[tuple[InputFile, Probe | str]]:
    """Yield each file with its probe, or with why it cannot be read."""
    stride = math.ceil(len(files) / MAX_PROBES)
    seen: Counter[tuple[str, str]] = Counter()
    latest: dict[tuple[str, str], Probe | str] = {}
    for file in files:
        top_folder = os.path.dirname(file.name).partition("/")[0]
        kind = (top_folder, os.path.splitext(file.name)[1])
        if seen[kind] % stride == 0 or isinstance(latest[kind], str):
            try:
                latest[kind] = probe_file(file)
            except InputError as error:
                latest[kind] = str(error)
        seen[kind] += 1
        yield file, latest[kind]
