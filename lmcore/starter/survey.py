"""Sorting a folder's files into sources, each of which one set of settings reads."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lmcore.documents.files import InputFile, Listing
from lmcore.errors import InputError
from lmcore.starter.probing import TELLING_BYTES, Probe, probe

MOST_PROBES = 1000  # with more files, some of each kind stand for the rest
HELD_OUT_NAME = re.compile(r"(?<![a-z])(validation|valid|val|dev|test)(?![a-z])")
TRAINING_NAME = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")


class Reading(NamedTuple):
    field: str | None
    encoding: str | None
    separator: str | None
    held_out: bool


@dataclass
class Group:
    reading: Reading
    files: dict[InputFile, Probe] = field(default_factory=dict)


@dataclass
class Survey:
    groups: list[Group]
    left_out: dict[InputFile, str]  # with the reason


def survey(listing: Listing) -> Survey:
    probes, left_out = {}, {}
    for file, result in _probe_all(listing.files):
        if isinstance(result, str):
            left_out[file] = result
        else:
            probes[file] = result
    probes = _agree(probes)
    training = {_without(TRAINING_NAME, file) for file in probes} - {None}

    groups: list[Group] = []
    # Files that constrain the settings most come first, and the others join any group that reads them.
    for file, found in sorted(probes.items(), key=lambda pair: (not pair[1].field) + (not pair[1].encoding)):
        held_out = _without(HELD_OUT_NAME, file) in training
        reading = Reading(found.field, found.encoding, found.separator, held_out)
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


def _without(word: re.Pattern[str], file: InputFile) -> str | None:
    """What c4-train-003.json and c4-validation-000.json share, and "blood test.txt" does not."""
    name, count = word.subn("*", file.name.lower())
    return re.sub(r"\d+", "", name.partition("*/")[0] + "*/" if "*/" in name else name) if count else None


def _merge(one: Reading, other: Reading) -> Reading | None:
    if one.held_out != other.held_out:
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


def cover(chosen: set[InputFile], everything: Sequence[InputFile], folder: str) -> list[str]:
    """Few paths that match exactly `chosen`. `everything` is all the files under `folder`."""
    if chosen.issuperset(everything):
        return [folder]
    paths = []
    for suffix in sorted({_suffix(file) for file in everything if file in chosen} - {""}):
        same = [file for file in everything if file.name.endswith(suffix)]
        if (
            len(same) > 1
            and chosen.issuperset(same)
            and len({os.path.dirname(f.location) for f in same}) == 1
            and os.path.dirname(same[0].location) == folder
        ):
            paths.append(f"{folder}/*{glob.escape(suffix)}")
            chosen = chosen - set(same)
    inside: dict[str, list[InputFile]] = {}
    for file in everything:
        inside.setdefault(file.location[len(folder) + 1 :].partition("/")[0], []).append(file)
    for name, files in inside.items():
        if not chosen.isdisjoint(files):
            paths += cover(chosen, files, f"{folder}/{name}")
    return paths
