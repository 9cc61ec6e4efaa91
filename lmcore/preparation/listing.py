"""The files of a recipe's inputs, with each file in one source."""

from collections.abc import Iterable
from dataclasses import replace

from lmcore.base.errors import InputError
from lmcore.recipe import Recipe
from lmcore.sources.files import Listing
from lmcore.sources.kinds import suffix_of
from lmcore.sources.listing import list_files, without, without_members
from lmcore.sources.readers import file_format
from lmcore.sources.readers.fields import fold
from lmcore.sources.readers.records import Request
from lmcore.sources.registry import READERS, reader_for_suffix
from lmcore.sources.settings import EvaluationSet, FileSettings, Source, Split
from lmcore.vision.settings import VisionSettings


def list_input(recipe: Recipe, key: str) -> Listing:
    """List the files of one of `recipe.inputs`."""
    settings = recipe.inputs[key]
    try:
        never, base = [recipe.output, str(recipe.file)], str(recipe.file.parent)
        return list_files(settings.path, never, settings.exclude, key == "vision", base, _split_for(settings))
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
    No source reads a file of an evaluation set.
    """
    listings = {name: list_input(recipe, f"sources.{name}") for name in sorted(recipe.sources)}
    sets = [list_input(recipe, f"evaluate.{name}") for name in recipe.evaluate]
    listings = {
        name: without_members(listing, [*listings.values(), *sets]) for name, listing in listings.items()
    }
    for listing in sets:
        fixed = dict(zip(listing.identities, (file.location for file in listing.files), strict=True))
        listings = {name: without(listing, fixed) for name, listing in listings.items()}
    for name, listing in listings.items():
        if not listing.files:
            raise InputError(
                f"sources.{name} has no file of its own: all are in `evaluate`. Narrow the paths."
            )
    if len(listings) < 2:
        return listings

    def precedence(name: str) -> tuple[bool, bool, int, bool]:
        source = recipe.sources[name]
        return source.split != "validation", not source.split, len(listings[name].files), not source.weight

    held_out: dict[str, dict[str, str]] = {}  # by where in them the records are
    taken: dict[object, dict[str, str]] = {}  # by what is read from them
    for name in sorted(listings, key=precedence):
        source = recipe.sources[name]
        record_path = source.records or source.text[0].rpartition(".")[0]
        same_fields = taken.setdefault((tuple(map(fold, source.text)), source.records), {})
        listing = without(listings[name], same_fields)
        listing = without(listing, _plain_text(listing, recipe.request_for(name), taken.values()))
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
        for identity, file in zip(listing.identities, listing.files, strict=True):
            same_fields[identity] = file.location
            if source.split == "validation":
                held_out.setdefault(record_path, {})[identity] = file.location
        listings[name] = listing

    # What one source excludes and another reads is not passed over.
    read = {location for files in taken.values() for location in files.values()}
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


def _plain_text(listing: Listing, request: Request, taken: Iterable[dict[str, str]]) -> dict[str, str]:
    """Return those of the taken files that have no fields, and so read the same whatever `text` says."""
    found = {}
    for locations in taken:
        for identity, file in zip(listing.identities, listing.files, strict=True):
            if identity not in locations:
                continue
            reader = reader_for_suffix(suffix_of(file.name)) or READERS.get(file_format(file, request)[0])
            if reader and reader.is_loose:
                found[identity] = locations[identity]
    return found
