"""The last stages: publish the new version, and bring the recipe's export up to it."""

from collections.abc import Sequence
from itertools import islice

from lmcore.base.errors import DamagedError
from lmcore.chat.keys import LOSS_FLAGS
from lmcore.chat.rows import names_for
from lmcore.chat.turns import COLUMNS
from lmcore.dataset import versions
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.dropped import drop_reasons, dropped_examples
from lmcore.dataset.manifest import Manifest, Vocabulary
from lmcore.dataset.summary import DatasetSummary, summarize
from lmcore.export.writing import ExportResult, keep_current
from lmcore.preparation import retention
from lmcore.preparation.assembly import assemble
from lmcore.preparation.build import Build
from lmcore.preparation.cataloguing import save_catalog
from lmcore.preparation.changes import (
    Change,
    FileCounts,
    Growth,
    Inputs,
    differences,
    growth_of,
    inputs_of,
    processed_files,
)
from lmcore.preparation.documents import Documents
from lmcore.preparation.guard import guard
from lmcore.preparation.ownership import take_ownership
from lmcore.preparation.selecting import Kept
from lmcore.preparation.shards import Encoded, ShardJob
from lmcore.preparation.tables import columns_of
from lmcore.recipe import Recipe
from lmcore.sources.extraction.failures import CAUSES, NO_MAIN_TEXT
from lmcore.sources.files import shown_location
from lmcore.sources.readers.fields import fold
from lmcore.sources.walking import public_location
from lmcore.storage import layout
from lmcore.storage.store import Stored
from lmcore.vision.settings import VISION
from lmcore.vision.webdataset import IN_NO_SAMPLE

MAX_LISTED = 100


class UsedDataset(DatasetSummary):
    files: FileCounts


class Unread(Stored):
    """A document that gave no text, such as a scan."""

    path: str
    reason: str


class Published(UsedDataset):
    path: str
    changed: bool
    previous: str | None  # the version that was current
    growth: dict[str, Growth]
    rejected: str | None  # the version that the sources give, if it was rolled back and so is not published
    changes: list[Change]
    short_evaluation_items: int
    nothing_removed_because: str | None
    missing_fields: dict[str, list[str]]
    unused_columns: list[str]
    passed_over: list[str]
    passed_over_because: dict[str, str]
    unread: list[Unread]  # the first few


def publish_dataset(
    build: Build,
    kept: Kept,
    vocabulary: Vocabulary,
    shards: Sequence[Encoded],
    samples: Sequence[Encoded],
    max_loss: float | None = None,
) -> Published:
    """Make the new version current, unless it was rolled back, or a source has lost more than `max_loss`."""
    store, recipe = build.store, build.recipe
    manifest, cached = assemble(build, kept, vocabulary, shards, samples)
    inputs = inputs_of(recipe, kept)
    changes = differences(store.load_record(layout.LAST_INPUTS, Inputs), inputs)
    is_rejected = versions.is_rejected(store, manifest.id)
    if max_loss is not None and not is_rejected and versions.current_id(store) not in (None, manifest.id):
        guard(build, manifest, changes, max_loss)
    retention.note_used_keys(build, manifest.id)
    save_catalog(store, manifest, kept, [*shards, *samples])
    take_ownership(store, recipe)
    versions.add(store, manifest, cached)
    rejected = nothing_removed_because = None
    if is_rejected:
        rejected, manifest = manifest.id, Dataset.open(recipe.output).manifest
    else:
        versions.switch_to(store, manifest.id, build.revision)
        store.remove(layout.ACCEPTED)
        try:
            retention.remove(store, retention.find_garbage(store, recipe.keep_versions))
        except DamagedError as error:  # the new version is good all the same
            nothing_removed_because = str(error)
    store.save_record(layout.LAST_INPUTS, inputs)
    build.cache.integrity.save()
    passed_over = _passed_over(recipe, kept)
    return Published(
        **dict(summarize(manifest)),
        files=_file_counts(build, kept, manifest),
        path=store.path(layout.CURRENT),
        changed=not build.previous or build.previous.id != manifest.id,
        previous=build.previous.id if build.previous else None,
        growth=growth_of(build.previous, manifest),
        rejected=rejected,
        changes=changes[:MAX_LISTED],
        short_evaluation_items=kept.filtered.short_evaluation_items,
        nothing_removed_because=nothing_removed_because,
        missing_fields=_missing_fields(kept.documents),
        unused_columns=_unused_columns(recipe, kept.documents),
        passed_over=list(passed_over),
        passed_over_because=passed_over,
        unread=_unread(recipe, manifest),
    )


def add_trial_version(
    build: Build, kept: Kept, vocabulary: Vocabulary, shards: Sequence[Encoded], samples: Sequence[Encoded]
) -> UsedDataset:
    """Store the new version for a sweep to train on. The current one stays."""
    manifest, cached = assemble(build, kept, vocabulary, shards, samples)
    retention.note_used_keys(build, manifest.id)
    save_catalog(build.store, manifest, kept, [*shards, *samples])
    versions.add_trial(build.store, manifest, cached)
    build.cache.integrity.save()
    return UsedDataset(**dict(summarize(manifest)), files=_file_counts(build, kept, manifest))


def export_dataset(build: Build, dataset: Published) -> ExportResult | None:
    recipe = build.recipe
    if not recipe.export:
        return None
    version = Dataset.open(recipe.output, dataset.id)
    return keep_current(
        version, recipe.export, recipe.output, recipe.keep_versions, versions.pins(build.store)
    )


def _file_counts(build: Build, kept: Kept, manifest: Manifest) -> FileCounts:
    encoded = [job.selection.unit for job in build.cache.jobs_run if isinstance(job, ShardJob)]
    processed = processed_files(build.cache, kept, encoded)
    return FileCounts(processed=processed, reused=max(0, manifest.input_files - processed))


def _missing_fields(documents: Documents) -> dict[str, list[str]]:
    """Return, for each field of `text`, the files in which no record has it. It may go by another name there."""
    is_missing: dict[tuple[str, str], bool] = {}
    for unit, loaded in documents.units:
        for name, fields in loaded.absent.items():
            for field, message in fields.items():
                pair = field, f"{unit.source}: {name}"
                is_missing[pair] = is_missing.get(pair, True) and bool(message)  # a file may be several units
    missing: dict[str, list[str]] = {}
    for (field, file), in_no_record in is_missing.items():
        if in_no_record:
            missing.setdefault(field, []).append(file)
    return missing


def _unused_columns(recipe: Recipe, documents: Documents) -> list[str]:
    if recipe.has_pairs:
        return list(dict.fromkeys(column for _, table in documents.units for column in table.unused_keys))
    if not recipe.vision:
        return []
    names = [name for role in COLUMNS for name in names_for(role, recipe.vision.columns)]
    if recipe.vision.filters:
        names += recipe.clean.metadata_fields
    used = {fold(name.partition(".")[0]) for name in names} | LOSS_FLAGS
    tables = documents.of(VISION)
    message_keys = dict.fromkeys(key for table in tables for key in table.unused_keys)
    return [column for column in columns_of(tables) if fold(column) not in used] + list(message_keys)


def _unread(recipe: Recipe, manifest: Manifest) -> list[Unread]:
    reasons = [reason for reason in (*CAUSES, NO_MAIN_TEXT) if drop_reasons(manifest)[reason]]
    if not reasons:
        return []
    dataset = Dataset.open(recipe.output, manifest.id)
    files = dict.fromkeys(
        (one.path, reason) for reason in reasons for one in dropped_examples(dataset, reason)
    )
    return [Unread(path=path, reason=reason) for path, reason in islice(files, MAX_LISTED)]


def _passed_over(recipe: Recipe, kept: Kept) -> dict[str, str]:
    """Return why each file was passed over, whether its name or only its content showed that it should be."""
    listings = kept.documents.files.listings
    reasons = {path: why for name in recipe.all_sources for path, why in listings[name].passed_over.items()}
    read_elsewhere = tuple(f"{path}/" for source in recipe.sources.values() for path in source.path)
    for unit, loaded in kept.documents.units:
        for name, why in loaded.passed_over.items():
            first = unit.files[0]
            path = shown_location(public_location(first.location)).removesuffix(first.name) + name
            if f"{path}/" not in read_elsewhere:
                reasons[path] = why
    named = {file.stamp for file in kept.media.checksums}
    for found in kept.documents.files.by_role.values():
        reasons |= {
            shown_location(file.location): IN_NO_SAMPLE for file in found.unused if file.stamp not in named
        }
    return reasons
