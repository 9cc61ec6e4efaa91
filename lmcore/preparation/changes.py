"""What a build was made from, how that differs from the last one, and how many files it had to process."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from lmcore.base.redaction import public_url
from lmcore.base.settings import flatten
from lmcore.dataset.manifest import Manifest
from lmcore.documents.loading import LoadJob
from lmcore.preparation.files import evaluation_input
from lmcore.preparation.media_rows import reads_captions
from lmcore.preparation.selecting import Kept
from lmcore.recipe import Recipe
from lmcore.retrieval.settings import PIXEL_KEYS
from lmcore.sources.units import Unit
from lmcore.storage.cache import JobCache
from lmcore.storage.store import Stored
from lmcore.vision.media import MediaJob
from lmcore.vision.settings import VISION


class Inputs(Stored):
    settings: dict[str, object]  # by dotted key
    files: dict[str, dict[str, str]]  # source: name: checksum


class Change(Stored):
    change: Literal["new", "edited", "removed", "renamed", "set"]
    what: str
    detail: str = ""


class FileCounts(Stored):
    processed: int
    reused: int


class Growth(Stored):
    """What a source has gained since the last version. A loss is negative."""

    documents: int
    tokens: int


def growth_of(before: Manifest | None, now: Manifest) -> dict[str, Growth]:
    """Return the growth of each source whose size has changed."""

    def sizes(manifest: Manifest | None) -> dict[str, tuple[int, int]]:
        sources = manifest.by_source() if manifest else []
        return {name: (entry.kept, sum(file.tokens for file in files)) for name, entry, files in sources}

    old, new = sizes(before), sizes(now)
    pairs = {name: (old.get(name, (0, 0)), new.get(name, (0, 0))) for name in new | old}
    return {
        name: Growth(documents=after[0] - earlier[0], tokens=after[1] - earlier[1])
        for name, (earlier, after) in pairs.items()
        if earlier != after
    }


def dataset_settings(recipe: Recipe, exclude_defaults: bool = False) -> dict[str, Any]:
    """Return the settings that shape a version, as JSON. Paths count only through the files that they match."""
    paths = {"path", "exclude", "root"}
    settings = recipe.model_dump(
        mode="json",
        include={"sources", "bad_records", "clean", "split", "vision"},
        exclude={"sources": {"__all__": paths}, "vision": paths, "clean": {"decontaminate": paths}},
        exclude_defaults=exclude_defaults,
    )
    if recipe.has_pairs:
        settings["embedding"] = recipe.embedding.model_dump(
            include=PIXEL_KEYS, exclude_defaults=exclude_defaults
        )
    if "filters" in settings.get("clean", {}):
        settings["clean"]["filters"] = [filter.name for filter in recipe.clean.filters]
    return settings


def inputs_of(recipe: Recipe, kept: Kept) -> Inputs:
    found = kept.documents.files

    def checksums(source: str) -> dict[str, str]:
        return {name: fingerprint.checksum for name, fingerprint in found.fingerprints[source].items()}

    files = {name: checksums(name) for name in sorted(recipe.sources)}
    files |= {f"evaluate.{name}": checksums(evaluation_input(name)) for name in sorted(recipe.evaluate)}

    def media(source: str) -> dict[str, str]:
        # A file that a table names goes by its whole path, which would change if the folder moved.
        first = found.listings[source].files[0]
        root = public_url(first.location).removesuffix(first.name)
        return {file.name.removeprefix(root): checksum for file, checksum in kept.media.files[source].items()}

    if recipe.vision:
        for label, of_vision in (("tables", checksums(VISION)), ("media", media(VISION))):
            files[f"{label} (vision)" if label in files else label] = of_vision
    elif recipe.has_pairs:
        files |= {
            f"{name} (media)": media(name) for name in recipe.media_sources if found.listings[name].files
        }
    export = {"export": {"format": recipe.export.format if recipe.export else None}}
    return Inputs(settings=dict(flatten(dataset_settings(recipe) | export)), files=files)


def differences(before: Inputs | None, now: Inputs) -> list[Change]:
    if before is None:
        return []
    changes = [
        Change(change="set", what=key, detail=f"{before.settings[key]!r} to {value!r}")
        for key, value in now.settings.items()
        if before.settings.get(key, value) != value
    ]
    for source in dict.fromkeys([*now.files, *before.files]):
        changes += _file_changes(source, before.files.get(source, {}), now.files.get(source, {}))
    return changes


def _file_changes(source: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Change]:
    gone: dict[str, list[str]] = {}  # by checksum
    for name in sorted(old.keys() - new.keys()):
        gone.setdefault(old[name], []).append(name)
    for name, checksum in new.items():
        if name not in old and gone.get(checksum):
            yield Change(change="renamed", what=f"{source}: {name}", detail=f"was {gone[checksum].pop()}")
        elif old.get(name) != checksum:
            yield Change(change="edited" if name in old else "new", what=f"{source}: {name}")
    for names in gone.values():
        yield from (Change(change="removed", what=f"{source}: {name}") for name in names)


def count_files(units: Iterable[Unit]) -> int:
    return len({(unit.source, file.name) for unit in units for file in unit.files})


def processed_files(cache: JobCache, kept: Kept, encoded: Iterable[Unit]) -> int:
    """Count the input files that were loaded or decoded in this build, or are in the units that it encoded."""
    loaded = [job.unit for job in cache.jobs_run_of(LoadJob)]
    # Encoding a folder's samples again is no work on each of its captions.
    encoded = [unit for unit in encoded if not reads_captions(unit)]
    decoded = {item.checksum for job in cache.jobs_run_of(MediaJob) for item in job.items}
    media_files = sum(checksum in decoded for checksum in kept.media.checksums.values())
    return count_files([*loaded, *encoded]) + media_files
