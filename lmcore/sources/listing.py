"""Finding a source's files. A file, a folder and a glob all take the same walk, on a disk or at a URL.

Every file that the walk meets is listed once or passed over, and a folder that it cannot read is an error.
"""

import glob
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from operator import attrgetter, itemgetter
from typing import NamedTuple

from lmcore.base.errors import InputError, UnavailableError, is_transient, matches_nothing
from lmcore.base.redaction import public_url
from lmcore.base.urls import is_url
from lmcore.sources.companions import is_companion, stale_shards
from lmcore.sources.files import (
    Details,
    InputFile,
    Listing,
    as_utf8_name,
    changed,
    details_of,
    shown_location,
)
from lmcore.sources.trees import Entry, Tree, follow, tree_for
from lmcore.storage.layout import MARKER


class _Match(NamedTuple):
    behind_link: bool  # first, so that of a file's several names, one with no link on the way is chosen
    location: str
    identity: str
    details: Details


class _Folder(NamedTuple):
    entry: Entry
    prefix: str  # its path from the root, with a closing slash
    steps: frozenset[int]  # the parts of the pattern that its entries may match
    behind_link: bool


def list_files(
    paths: Sequence[str],
    never: Collection[str] = (),
    exclude: Sequence[str] = (),
    paired: bool = False,
    base: str = "/",
) -> Listing:
    """List every file under `paths` once, however many names and links lead to it.

    `never` holds the paths of files and folders that are not input, and `exclude` patterns as in .gitignore.
    A pattern starts from the folder in a path, or else from `base`, as the recipe's paths do. With `paired`,
    files that share a stem, as a picture and its caption do, count by their own names.
    """
    never = {path.rstrip("/") if is_url(path) else os.path.realpath(path) for path in never}
    roots, passed_over = [], set()
    chosen: dict[str, _Match] = {}
    for path in paths:
        walk = _Walk(tree_for(path), never, exclude, base, paired)
        try:
            roots.append(walk.start(unescape_bytes(path)))
        except UnavailableError:
            raise
        except OSError as error:
            kind = UnavailableError if is_transient(error) else InputError
            raise kind(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None
        if not walk.matches:
            passed = ", ".join(map(shown_location, walk.passed_over[:5]))
            raise InputError(matches_nothing(path) + (f" Passed over: {passed}." if passed else ""))
        passed_over.update(walk.passed_over)
        for match in walk.matches:
            other = chosen.setdefault(match.identity, match)
            if other is not match:
                chosen[match.identity] = min(other, match)
                passed_over.add(max(other, match).location)
    passed_over.difference_update(match.location for match in chosen.values())
    named = sorted(_names(roots, chosen.values()).items(), key=itemgetter(0))
    return Listing(
        files=[InputFile(match.location, name, *match.details[:3]) for name, match in named],
        passed_over=sorted(set(map(shown_location, passed_over))),
        identities=[match.identity for _, match in named],
    )


def without(listing: Listing, taken: dict[str, str]) -> Listing:
    """Leave out the files that another source reads. `taken` has their locations there, by identity."""
    files, identities, passed_over = [], [], set(listing.passed_over)
    for file, identity in zip(listing.files, listing.identities, strict=True):
        if identity not in taken:
            files.append(file)
            identities.append(identity)
        elif taken[identity] != file.location:
            passed_over.add(shown_location(file.location))
    return Listing(files, sorted(passed_over), identities)


def escape_bytes(pattern: str) -> str:
    """Write each byte that is not UTF-8 as [\\xNN], so that a recipe can hold it. A ? would match other files too."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"[{as_utf8_name(byte[0])}]", pattern)


def unescape_bytes(pattern: str) -> str:
    return re.sub(r"\[\\x([89a-f][0-9a-f])\]", lambda byte: os.fsdecode(bytes.fromhex(byte[1])), pattern)


@dataclass
class _Walk:
    tree: Tree
    never: Collection[str]
    exclude: Sequence[str]
    base: str
    paired: bool
    pattern: list[str] = field(default_factory=list)  # the parts of a glob; past the last, everything matches
    matches: list[_Match] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)

    def start(self, path: str) -> str:
        """Walk all that `path` matches, and return the folder that the files' names start from."""
        root = self._find_root(path)
        if root is None:
            return path
        folder_of_patterns = root.location if root.is_folder else os.path.dirname(root.location)
        self.root = root
        self.is_excluded = _matcher(self.exclude, folder_of_patterns, self.base)
        if not root.is_folder:
            if self.is_excluded(root.name):
                self.passed_over.append(root.location)
            elif not self.pattern:
                self._add(root, root.real != root.location)
            return _public(root.location).rpartition("/")[0]
        queue = deque([_Folder(root, "", self._skip_double_stars({0}), root.real != root.location)])
        seen = set()
        while queue:
            folder = queue.popleft()
            if (folder.entry.real, folder.steps) in seen:
                self.passed_over.append(folder.entry.location)
                continue
            seen.add((folder.entry.real, folder.steps))
            try:
                subfolders = self._visit(folder)
            except FileNotFoundError:
                raise changed(folder.entry.location) from None
            # Links wait until all real folders are done, so that moving `latest` renames no file.
            queue.extendleft(child for child in subfolders if not child.entry.is_link)
            queue.extend(child for child in subfolders if child.entry.is_link)
        return _public(root.location)

    def _find_root(self, path: str) -> Entry | None:
        """Return the longest start of `path` that exists, brackets and all, and keep the rest as the pattern."""
        while True:
            with suppress(FileNotFoundError):
                return self.tree.entry(path)
            if not self.tree.is_pattern(path):
                return None
            path, _, part = path.rstrip("/").rpartition("/")
            self.pattern.insert(0, part)
            if is_url(path) or not path:
                path += "/"

    def _visit(self, folder: _Folder) -> list[_Folder]:
        """Add the folder's files, and return the folders to visit next."""
        end = len(self.pattern)
        deep = any(step == end or self.pattern[step] == "**" for step in folder.steps)
        entries = sorted(self.tree.children(folder.entry, deep), key=attrgetter("name"))
        names = {entry.name for entry in entries}
        if MARKER in names or folder.entry.real in self.never:
            self.passed_over.append(folder.entry.location)
            return []
        stale = stale_shards(entries, names)
        stems = Counter(name.partition(".")[0] for name in names) if self.paired else None
        subfolders = []
        for entry in entries:
            steps = folder.steps if end in folder.steps else self._advance(folder.steps, entry.name)
            if not steps or not (end in steps or entry.is_folder or entry.is_link):
                continue
            unresolved = entry.real
            path = folder.prefix + entry.name
            if entry.is_link:
                entry = entry._replace(is_folder=os.path.isdir(entry.location))
            if entry.name in stale or self._is_unwanted(entry, path, names):
                self.passed_over.append(entry.location)
                continue
            if entry.is_link:
                entry = follow(entry)
            behind_link = folder.behind_link or entry.is_link
            if entry.real in self.never or (behind_link and self._is_unwanted_target(entry, folder.entry)):
                self.passed_over.append(entry.location)
            elif entry.is_folder:
                subfolders.append(_Folder(entry, f"{path}/", steps, behind_link))
            elif end in steps:
                # Tools that store files by content link equal captions to one file, and each is still needed.
                has_partner = stems is not None and stems[entry.name.partition(".")[0]] > 1
                self._add(entry, behind_link, unresolved if has_partner else None)
        return subfolders

    def _is_unwanted(self, entry: Entry, path: str, siblings: Collection[str]) -> bool:
        if is_companion(entry, siblings) and entry.name not in self.pattern:
            return True
        if not self.exclude:
            return False
        # A broken link may stand for a folder.
        may_be_folder = entry.is_folder or (entry.is_link and not os.path.exists(entry.location))
        return self.is_excluded(f"{path}/" if may_be_folder else path)

    def _is_unwanted_target(self, entry: Entry, folder: Entry) -> bool:
        """Whether links led to something that is excluded, to a folder above, or to a recipe's export."""
        within = entry.real.removeprefix(f"{self.root.real}/")
        if within != entry.real and self.is_excluded(f"{within}/" if entry.is_folder else within):
            return True
        if not (entry.is_link and entry.is_folder):
            return False
        above = f"{folder.real}/".startswith(f"{entry.real.rstrip('/')}/")
        return above or os.path.exists(f"{os.path.dirname(entry.real)}/{MARKER}")

    def _add(self, entry: Entry, behind_link: bool, identity: str | None = None) -> None:
        try:
            details = entry.details or details_of(entry.location)
        except FileNotFoundError:
            raise changed(entry.location) from None
        identity = identity or details.inode or entry.real
        self.matches.append(_Match(behind_link, entry.location, identity, details))

    def _advance(self, steps: frozenset[int], name: str) -> frozenset[int]:
        """Return the steps of the pattern that are reached by matching `name`."""
        following = set()
        for step in steps:
            part = self.pattern[step]
            if part == "**":
                following.add(step)
            elif part == name or (glob.has_magic(part) and fnmatchcase(name, part)):
                following.add(step + 1)
        return self._skip_double_stars(following)

    def _skip_double_stars(self, steps: set[int]) -> frozenset[int]:
        """Add the step after each `**`, which also matches no folder at all."""
        for step, part in enumerate(self.pattern):
            if part == "**" and step in steps:
                steps.add(step + 1)
        end = len(self.pattern)
        return frozenset([end] if end in steps else steps)


def _matcher(patterns: Sequence[str], root: str, base: str) -> Callable[[str], bool]:
    """Return a function that says whether a path from `root` is excluded."""
    if not patterns:
        return lambda path: False
    from pathspec import GitIgnoreSpec

    lines = []
    for pattern in map(unescape_bytes, patterns):
        negation, path = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
        lines.append(negation + (path[1:] if path.startswith("./") else path))
        # People write data/private for a folder in `path: data`, and would not see that it matches nothing.
        from_base = os.path.join(base, path.removeprefix("./"))
        if "/" in path.rstrip("/") and from_base.startswith(f"{root}/"):
            lines.append(negation + from_base.removeprefix(root))
    try:
        return GitIgnoreSpec.from_lines(lines).match_file
    except ValueError as error:
        raise InputError(f"`exclude` takes patterns as in .gitignore. {error}") from None


def _names(roots: Sequence[str], files: Collection[_Match]) -> dict[str, _Match]:
    """Name files from the folder that all roots share. URLs that differ only in their query are numbered."""
    shared = os.path.commonprefix([root.rstrip("/") + "/" for root in roots])  # noqa: RUF071 (commonpath mangles URLs)
    start = shared.rfind("/") + 1
    names: dict[str, _Match] = {}
    copies = Counter[str]()
    for match in files:
        plain = name = as_utf8_name(_public(match.location)[start:])
        while name in names:
            copies[plain] += 1
            folder, slash, last = plain.rpartition("/")
            stem, dot, suffixes = last.partition(".")
            name = f"{folder}{slash}{stem} ({copies[plain] + 1}){dot}{suffixes}"
        names[name] = match
    return names


def _public(location: str) -> str:
    return public_url(location).rstrip("/") if is_url(location) else location
