"""Patterns as in .gitignore: a source's `exclude`, and what a git checkout ignores."""

import functools
import os
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lmcore.base.errors import InputError
from lmcore.sources.kinds import is_container, is_named_as_loose

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


def matches(patterns: tuple[str, ...], path: str) -> bool:
    """Whether the patterns match a path or a folder above it. A folder's own path ends in a slash."""
    return bool(patterns) and _spec(patterns).match_file(path)


@functools.lru_cache(maxsize=256)
def _spec(patterns: tuple[str, ...]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(patterns, backend="simple")  # RE2 cannot match a name that is not UTF-8


def exclude_patterns(patterns: Sequence[str], root: str, base: str) -> tuple[str, ...]:
    """Return `exclude` as patterns that start from `root`. `base` is the recipe's folder."""
    lines = []
    for pattern in patterns:
        negation, path = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
        lines.append(negation + (path[1:] if path.startswith("./") else path))
        # People write data/private for a folder in `path: data`, and would not see that it matches nothing.
        from_base = os.path.join(base, path.removeprefix("./"))
        if "/" in path.rstrip("/") and from_base.startswith(f"{root}/"):
            lines.append(negation + from_base.removeprefix(root))
    try:
        matches(tuple(lines), "")
    except ValueError as error:
        raise InputError(f"`exclude` takes patterns as in .gitignore. {error}") from None
    return tuple(lines)


class MemberChoice(NamedTuple):
    """Which of an archive's members or a workbook's sheets a source reads. Its fields are part of cache keys."""

    prefix: str = ""  # the archive's path from where `exclude` starts, with a closing slash
    exclude: tuple[str, ...] = ()
    only: tuple[str, ...] = ()  # what follows the archive's name in `path`. With none, all is read
    rivals: tuple["MemberChoice", ...] = ()  # of the sources that get a member first, if they want it
    only_loose: bool = (
        False  # of a rival that takes other fields: both read the records, and it alone the rest
    )

    def includes(self, member: str) -> bool:
        """Whether `path` leads to a member or into it, and no rival takes it."""
        is_on_the_way = any(pattern.startswith(f"{member}/") for pattern in self.only)
        return (self._chooses(member) or is_on_the_way) and not any(
            rival._takes(member) for rival in self.rivals
        )

    def excludes(self, member: str) -> bool:
        return matches(self.exclude, self.prefix + member)

    def inside(self, member: str) -> "MemberChoice":
        """Return the choice for an archive or workbook that is itself a member."""
        deeper = (path.removeprefix(f"{member}/") for path in self.only if path.startswith(f"{member}/"))
        return self._replace(
            prefix=f"{self.prefix}{member}/",
            only=() if self._chooses(member) else tuple(deeper),
            rivals=tuple(rival.inside(member) for rival in self.rivals if rival.includes(member)),
        )

    def _chooses(self, member: str) -> bool:
        return not self.only or _is_within(self.only, member)

    def _takes(self, member: str) -> bool:
        if is_container(member) or (self.only_loose and not is_named_as_loose(member)):
            return False
        return self._chooses(member) and not self.excludes(member)


def _is_within(paths: tuple[str, ...], member: str) -> bool:
    """Whether a member is, or lies under, one of these names or globs."""
    is_named = any(f"{member}/".startswith(f"{path}/") for path in paths)
    return is_named or matches(tuple(f"/{path}" for path in paths), member)


class Checkout(NamedTuple):
    """What git ignores in one folder of a checkout.

    git itself is not asked: it may be missing, it would add each machine's own patterns, and a checkout's settings can
    make it run programs.
    """

    root: str
    git_folder: str
    rules: tuple[tuple[str, "GitIgnoreSpec"], ...]  # each file of patterns with its folder, the nearest first

    def ignores(self, location: str, is_folder: bool) -> bool:
        for folder, spec in self.rules:
            verdict = spec.check_file(location[len(folder) + 1 :] + ("/" if is_folder else "")).include
            if verdict is not None:
                # A file that was added all the same is not ignored.
                return verdict and location[len(self.root) + 1 :] not in _tracked(
                    self.git_folder, self._stamp
                )
        return False

    @property
    def _stamp(self) -> int:
        try:
            return os.stat(f"{self.git_folder}/index").st_mtime_ns
        except (FileNotFoundError, NotADirectoryError):
            return 0


def checkout_in(folder: str, names: Collection[str], outer: Checkout | None) -> Checkout | None:
    """Return what git ignores in a folder with these entries. `outer` is the answer for the folder above."""
    checkout = outer
    if ".git" in names:
        git_folder = f"{folder}/.git"
        if os.path.isfile(git_folder):  # of a submodule or a worktree
            git_folder = os.path.join(folder, _text(git_folder).removeprefix("gitdir:").strip())
        checkout = Checkout(folder, git_folder, ((folder, _git_spec(f"{git_folder}/info/exclude")),))
    if checkout and ".gitignore" in names:
        checkout = checkout._replace(rules=((folder, _git_spec(f"{folder}/.gitignore")), *checkout.rules))
    return checkout


def _text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return ""


def _git_spec(path: str) -> "GitIgnoreSpec":
    return _spec(tuple(filter(_is_valid, _text(path).splitlines())))


def _is_valid(pattern: str) -> bool:
    """git passes over a pattern that is malformed."""
    try:
        _spec((pattern,))
    except (ValueError, re.error):
        return False
    return True


@functools.lru_cache(maxsize=8)
def _tracked(git_folder: str, stamp: int) -> set[str]:
    """Return the files in git's index, and the folders above them."""
    if not stamp:
        return set()
    from dulwich.index import Index

    try:
        files = [os.fsdecode(path) for path in Index(f"{git_folder}/index")]
    except OSError:
        raise
    except Exception:  # a kind of index that dulwich does not know, which leaves the patterns alone to go by
        return set()
    return {path[: slash.start()] for path in files for slash in re.finditer("/|$", path)}
