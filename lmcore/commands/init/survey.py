"""Sorting a folder's files into sources, each of which one set of settings reads."""

import io
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, cast

from lmcore.base.errors import InputError
from lmcore.base.machine import available_cores
from lmcore.commands.init.probing import MIN_BYTES_TO_GUESS, Probe, probe_file
from lmcore.commands.init.tuning import NEEDS_A_MODEL
from lmcore.sources.extraction.pool import pool_of
from lmcore.sources.files import InputFile, shown_location
from lmcore.sources.held_out import held_out_names
from lmcore.sources.kinds import CODE_SUFFIXES, is_container, suffix_of
from lmcore.sources.readers.members import Member
from lmcore.sources.readers.reading import holds_members, open_content, open_members
from lmcore.sources.readers.records import PassedOver, Request
from lmcore.sources.registry import READERS

MAX_PROBES = 1000  # with more files, some of each kind stand for the rest
MAX_EXTRACTED_BYTES = 32 << 20  # of each kind of document, likewise
MAX_TAR_BYTES = 256 << 20
ALWAYS_PROBED = (".csv", ".tsv")
Result = Probe | PassedOver | str  # a string says why the file cannot be read


class ReadSettings(NamedTuple):
    """How files must be read. For the first three, None means that the files do not care.

    An empty separator means that they must not be cut at the one that other files have.
    """

    field: str | None
    encoding: str | None
    separator: str | None
    records: str | None
    held_out: bool
    kind: str


@dataclass
class Group:
    settings: ReadSettings
    files: dict[InputFile, Probe]


class Survey(NamedTuple):
    groups: list[Group]  # of files that the same settings read. A member of an archive counts as a file
    left_out: dict[InputFile, str]  # each unreadable file, with a message
    passed_over: dict[str, str]  # why, by location


def survey(files: Sequence[InputFile], with_chats: bool) -> Survey:
    probes, left_out, passed_over = {}, {}, {}
    for file, result in _probe_all(files):
        if isinstance(result, PassedOver):
            passed_over[shown_location(file.location)] = result.reason
        elif isinstance(result, str):
            left_out[file] = result
        elif result.kind == "chat" and not with_chats:
            left_out[file] = f"{shown_location(file.location)}: {NEEDS_A_MODEL}."
        else:
            probes[file] = result
    for file, why in _unsuited(probes):
        left_out[file] = f"{shown_location(file.location)}: {why}, so it needs a recipe of its own."
    probes = _pool_evidence({file: probe for file, probe in probes.items() if file not in left_out})
    held_out = held_out_names([file.name for file in probes if suffix_of(file.name) not in CODE_SUFFIXES])

    groups: list[Group] = []
    # Files that constrain the settings most come first, and the others join any group that reads them.
    for file, probe in sorted(probes.items(), key=lambda pair: _count_unset(pair[1])):
        settings = ReadSettings(
            probe.field, probe.encoding, probe.separator, probe.records, file.name in held_out, probe.kind
        )
        for group in groups:
            if merged := _merge(group.settings, settings):
                group.settings = merged
                break
        else:
            groups.append(group := Group(settings, {}))
        group.files[file] = probe
    return Survey(groups, left_out, passed_over)


def _unsuited(probes: dict[InputFile, Probe]) -> list[tuple[InputFile, str]]:
    """Pairs cannot train beside anything else. Return the files of whichever has fewer documents, each with why."""
    pairs = sum(probe.documents for probe in probes.values() if probe.kind == "pairs")
    if pairs * 2 > sum(probe.documents for probe in probes.values()):
        return [
            (file, "the other files are pairs") for file, probe in probes.items() if probe.kind != "pairs"
        ]
    return [(file, "it holds pairs") for file, probe in probes.items() if probe.kind == "pairs"]


def _count_unset(probe: Probe) -> int:
    return sum(not setting for setting in (probe.field, probe.encoding))


def _pool_evidence(probes: dict[InputFile, Probe]) -> dict[InputFile, Probe]:
    """Give short files the commonest encoding, and files with the same fields one text field. Alone they say little."""
    guesses = Counter(probe.encoding for probe in probes.values() if probe.encoding not in (None, "utf-8"))
    if len(guesses) > 1:
        usual = guesses.most_common(1)[0][0]
        for file, probe in probes.items():
            if (
                probe.encoding not in (None, usual)
                and file.size < MIN_BYTES_TO_GUESS
                and not isinstance(file, Member)
            ):
                with suppress(InputError):
                    probes[file] = again if isinstance(again := probe_file(file, usual), Probe) else probe
    pooled: dict[frozenset[str], Counter[str]] = {}
    for probe in probes.values():
        pooled.setdefault(frozenset(probe.sizes), Counter()).update(probe.sizes)
    return {file: replace(probe, sizes=pooled[frozenset(probe.sizes)]) for file, probe in probes.items()}


def _merge(first: ReadSettings, second: ReadSettings) -> ReadSettings | None:
    """Return settings that read both kinds of file, or None if there are none."""
    if (first.records, first.held_out, first.kind) != (second.records, second.held_out, second.kind):
        return None
    pairs = list(zip(first[:3], second[:3], strict=True))
    if any(a and b and a != b for a, b in pairs):
        return None
    if "" in (first.separator, second.separator) and (first.separator or second.separator):
        return None
    if None in (first.field, second.field) and (first.field or second.field or "text") != "text":
        return None  # plain text beside a table of another shape is most likely another source
    encodings = {first.encoding, second.encoding}
    if None in encodings and encodings & {"utf-16le", "utf-16be"}:
        return None  # plain ASCII suits every encoding but these
    field, encoding, separator = (b if a is None else a for a, b in pairs)
    return first._replace(field=field, encoding=encoding, separator=separator)


def _probe_all(files: Sequence[InputFile]) -> Iterator[tuple[InputFile, Result]]:
    """Yield each file with its probe, or with why it is not read. Tables are all probed, since any may be a payroll."""
    stride = math.ceil(len(files) / MAX_PROBES)
    seen, extracted_bytes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    latest: dict[tuple[str, str], Probe] = {}
    for file in files:
        kind = (os.path.dirname(file.name).partition("/")[0], suffix_of(file.name))
        is_due = seen[kind] % stride == 0 and extracted_bytes[kind] < MAX_EXTRACTED_BYTES
        seen[kind] += 1
        if kind in latest and not is_due and kind[1] not in ALWAYS_PROBED:
            yield file, latest[kind]
            continue
        latest.pop(kind, None)
        for found, result in _probe_within(file):
            yield found, result
            if found is file and isinstance(result, Probe) and not result.no_text:
                latest[kind] = result
                if READERS[result.format].is_loose and READERS[result.format].is_binary:
                    extracted_bytes[kind] += min(file.size, MAX_EXTRACTED_BYTES // 8)


def _probe_within(file: InputFile) -> list[tuple[InputFile, Result]]:
    """Probe a file, or the members of an archive or workbook. Of a large tar file, only the first are reached."""
    results: list[tuple[InputFile, Result]] = []
    try:
        if not _is_container(file):
            return [(file, probe_file(file))]
        request = Request(())
        with (
            open_content(file, request) as content,
            open_members(file, content, request, pool_of(available_cores())) as members,
        ):
            for member in islice(members, MAX_PROBES):
                # The results must not keep every member's content in memory.
                found = _probe_within(member)
                results += [(replace(cast(Member, one), opener=io.BytesIO), result) for one, result in found]
                if content.format == "tar" and content.stream.tell() > MAX_TAR_BYTES:
                    break
    except InputError as error:
        return [(file, str(error))]
    return results


def _is_container(file: InputFile) -> bool:
    if isinstance(file, Member) and file.instead:
        return False
    if not (is_container(file.name) or (file.is_named and not suffix_of(file.name))):
        return False
    with suppress(InputError), open_content(file, Request(())) as content:  # probing explains any error
        return holds_members(file, content)
    return False
