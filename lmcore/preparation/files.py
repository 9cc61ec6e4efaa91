"""The first stage: list every input's files, and fingerprint those that have changed."""

from collections.abc import Mapping
from dataclasses import dataclass

from lmcore.preparation.build import Build
from lmcore.preparation.listing import list_input, list_sources
from lmcore.sources.files import Listing
from lmcore.sources.fingerprints import FileGroup, Fingerprint, fingerprint
from lmcore.storage import layout
from lmcore.vision.locating import FilesByRole, sort_files
from lmcore.vision.settings import VISION

DECONTAMINATE = "\0decontaminate"  # a name that no source can have by accident


def evaluation_input(name: str) -> str:
    return f"\0evaluate.{name}"


@dataclass(frozen=True)
class Files:
    listings: Mapping[str, Listing]  # by source, DECONTAMINATE and `evaluation_input`
    # By the same names, and then by file. Of a source with media, only tables and captions are here.
    fingerprints: Mapping[str, Mapping[str, Fingerprint]]
    by_role: Mapping[str, FilesByRole]  # for each of `recipe.media_sources`


def find_files(build: Build) -> Files:
    recipe = build.recipe
    listings = list_sources(recipe)
    groups = {name: FileGroup(listing.files, recipe.request_for(name)) for name, listing in listings.items()}
    for name in recipe.evaluate:
        listings[evaluation_input(name)] = listing = list_input(recipe, f"evaluate.{name}")
        groups[evaluation_input(name)] = FileGroup(listing.files)
    if recipe.clean.decontaminate:
        listings[DECONTAMINATE] = list_input(recipe, "clean.decontaminate")
        groups[DECONTAMINATE] = FileGroup(listings[DECONTAMINATE].files)
    if recipe.vision:
        listings[VISION] = list_input(recipe, "vision")
    by_role = {name: sort_files(listings[name]) for name in recipe.media_sources}
    for name, (tables, loose, _) in by_role.items():
        groups[name] = FileGroup([*tables, *dict.fromkeys(caption for _, caption in loose if caption)])
    build.cache.check_files()
    return Files(listings, fingerprint(build.cache, layout.FINGERPRINTS, groups), by_role)
