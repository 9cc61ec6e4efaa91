"""Paths and `exclude` patterns that give each file to one source, and files that arrive later too.

Held-out files and exceptions are claimed by name or by folder, and other files by their suffix. The first source
reads the whole folder but for those claims, so that no new file is missed.
"""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from lmcore.commands.init.held_out import HELD_OUT_WORD, SHARD_MARK
from lmcore.sources.files import InputFile
from lmcore.sources.readers.archives import COMPRESSED_NAME
from lmcore.sources.readers.formats import REFUSED_SUFFIXES

PLAIN_NAME = re.compile(r"[\w.=*-]+")


class Part(NamedTuple):
    """Files that the same settings read."""

    files: list[InputFile]
    held_out: bool


class Share(NamedTuple):
    """What one source reads."""

    part: int
    files: list[InputFile]
    paths: list[str]
    exclude: list[str]


class _Claim(NamedTuple):
    path: str  # from the folder
    anywhere: bool  # a pattern for a name at any depth, or else one file or folder

    @property
    def as_exclude(self) -> str:
        return self.path if self.anywhere else "/" + re.sub(r"[\\*?\[\]]| $", r"\\\g<0>", self.path)

    def as_path(self, folder: str) -> str:
        return f"{folder}/**/{self.path}" if self.anywhere else f"{folder}/{self.path}"


def divide(path: str, parts: Sequence[Part], left_out: Collection[InputFile]) -> list[Share]:
    """The sources for `parts`, starting with that of the first, which must not be held out."""
    folder = _folder_of(path)
    is_whole_folder = folder == path.rstrip("/")  # beside a glob, a wider pattern would take other files
    readable = [file for part in parts for file in part.files]
    unread = _claim_left_out(left_out, readable)
    kinds = [claim for claim in unread if claim.anywhere]
    strays = [file for file in left_out if _Claim("*" + _suffix(file), True) not in kinds]
    owners = _suffix_owners(parts) if is_whole_folder else {}

    exceptions, claimed = [], []
    folders: set[_Claim] = set()
    remaining = {number: part.files for number, part in enumerate(parts) if number}
    for number in sorted(remaining, key=lambda number: not parts[number].held_out):
        part = parts[number]
        # Where paths overlap, a source that validates wins, so its files stand in no other's way.
        rivals = [one for one in parts if one is not part and (part.held_out or not one.held_out)]
        others = [file.name for one in rivals for file in one.files] + [file.name for file in strays]
        names = [file.name for file in part.files if owners.get(_suffix(file)) != number]
        claims = (
            _claim(names, others, part.held_out) if is_whole_folder else [_Claim(n, False) for n in names]
        )
        if claims:
            places = {claim.path for claim in claims}
            taken = {file for file in part.files if part.held_out or not places.isdisjoint(_ways(file.name))}
            remaining[number] = [file for file in part.files if file not in taken]
            files = [file for file in part.files if file in taken]
            own_folders = _folder_claims(claims, files)
            folders.update(own_folders)
            exclude = _patterns(kinds) if own_folders else []
            exceptions.append(Share(number, files, [claim.as_path(folder) for claim in claims], exclude))
            claimed += claims

    by_suffix, suffixes = [], []
    for number, files in remaining.items():
        if claims := [_Claim("*" + suffix, True) for suffix in sorted(set(map(_suffix, files)))]:
            endings = tuple(claim.path[1:] for claim in claims)
            in_the_way = [one for one in claimed if one.path.endswith(endings) or one in folders]
            exclude = _patterns([*in_the_way, *(one for one in unread if one.path.endswith(endings))])
            by_suffix.append(Share(number, files, [claim.as_path(folder) for claim in claims], exclude))
            suffixes += claims
    first = Share(0, parts[0].files, [path], _patterns([*claimed, *suffixes, *unread]))
    return [first, *by_suffix, *exceptions]


def _folder_claims(claims: Sequence[_Claim], files: Sequence[InputFile]) -> list[_Claim]:
    ways = {way for file in files for way in _ways(file.name)[:-1]}
    names = set(map(os.path.basename, ways))
    return [
        claim
        for claim in claims
        if (any(fnmatchcase(name, claim.path) for name in names) if claim.anywhere else claim.path in ways)
    ]


def _patterns(claims: Iterable[_Claim]) -> list[str]:
    return list(dict.fromkeys(claim.as_exclude for claim in claims))


def _folder_of(path: str) -> str:
    """The folder that the files' names start from: the last before a pattern."""
    path = path.rstrip("/")
    while glob.has_magic(path) and not os.path.isdir(path):
        path = path.rpartition("/")[0]
    return path


def _suffix(file: InputFile) -> str:
    """Such as .csv or .jsonl.gz, and empty if the name ends in nothing that tells a format."""
    plain = COMPRESSED_NAME.sub("", file.name)
    suffix = os.path.splitext(plain)[1]
    return suffix + file.name[len(plain) :] if re.fullmatch(r"\.[a-zA-Z]\w*", suffix) else ""


def _suffix_owners(parts: Sequence[Part]) -> dict[str, int]:
    """For each suffix, the part that new files with it join: the first if it has any, else the one with most."""
    counts = Counter(
        (_suffix(file), number)
        for number, part in enumerate(parts)
        if not part.held_out
        for file in part.files
    )
    owners = {"": 0} | {suffix: 0 for suffix, number in counts if number == 0}
    for (suffix, number), _ in counts.most_common():
        owners.setdefault(suffix, number)
    return owners


def _claim_left_out(left_out: Collection[InputFile], readable: Sequence[InputFile]) -> list[_Claim]:
    """Kinds of file that no reader takes go by suffix. Any other goes by name, since the next may be sound."""
    in_use = set(map(_suffix, readable))
    claims = set()
    for file in left_out:
        suffix = _suffix(file)
        is_refused_kind = suffix.lower() in REFUSED_SUFFIXES and suffix not in in_use
        claims.add(_Claim("*" + suffix, True) if is_refused_kind else _Claim(file.name, False))
    return sorted(claims)


def _ways(name: str) -> list[str]:
    """Each folder on the way to a file, and the file."""
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _claim(names: Sequence[str], others: Sequence[str], held_out: bool) -> list[_Claim]:
    """Few claims that take all of `names` and none of `others`."""
    blocked = {way for name in others for way in _ways(name)}
    other_names = {os.path.basename(way) for way in blocked}
    is_free: dict[str, bool] = {}
    claims = []
    for name in names:
        pattern = _split_pattern(name) if held_out else None
        if pattern and pattern not in is_free:
            is_free[pattern] = not any(fnmatchcase(other, pattern) for other in other_names)
        if pattern and is_free[pattern]:
            claims.append(_Claim(pattern, True))
        else:
            claims.append(_Claim(next(way for way in _ways(name) if way not in blocked), False))
    return list(dict.fromkeys(claims))


def _split_pattern(name: str) -> str | None:
    """The folder or file name that holds the split's word, with * for what differs between its shards."""
    for part in name.split("/"):
        if not (word := HELD_OUT_WORD.search(part.lower())):
            continue
        before, after = part[: word.end()], part[word.end() :]
        if marks := list(SHARD_MARK.finditer(after.removesuffix(".bz2"))):
            after = after[: marks[0].start()] + "*" + after[marks[-1].end() :]
        pattern = re.sub(r"\*+", "*", SHARD_MARK.sub("*", before) + after)
        # Without a mark between them, test* would also take testament.
        return pattern if PLAIN_NAME.fullmatch(pattern) and not after.startswith("*") else None
    return None
