"""The one walk that a file, a folder and a glob all take, on a disk or at a URL.

Every file that it meets is matched or passed over, and a folder that it cannot read is an error.
"""

import glob
import json
import os
from collections import Counter, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import NamedTuple

from lmcore.base.redaction import public_url
from lmcore.base.urls import is_url
from lmcore.sources.files import Details, changed, describe_file, details_of
from lmcore.sources.kinds import is_container, leads_into_container, suffix_of
from lmcore.sources.passing_over import (
    COMPANION,
    DATASET_CARD,
    EXCLUDED,
    dataset_cards,
    is_readme,
    reason_to_pass_over,
)
from lmcore.sources.patterns import Checkout, MemberChoice, checkout_in, exclude_patterns, matches
from lmcore.sources.trees import Entry, Tree, follow
from lmcore.storage.layout import MARKER

ANOTHER_NAME, OWN_FILE = "another name for what is read", "the recipe, or an output or export of lmcore"


class Match(NamedTuple):
    behind_link: bool  # first, so that of a file's several names, one with no link on the way is chosen
    location: str
    identity: str
    details: Details
    is_named: bool
    members: MemberChoice | None


class _Folder(NamedTuple):
    entry: Entry
    prefix: str  # its path from the root, with a closing slash
    steps: frozenset[int]  # the parts of the pattern that its entries may match
    behind_link: bool
    checkout: Checkout | None = None  # what git ignores in the folder above


@dataclass
class Walk:
    tree: Tree
    never: Collection[str]
    exclude: Sequence[str]
    base: str
    with_media: bool
    pattern: list[str] = field(default_factory=list)  # the parts of a glob; past the last, everything matches
    matches: list[Match] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)  # why, by location
    # `start` sets these.
    root: Entry = field(init=False)
    excluded: tuple[str, ...] = ()  # `exclude`, as patterns from the root

    def start(self, path: str) -> str:
        """Walk all that `path` matches, and return the folder that the files' names start from."""
        root = self._find_root(path)
        if root is None:
            return path
        folder_of_patterns = root.location if root.is_folder else os.path.dirname(root.location)
        self.root = root
        self.excluded = exclude_patterns(self.exclude, folder_of_patterns, self.base)
        if not root.is_folder:
            if matches(self.excluded, root.name):
                self.passed_over[root.location] = EXCLUDED
            elif not self.pattern or is_container(root.name):
                self._add(root, root.name, root.real != root.location)
            return public_location(root.location).rpartition("/")[0]
        queue = deque([_Folder(root, "", self._skip_double_stars({0}), root.real != root.location)])
        seen = set()
        while queue:
            folder = queue.popleft()
            if (folder.entry.real, folder.steps) in seen:
                self.passed_over[folder.entry.location] = ANOTHER_NAME
                continue
            seen.add((folder.entry.real, folder.steps))
            try:
                subfolders = self._visit(folder)
            except FileNotFoundError:
                raise changed(folder.entry.location) from None
            # Links wait until all real folders are done, so that moving `latest` renames no file.
            queue.extendleft(child for child in subfolders if not child.entry.is_link)
            queue.extend(child for child in subfolders if child.entry.is_link)
        readmes = {
            match.location for match in self.matches if is_readme(match.location) and not match.is_named
        }
        others = (match.location for match in self.matches if match.location not in readmes)
        if readmes:
            self.pass_over(readmes if self.with_media else dataset_cards(readmes, others), DATASET_CARD)
        return public_location(root.location)

    def pass_over(self, locations: Collection[str], reason: str) -> None:
        self.matches = [match for match in self.matches if match.location not in locations]
        self.passed_over.update(dict.fromkeys(locations, reason))

    def _find_root(self, path: str) -> Entry | None:
        """Return the longest start of `path` that exists, brackets and all, and keep the rest as the pattern."""
        while True:
            with suppress(FileNotFoundError):
                return self.tree.entry(path)
            if not (self.tree.is_pattern(path) or leads_into_container(path)):
                return None
            path, _, part = path.rstrip("/").rpartition("/")
            self.pattern.insert(0, part)
            if (is_url(path) and not is_container(path)) or not path:
                path += "/"

    def _visit(self, folder: _Folder) -> list[_Folder]:
        """Add the folder's files, and return the folders to visit next."""
        end = len(self.pattern)
        deep = any(step == end or self.pattern[step] == "**" for step in folder.steps)
        entries = sorted(self.tree.children(folder.entry, deep), key=attrgetter("name"))
        names = {entry.name for entry in entries}
        if MARKER in names or folder.entry.real in self.never:
            self.passed_over[folder.entry.location] = OWN_FILE
            return []
        if "pyvenv.cfg" in names and folder.prefix:
            self.passed_over[folder.entry.location] = "installed packages"
            return []
        is_local = not is_url(folder.entry.location)
        checkout = checkout_in(folder.entry.location, names, folder.checkout) if is_local else None
        stale = _stale_shards(entries, names)
        stems = Counter(name.partition(".")[0] for name in names) if self.with_media else None
        subfolders = []
        for entry in entries:
            steps = folder.steps if end in folder.steps else self._advance(folder.steps, entry.name)
            if not steps or not (end in steps or entry.is_folder or entry.is_link):
                continue
            unresolved = entry.real
            path = folder.prefix + entry.name
            if entry.is_link:
                entry = entry._replace(is_folder=os.path.isdir(entry.location))
            reason = COMPANION if entry.name in stale else self._why_unwanted(entry, path, names, checkout)
            if reason:
                self.passed_over[entry.location] = reason
                continue
            if entry.is_link:
                entry = follow(entry)
            behind_link = folder.behind_link or entry.is_link
            if entry.real in self.never:
                self.passed_over[entry.location] = OWN_FILE
            elif behind_link and self._is_unwanted_target(entry, folder.entry):
                self.passed_over[entry.location] = "a link to a folder above it, or to what is left out"
            elif entry.is_folder:
                subfolders.append(_Folder(entry, f"{path}/", steps, behind_link, checkout))
            elif end in steps:
                # Tools that store files by content link equal captions to one file, and each is still needed.
                has_partner = stems is not None and stems[entry.name.partition(".")[0]] > 1
                self._add(entry, path, behind_link, unresolved if has_partner else None)
        return subfolders

    def _why_unwanted(
        self, entry: Entry, path: str, siblings: Collection[str], checkout: Checkout | None
    ) -> str | None:
        if self.excluded:
            # A broken link may stand for a folder.
            may_be_folder = entry.is_folder or (entry.is_link and not os.path.exists(entry.location))
            if matches(self.excluded, f"{path}/" if may_be_folder else path):
                return EXCLUDED
        if entry.name in self.pattern:
            return None
        if reason := reason_to_pass_over(entry.name, entry.is_folder, siblings, self.with_media):
            return reason
        return "ignored by git" if checkout and checkout.ignores(entry.location, entry.is_folder) else None

    def _is_unwanted_target(self, entry: Entry, folder: Entry) -> bool:
        """Whether links led to something that is excluded, to a folder above, or to a recipe's export."""
        within = entry.real.removeprefix(f"{self.root.real}/")
        if within != entry.real and matches(self.excluded, f"{within}/" if entry.is_folder else within):
            return True
        if not (entry.is_link and entry.is_folder):
            return False
        above = f"{folder.real}/".startswith(f"{entry.real.rstrip('/')}/")
        return above or os.path.exists(f"{os.path.dirname(entry.real)}/{MARKER}")

    def _add(self, entry: Entry, path: str, behind_link: bool, identity: str | None = None) -> None:
        try:
            details = entry.details or details_of(entry.location)
        except FileNotFoundError:
            raise changed(entry.location) from None
        identity = identity or details.inode or entry.real
        is_root = entry is self.root
        is_named = is_root or entry.name in self.pattern
        only = ("/".join(self.pattern),) if is_root and self.pattern else ()
        members = None
        if (self.excluded or only) and (is_container(entry.name) or (is_named and not suffix_of(entry.name))):
            members = MemberChoice(f"{path}/", self.excluded, only)
        if members and is_root:  # the archive is then the folder that patterns start from, too
            members = members._replace(exclude=self.excluded + _within(path, self.excluded))
        self.matches.append(Match(behind_link, entry.location, identity, details, is_named, members))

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


def _within(folder: str, patterns: Sequence[str]) -> tuple[str, ...]:
    """Return patterns that start from `folder` as ones that start from its parent. Most match at any depth anyway."""
    moved = []
    for pattern in patterns:
        negation, path = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
        moved.append(
            f"{negation}/{glob.escape(folder)}/{path.lstrip('/')}" if "/" in path.rstrip("/") else pattern
        )
    return tuple(moved)


def _stale_shards(entries: Sequence[Entry], names: Collection[str]) -> set[str]:
    """Return the shards left behind when a Hugging Face dataset was saved over a larger one."""
    if "state.json" not in names or "dataset_info.json" not in names:
        return set()
    state = next(entry for entry in entries if entry.name == "state.json")
    content = describe_file(state.location, state.name).read()
    try:
        current = {shard["filename"] for shard in json.loads(content)["_data_files"]}
    except (ValueError, KeyError, TypeError):  # another program's state.json
        return set()
    return {name for name in names if name.endswith(".arrow")} - current


def public_location(location: str) -> str:
    return public_url(location).rstrip("/") if is_url(location) else location
