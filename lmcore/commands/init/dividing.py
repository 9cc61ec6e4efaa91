"""Paths and `exclude` patterns that give each file to one source, and files that arrive later too.

Held-out files and exceptions are matched by name or by folder, and other files by their suffix. The first source
reads the whole folder but for those patterns, so that no new file is missed.
"""

import fnmatch
import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from lmcore.sources.files import InputFile
from lmcore.sources.held_out import HELD_OUT_WORD, SHARD_MARK
from lmcore.sources.kinds import COMPRESSED_NAME, is_container, leads_into_container

PLAIN_NAME = re.compile(r"[\w.=*-]+")


class Part(NamedTuple):
    """Files that the same settings read."""

    files: list[InputFile]
    held_out: bool


class Selection(NamedTuple):
    """The files that one source reads, and the keys that select them."""

    part: int  # its index
    files: list[InputFile]
    paths: list[str]
    exclude: list[str]


class _Pattern(NamedTuple):
    path: str  # from the folder
    anywhere: bool = False  # a glob for a name at any depth, or else one file or folder

    @property
    def as_exclude(self) -> str:
        return self.path if self.anywhere else "/" + re.sub(r"[\\*?\[\]]| $", r"\\\g<0>", self.path)

    def as_path(self, folder: str) -> str:
        return f"{folder}/**/{self.path}" if self.anywhere else f"{folder}/{self.path}"


def divide(path: str, parts: Sequence[Part], left_out: Collection[InputFile]) -> list[Selection]:
    """Return the sources for `parts`, starting with that of the first, which must not be held out."""
    folder = _folder_of(path)
    is_whole_folder = folder == path.rstrip("/")  # beside a glob, a wider pattern would take other files
    unread_names = sorted(file.name for file in left_out)
    unread = [_Pattern(name) for name in unread_names]
    owners = _suffix_owners(parts) if is_whole_folder else {}

    def select(
        number: int, files: list[InputFile], include: list[_Pattern], exclude: list[_Pattern]
    ) -> Selection:
        return Selection(number, files, [pattern.as_path(folder) for pattern in include], _excludes(exclude))

    # First, select by name the files whose suffix belongs to another part.
    by_name, name_patterns = [], []
    folder_patterns: set[_Pattern] = set()
    remaining = {number: part.files for number, part in enumerate(parts) if number}
    for number in sorted(remaining, key=lambda number: not parts[number].held_out):
        part = parts[number]
        names = [
            file.name for file in part.files if owners.get(_suffix(file)) != number or _is_member(file.name)
        ]
        if not names:
            continue
        # Where paths overlap, a source that validates wins, so other sources need not avoid its files.
        rivals = [other for other in parts if other is not part and (part.held_out or not other.held_out)]
        avoid = [file.name for other in rivals for file in other.files] + unread_names
        patterns = (
            _cover(names, avoid, part.held_out) if is_whole_folder else [_Pattern(name) for name in names]
        )
        paths = {pattern.path for pattern in patterns}
        taken = {file for file in part.files if part.held_out or not paths.isdisjoint(_prefixes(file.name))}
        remaining[number] = [file for file in part.files if file not in taken]
        files = [file for file in part.files if file in taken]
        folder_patterns.update(_matching_folders(patterns, files))
        by_name.append(select(number, files, patterns, []))
        name_patterns += patterns

    # Then select the rest by suffix, and leave all else to the first source.
    by_suffix, suffix_patterns = [], []
    for number, files in remaining.items():
        if patterns := sorted(set(map(_by_suffix, files))):
            suffixes = tuple(set(map(_suffix, files)))
            exclude = [
                other for other in name_patterns if other.path.endswith(suffixes) or other in folder_patterns
            ]
            exclude += [other for other in unread if other.path.endswith(suffixes)]
            by_suffix.append(select(number, files, patterns, exclude))
            suffix_patterns += patterns
    first = Selection(0, parts[0].files, [path], _excludes([*name_patterns, *suffix_patterns, *unread]))
    return [first, *by_suffix, *by_name]


def _matching_folders(patterns: Sequence[_Pattern], files: Sequence[InputFile]) -> list[_Pattern]:
    """Return the patterns that match a folder above one of the files."""
    folders = {prefix for file in files for prefix in _prefixes(file.name)[:-1]}
    names = set(map(os.path.basename, folders))
    anywhere = [pattern for pattern in patterns if pattern.anywhere and fnmatch.filter(names, pattern.path)]
    return anywhere + [pattern for pattern in patterns if not pattern.anywhere and pattern.path in folders]


def _excludes(patterns: Iterable[_Pattern]) -> list[str]:
    return list(dict.fromkeys(pattern.as_exclude for pattern in patterns))


def _by_suffix(file: InputFile) -> _Pattern:
    return _Pattern("*" + _suffix(file), anywhere=True)


def _folder_of(path: str) -> str:
    """Return the folder that the files' names start from: the last before a pattern."""
    path = path.rstrip("/")
    if is_container(path) and not os.path.isdir(path):
        return path.rpartition("/")[0]
    while glob.has_magic(path) and not os.path.isdir(path):
        path = path.rpartition("/")[0]
    return path


def _suffix(file: InputFile) -> str:
    """Return a suffix such as .csv or .jsonl.gz, or an empty string if none tells a format."""
    plain = COMPRESSED_NAME.sub("", file.name)
    suffix = os.path.splitext(plain)[1]
    return suffix + file.name[len(plain) :] if re.fullmatch(r"\.[a-zA-Z]\w*", suffix) else ""


def _suffix_owners(parts: Sequence[Part]) -> dict[str, int]:
    """Map each suffix to the part that new files join: the first if it has any, else the one with most."""
    training = [(number, part) for number, part in enumerate(parts) if not part.held_out]
    counts = Counter((_suffix(file), number) for number, part in training for file in part.files)
    owners = {"": 0} | {suffix: 0 for suffix, number in counts if number == 0}
    for (suffix, number), _ in counts.most_common():
        owners.setdefault(suffix, number)
    return owners


def _is_member(name: str) -> bool:
    """Whether a file is in an archive or a workbook, where `**` in a path does not lead."""
    return leads_into_container(f"/{name}")


def _prefixes(name: str) -> list[str]:
    """Return the path of each folder above a file, and then the file's."""
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _cover(names: Sequence[str], others: Sequence[str], held_out: bool) -> list[_Pattern]:
    """Return a few patterns that match all of `names` and none of `others`."""
    blocked = {prefix for name in others for prefix in _prefixes(name)}
    other_names = {os.path.basename(prefix) for prefix in blocked}
    is_free: dict[str, bool] = {}
    patterns = []
    for name in names:
        pattern = _split_pattern(name) if held_out and not _is_member(name) else None
        if pattern and pattern not in is_free:
            is_free[pattern] = not fnmatch.filter(other_names, pattern)
        if pattern and is_free[pattern]:
            patterns.append(_Pattern(pattern, anywhere=True))
        else:
            patterns.append(_Pattern(next(prefix for prefix in _prefixes(name) if prefix not in blocked)))
    return list(dict.fromkeys(patterns))


def _split_pattern(name: str) -> str | None:
    """Return the folder or file name that holds the split's word, with * for what differs between its shards."""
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
