"""Listing a source's files, each once and under a name that does not depend on where the source is."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter

from lmcore.base.errors import InputError, UnavailableError, is_transient, matches_nothing
from lmcore.base.urls import is_url
from lmcore.sources import hub_datasets
from lmcore.sources.files import InputFile, Listing, as_utf8_name, shown_location
from lmcore.sources.patterns import MemberChoice
from lmcore.sources.settings import Split
from lmcore.sources.trees import tree_for
from lmcore.sources.walking import ANOTHER_NAME, Match, Walk, public_location

ANOTHER_SPLIT = "in another split or subset of the dataset"


def list_files(
    paths: Sequence[str],
    never: Collection[str] = (),
    exclude: Sequence[str] = (),
    with_media: bool = False,
    base: str = "/",
    split: Split | None = None,
) -> Listing:
    """List every file under `paths` once, however many names and links lead to it.

    `never` holds the paths of files and folders that are not input, and `exclude` patterns as in .gitignore.
    A pattern starts from the folder in a path, or else from `base`, as the recipe's paths do. `with_media` lists
    pictures and clips too, and files that share a stem then count by their own names. Of a folder of a dataset on the
    hub, only the files of `split` are listed, if one is given.
    """
    never = {path.rstrip("/") if is_url(path) else os.path.realpath(path) for path in never}
    roots, passed_over, pinned = [], {}, {}
    chosen: dict[str, Match] = {}
    for path in paths:
        walk = Walk(tree_for(path), never, list(map(unescape_bytes, exclude)), base, with_media)
        if dataset := hub_datasets.resolve(path):
            pinned[path] = dataset.url
        roots.append(_start(walk, pinned.get(path, path)))
        if dataset and split and walk.matches and walk.root.is_folder and not walk.pattern:
            _keep_split(walk, dataset, split)
        if not walk.matches:
            passed = ", ".join(
                f"{shown_location(place)} ({why})" for place, why in list(walk.passed_over.items())[:5]
            )
            raise InputError(matches_nothing(path) + (f" Passed over: {passed}." if passed else ""))
        passed_over.update(walk.passed_over)
        for match in walk.matches:
            other = chosen.setdefault(match.identity, match)
            if other is not match:
                first, second = sorted([other, match], key=itemgetter(0, 1))
                chosen[match.identity] = _joined(first, second)
                passed_over[second.location] = ANOTHER_NAME
    for match in chosen.values():
        passed_over.pop(match.location, None)
    named = sorted(_names(roots, chosen.values()).items(), key=itemgetter(0))
    return Listing(
        files=[
            InputFile(match.location, name, *match.details[:3], match.is_named, match.members)
            for name, match in named
        ],
        passed_over={shown_location(location): why for location, why in sorted(passed_over.items())},
        identities=[match.identity for _, match in named],
        pinned=pinned,
    )


def _start(walk: Walk, path: str) -> str:
    try:
        return walk.start(unescape_bytes(path))
    except UnavailableError:
        raise
    except OSError as error:
        kind = UnavailableError if is_transient(error) else InputError
        raise kind(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None


def _keep_split(walk: Walk, dataset: hub_datasets.HubDataset, split: Split) -> None:
    top = dataset._replace(rest="/").url
    paths = [match.location.removeprefix(top) for match in walk.matches]
    # A folder of one split's files was chosen on purpose.
    wanted = hub_datasets.files_of_split(dataset, paths, split == "validation") or (
        paths if dataset.rest else ()
    )
    if not wanted:
        raise InputError(
            f"The dataset {dataset.name} has no {split} split. Name a folder or a file of it in `path`."
        )
    walk.pass_over({top + path for path in set(paths).difference(wanted)}, ANOTHER_SPLIT)


def _joined(first: Match, second: Match) -> Match:
    """Return the first of a file's two matches, with all that either asks of it."""
    only = [match.members.only if match.members else () for match in (first, second)]
    members = first.members._replace(only=only[0] + only[1] if all(only) else ()) if first.members else None
    return first._replace(is_named=first.is_named or second.is_named, members=members)


def without(listing: Listing, taken: Mapping[str, Sequence[InputFile]]) -> Listing:
    """Leave out what other sources read. `taken` has their files, by identity.

    Of an archive or a workbook they may read only some members, and it then stays for the others.
    """
    files, identities, passed_over = [], [], dict(listing.passed_over)
    for file, identity in zip(listing.files, listing.identities, strict=True):
        others = taken.get(identity, ())
        if not all(other.members for other in others):
            if all(other.location != file.location for other in others):
                passed_over[shown_location(file.location)] = ANOTHER_NAME
            continue
        if rivals := tuple(other.members._replace(rivals=()) for other in others if other.members):
            members = file.members or MemberChoice()
            file = replace(file, members=members._replace(rivals=members.rivals + rivals))
        files.append(file)
        identities.append(identity)
    return Listing(files, dict(sorted(passed_over.items())), identities, listing.pinned)


def escape_bytes(pattern: str) -> str:
    """Write each byte that is not UTF-8 as [\\xNN], so that a recipe can hold it. A ? would match other files too."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"[{as_utf8_name(byte[0])}]", pattern)


def unescape_bytes(pattern: str) -> str:
    return re.sub(r"\[\\x([89a-f][0-9a-f])\]", lambda byte: os.fsdecode(bytes.fromhex(byte[1])), pattern)


def _names(roots: Sequence[str], files: Collection[Match]) -> dict[str, Match]:
    """Name files from the folder that all roots share. URLs that differ only in their query are numbered."""
    shared = os.path.commonprefix([root.rstrip("/") + "/" for root in roots])  # noqa: RUF071 (commonpath mangles URLs)
    start = shared.rfind("/") + 1
    names: dict[str, Match] = {}
    copies = Counter[str]()
    for match in files:
        plain = name = as_utf8_name(public_location(match.location)[start:])
        while name in names:
            copies[plain] += 1
            folder, slash, last = plain.rpartition("/")
            stem, dot, suffixes = last.partition(".")
            name = f"{folder}{slash}{stem} ({copies[plain] + 1}){dot}{suffixes}"
        names[name] = match
    return names
