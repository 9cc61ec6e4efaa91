"""The files of a recipe's inputs, with each file in one source."""

from dataclasses import replace

from lmcore.documents.files import Listing
from lmcore.documents.listing import list_files, without
from lmcore.errors import InputError
from lmcore.recipe import Recipe


def list_input(recipe: Recipe, key: str) -> Listing:
    """`key` is one of `recipe.inputs`."""
    settings = recipe.inputs[key]
    try:
        return list_files(settings.path, [recipe.output, str(recipe.file)], settings.exclude, key == "vision")
    except InputError as error:
        raise InputError(f"{key}.path: {error}") from None


def list_sources(recipe: Recipe) -> dict[str, Listing]:
    """List each source. A file that several match goes to one that validates, else to the narrowest.

    Sources that take different fields from a file all read it, unless one of them holds it out.
    """
    listings = {name: list_input(recipe, f"sources.{name}") for name in sorted(recipe.sources)}
    if len(listings) < 2:
        return listings

    def precedence(name: str) -> tuple[bool, bool, int, bool]:
        source = recipe.sources[name]
        return source.split != "validation", not source.split, len(listings[name].files), not source.weight

    held_out: dict[str, str] = {}
    taken: dict[object, dict[str, str]] = {}  # by what is read from them
    for name in sorted(listings, key=precedence):
        source = recipe.sources[name]
        same_fields = taken.setdefault((source.text, source.records), {})
        listing = without(listings[name], same_fields)
        if source.split != "validation":
            listing = without(listing, held_out)
        if source.weight and not listing.files:
            raise InputError(
                f"sources.{name} has a weight, but other sources read all of its files. Narrow their paths, "
                "or give them `exclude`."
            )
        for identity, file in zip(listing.identities, listing.files, strict=True):
            same_fields[identity] = file.location
            if source.split == "validation":
                held_out[identity] = file.location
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
        name: replace(listing, passed_over=[path for path in listing.passed_over if path not in read])
        for name, listing in listings.items()
    }
