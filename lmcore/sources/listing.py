"""Finding a source's files. A file, a folder and a glob all take the same walk, on a disk or at a URL.

Every file that the walk meets is found once or passed over, and a place that it cannot read is an error.
"""

import glob
import os
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from operator import attrgetter, itemgetter
from typing import NamedTuple

from lmcore.base.errors import InputError, UnavailableError, is_transient, matches_nothing
from lmcore.base.redaction import public_url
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
from lmcore.storage.store import OUTPUT_MARKER


class _Found(NamedTuple):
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
    never = {path.rstrip("/") if "://" in path else os.path.realpath(path) for path in never}
    roots, passed_over = [], set()
    chosen: dict[str, _Found] = {}
    for path in paths:
        walk = _Walk(tree_for(path), never, exclude, base, paired)
        with _explaining(path):
            roots.append(walk.start(path))
        if not walk.found:
            passed = ", ".join(map(shown_location, walk.passed_over[:5]))
            raise InputError(matches_nothing(path) + (f" Passed over: {passed}." if passed else ""))
        passed_over.update(walk.passed_over)
        for found in walk.found:
            other = chosen.setdefault(found.identity, found)
            if other is not found:
                chosen[found.identity] = min(other, found)
                passed_over.add(max(other, found).location)
    passed_over.difference_update(found.location for found in chosen.values())
    named = sorted(_names(roots, chosen.values()).items(), key=itemgetter(0))
    return Listing(
        files=[InputFile(one.location, name, *one.details[:3]) for name, one in named],
        passed_over=sorted(set(map(shown_location, passed_over))),
        identities=[one.identity for _, one in named],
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


class _Walk:
    def __init__(
        self, tree: Tree, never: Collection[str], exclude: Sequence[str], base: str, paired: bool
    ) -> None:
        self.tree, self.never, self.exclude, self.base, self.paired = tree, never, exclude, base, paired
        self.pattern: list[str] = []  # the parts of a glob; past the last, everything matches
        self.found: list[_Found] = []
        self.passed_over: list[str] = []

    def start(self, path: str) -> str:
        """Walk all that `path` matches, and return the folder that the files' names start from."""
        root = self._find_root(path)
        if root is None:
            return path
        folder_of_patterns = root.location if root.is_folder else os.path.dirname(root.location)
        self.root, self.is_excluded = root, _matcher(self.exclude, folder_of_patterns, self.base)
        if not root.is_folder:
            if self.is_excluded(root.name):
                self.passed_over.append(root.location)
            elif not self.pattern:
                self._add(root, root.real != root.location)
            return _public(root.location).rpartition("/")[0]
        waiting = deque([_Folder(root, "", self._with_skips({0}), root.real != root.location)])
        seen = set()
        while waiting:
            folder = waiting.popleft()
            if (folder.entry.real, folder.steps) in seen:
                self.passed_over.append(folder.entry.location)
                continue
            seen.add((folder.entry.real, folder.steps))
            with _noticing_removal(folder.entry.location):
                below = self._visit(folder)
            # Links wait until all real folders are done, so that moving `latest` renames no file.
            waiting.extendleft(one for one in below if not one.entry.is_link)
            waiting.extend(one for one in below if one.entry.is_link)
        return _public(root.location)

    def _find_root(self, path: str) -> Entry | None:
        """A pattern starts after the last folder that exists, whose own name may hold brackets."""
        while True:
            with suppress(FileNotFoundError):
                return self.tree.entry(path)
            if not self.tree.is_pattern(path):
                return None
            path, _, part = path.rstrip("/").rpartition("/")
            self.pattern.insert(0, part)
            if "://" in path or not path:
                path += "/"

    def _visit(self, folder: _Folder) -> list[_Folder]:
        """Take the folder's files, and return the folders to visit next."""
        end = len(self.pattern)
        deep = any(step == end or self.pattern[step] == "**" for step in folder.steps)
        entries = sorted(self.tree.children(folder.entry, deep), key=attrgetter("name"))
        names = {entry.name for entry in entries}
        if OUTPUT_MARKER in names or folder.entry.real in self.never:
            self.passed_over.append(folder.entry.location)
            return []
        stale = stale_shards(entries, names)
        stems = Counter(name.partition(".")[0] for name in names) if self.paired else None
        below = []
        for entry in entries:
            steps = folder.steps if end in folder.steps else self._advance(folder.steps, entry.name)
            if not steps or not (end in steps or entry.is_folder or entry.is_link):
                continue
            place, path = entry.real, folder.prefix + entry.name
            if entry.is_link:
                entry = entry._replace(is_folder=os.path.isdir(entry.location))
            if entry.name in stale or self._is_unwanted(entry, path, names):
                self.passed_over.append(entry.location)
                continue
            if entry.is_link:
                entry = follow(entry)
            behind_link = folder.behind_link or entry.is_link
            if entry.real in self.never or (behind_link and self._is_astray(entry, folder.entry)):
                self.passed_over.append(entry.location)
            elif entry.is_folder:
                below.append(_Folder(entry, f"{path}/", steps, behind_link))
            elif end in steps:
                # Tools that store files by content link equal captions to one file, and each is still needed.
                has_partner = stems is not None and stems[entry.name.partition(".")[0]] > 1
                self._add(entry, behind_link, place if has_partner else None)
        return below

    def _is_unwanted(self, entry: Entry, path: str, siblings: Collection[str]) -> bool:
        if is_companion(entry, siblings) and entry.name not in self.pattern:
            return True
        if not self.exclude:
            return False
        # A broken link may stand for a folder.
        may_be_folder = entry.is_folder or (entry.is_link and not os.path.exists(entry.location))
        return self.is_excluded(f"{path}/" if may_be_folder else path)

    def _is_astray(self, entry: Entry, folder: Entry) -> bool:
        """Whether links led to something that is excluded, to a folder above, or to a recipe's export."""
        within = entry.real.removeprefix(f"{self.root.real}/")
        if within != entry.real and self.is_excluded(f"{within}/" if entry.is_folder else within):
            return True
        if not (entry.is_link and entry.is_folder):
            return False
        above = f"{folder.real}/".startswith(f"{entry.real.rstrip('/')}/")
        return above or os.path.exists(f"{os.path.dirname(entry.real)}/{OUTPUT_MARKER}")

    def _add(self, entry: Entry, behind_link: bool, identity: str | None = None) -> None:
        try:
            details = entry.details or details_of(entry.location)
        except FileNotFoundError:
            raise changed(entry.location) from None
        identity = identity or details.inode or entry.real
        self.found.append(_Found(behind_link, entry.location, identity, details))

    def _advance(self, steps: frozenset[int], name: str) -> frozenset[int]:
        following = set()
        for step in steps:
            part = self.pattern[step]
            if part == "**":
                following.add(step)
            elif part == name or (glob.has_magic(part) and fnmatchcase(name, part)):
                following.add(step + 1)
        return self._with_skips(following)

    def _with_skips(self, steps: set[int]) -> frozenset[int]:
        """`**` also matches no folder at all."""
        for step, part in enumerate(self.pattern):
            if part == "**" and step in steps:
                steps.add(step + 1)
        end = len(self.pattern)
        return frozenset([end] if end in steps else steps)


def _matcher(patterns: Sequence[str], root: str, base: str) -> Callable[[str], bool]:
    """Return a test of paths from `root`."""
    if not patterns:
        return lambda path: False
    from pathspec import GitIgnoreSpec

    lines = []
    for pattern in patterns:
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


def _names(roots: Sequence[str], files: Collection[_Found]) -> dict[str, _Found]:
    """Name files from the folder that all roots share. URLs that differ only in their query are numbered."""
    shared = os.path.commonprefix([root.rstrip("/") + "/" for root in roots])  # noqa: RUF071 (commonpath mangles URLs)
    start = shared.rfind("/") + 1
    names: dict[str, _Found] = {}
    copies = Counter[str]()
    for found in files:
        plain = name = as_utf8_name(_public(found.location)[start:])
        while name in names:
            copies[plain] += 1
            folder, slash, last = plain.rpartition("/")
            stem, dot, suffixes = last.partition(".")
            name = f"{folder}{slash}{stem} ({copies[plain] + 1}){dot}{suffixes}"
        names[name] = found
    return names


def _public(location: str) -> str:
    return public_url(location).rstrip("/") if "://" in location else location


@contextmanager
def _noticing_removal(location: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise changed(location) from None


@contextmanager
def _explaining(path: str) -> Iterator[None]:
    try:
        yield
    except UnavailableError:
        raise
    except OSError as error:
        kind = UnavailableError if is_transient(error) else InputError
        raise kind(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None
