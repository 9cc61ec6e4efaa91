"""The files of a recipe's inputs, with each file in one source."""

import re
from collections.abc import Iterable
from dataclasses import replace

from lmcore.base.errors import InputError
from lmcore.recipe import Recipe
from lmcore.sources.files import InputFile, Listing
from lmcore.sources.kinds import is_container, suffix_of
from lmcore.sources.listing import list_files, without
from lmcore.sources.patterns import MemberChoice
from lmcore.sources.readers import file_format
from lmcore.sources.readers.fields import fold
from lmcore.sources.readers.records import Request
from lmcore.sources.registry import READERS, reader_for_suffix
from lmcore.sources.settings import EvaluationSet, FileSettings, Source, Split
from lmcore.vision.settings import VisionSettings

Taken = dict[str, list[InputFile]]  # the files that sources read, by identity


def list_input(recipe: Recipe, key: str) -> Listing:
    """List the files of one of `recipe.inputs`."""
    settings = recipe.inputs[key]
    try:
        never, base = [recipe.output, str(recipe.file)], str(recipe.file.parent)
        with_media = key == "vision" or (isinstance(settings, Source) and settings.kind == "pairs")
        return list_files(settings.path, never, settings.exclude, with_media, base, _split_for(settings))
    except InputError as error:
        raise InputError(f"{key}.path: {error}") from None


def _split_for(settings: FileSettings) -> Split | None:
    """Return the split that an input takes of a dataset on the hub, or None for all."""
    if isinstance(settings, Source):
        return settings.split or "train"
    if isinstance(settings, EvaluationSet):
        return "validation"
    return "train" if isinstance(settings, VisionSettings) else None


def list_sources(recipe: Recipe) -> dict[str, Listing]:
    """List each source. A file that several match goes to one that validates, else to the narrowest.

    Sources that take different fields from a file all read it, unless one of them holds those records out.
    No source reads a file of an evaluation set. The members of an archive are shared out in the same way.
    """
    listings = {name: list_input(recipe, f"sources.{name}") for name in sorted(recipe.sources)}
    fixed: Taken = {}
    for name in recipe.evaluate:
        _take(fixed, list_input(recipe, f"evaluate.{name}"))
    for name, listing in listings.items():
        listings[name] = without(listing, fixed) if fixed else listing
        if not listings[name].files:
            raise InputError(
                f"sources.{name} has no file of its own: all are in `evaluate`. Narrow the paths."
            )
    if len(listings) < 2:
        return listings

    def precedence(name: str) -> tuple[bool, bool, int, int, bool]:
        source, files = recipe.sources[name], listings[name].files
        return source.split != "validation", not source.split, len(files), -_depth(files), not source.weight

    held_out: dict[str, Taken] = {}  # by where in them the records are
    taken: dict[object, Taken] = {}  # by what is read from them
    for name in sorted(listings, key=precedence):
        source = recipe.sources[name]
        record_path = source.records or source.text[0].rpartition(".")[0]
        same_fields = taken.setdefault(
            (source.kind, *source.columns.values(), *map(fold, source.text), source.records), {}
        )
        listing = without(listings[name], same_fields)
        listing = without(listing, _loose_files(listing, recipe.request_for(name), taken.values()))
        for other_record_path, files in held_out.items():
            # One JSON file may have its training records under one key, and its held-out ones under another.
            other_records = record_path and other_record_path and record_path != other_record_path
            if source.split != "validation" and not other_records:
                listing = without(listing, files)
        if source.weight and not listing.files:
            raise InputError(
                f"sources.{name} has a weight, but other sources read all of its files. Narrow their paths, "
                "or give them `exclude`."
            )
        _take(same_fields, listing)
        if source.split == "validation":
            _take(held_out.setdefault(record_path, {}), listing)
        listings[name] = listing

    # What one source excludes and another reads is not passed over.
    read = {file.location for listing in listings.values() for file in listing.files}
    for folder in {location.rpartition("/")[0] for location in read}:
        read.update(folder[: slash.start()] for slash in re.finditer("/|$", folder))
    read.update(
        path
        for name, source in recipe.sources.items()
        for path in source.path
        if path not in listings[name].passed_over
    )
    return {
        name: replace(
            listing, passed_over={path: why for path, why in listing.passed_over.items() if path not in read}
        )
        for name, listing in listings.items()
    }


def _take(taken: Taken, listing: Listing) -> None:
    for identity, file in zip(listing.identities, listing.files, strict=True):
        taken.setdefault(identity, []).append(file)


def _depth(files: Iterable[InputFile]) -> int:
    """Return how far a source's paths lead into archives, which stands for how few members they match."""
    paths = [path for file in files if file.members for path in file.members.only]
    return min((len(path.replace("*", "")) + 1 for path in paths), default=0)


def _loose_files(listing: Listing, request: Request, all_taken: Iterable[Taken]) -> Taken:
    """Return those of the taken files that have no fields, and so read the same whatever `text` says."""
    found: Taken = {}
    for taken in all_taken:
        for identity, file in zip(listing.identities, listing.files, strict=True):
            others = taken.get(identity, [])
            if others and is_container(file.name):
                choices = ((other.members or MemberChoice())._replace(only_loose=True) for other in others)
                found.setdefault(identity, []).extend(replace(file, members=choice) for choice in choices)
            elif others:
                reader = reader_for_suffix(suffix_of(file.name)) or READERS.get(file_format(file, request)[0])
                if reader and reader.is_loose:
                    found.setdefault(identity, []).extend(others)
    return found
