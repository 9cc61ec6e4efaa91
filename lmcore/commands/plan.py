"""`lmcore plan`: what a run would redo and why, from a dry run of the stages. It writes nothing."""

from collections import Counter
from collections.abc import Sequence

from lmcore.base.errors import InputError
from lmcore.cleaning.filtering import FilterJob
from lmcore.cleaning.leaks import IndexJob
from lmcore.cleaning.merging import MergeJob
from lmcore.cleaning.minhash import MinHashJob
from lmcore.cleaning.settings import CleanSettings
from lmcore.commands.prepare import Unpublished, make_shards
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import Manifest, health_of
from lmcore.documents.loading import LoadJob
from lmcore.evaluation.promoting import is_undecided
from lmcore.export.writing import is_current
from lmcore.preparation.build import Build, dry_build
from lmcore.preparation.changes import (
    Change,
    FileCounts,
    Inputs,
    count_files,
    differences,
    inputs_of,
    processed_files,
)
from lmcore.preparation.media_rows import MediaRowsJob
from lmcore.recipe import Recipe
from lmcore.runs.choosing import next_run
from lmcore.runs.results import Forecast
from lmcore.runs.run import Run
from lmcore.sources.readers.compression import COMPRESSED_NAME
from lmcore.sources.units import Unit
from lmcore.storage import layout
from lmcore.storage.store import Store, Stored
from lmcore.tokenizer.settings import DEFAULT_BPE_SIZE
from lmcore.training.corpus import Corpus
from lmcore.training.identity import shaping_settings
from lmcore.vision.media import MediaItem, MediaJob
from lmcore.vision.settings import TOKEN_SIDE, VisionSettings

# Rough sizes for each byte of text: compressed in its file, in the cache of documents, as ids, and exported.
COMPRESSED, CACHED, TOKENIZED, EXPORTED = 1 / 3, 0.5, 0.45, 0.8
BYTES_PER_TOKEN, CHARACTERS = 3.5, 256  # until there is a vocabulary
PIXEL_BYTES_PER_FILE_BYTE = 20
PIXEL_SETTINGS = ("vision.max_pixels", "vision.size")
CLEANING_JOBS = (IndexJob, FilterJob, MinHashJob, MergeJob)


class Plan(Stored):
    up_to_date: bool
    reasons: list[str]
    changes: list[Change]
    stages: dict[str, int]  # how many files each would work on, or else how many jobs it would run
    files: FileCounts
    disk_bytes: int
    free_bytes: int | None
    training: str
    forecast: Forecast | None  # if a run is due, and the recipe has settings for it
    obstacle: str | None  # why that run would be refused


def plan(recipe: Recipe, rebuild_vocab: bool = False) -> Plan:
    recipe.check_extras()
    build = dry_build(recipe, rebuild_vocab)
    unpublished = make_shards(build)
    to_load = [job.unit for job in build.cache.jobs_run_of(LoadJob)]
    to_encode = list({unit.key: unit for unit in to_load + _not_encoded(unpublished)}.values())
    text_to_load, text_to_encode = (
        [u for u in units if u.source in recipe.sources] for units in (to_load, to_encode)
    )
    to_clean = [job.unit for job in build.cache.jobs_run if isinstance(job, FilterJob | MinHashJob)]
    stages = {
        "load documents": count_files(text_to_load),
        "clean": count_files(to_clean + text_to_load) if recipe.clean != CleanSettings() else 0,
        "build vocabulary": 0 if build.vocabulary else 1,
        "tokenize": count_files(text_to_encode),
    }
    to_cache = [job.unit for job in build.cache.jobs_run_of(LoadJob) if job.stores_text]
    disk = CACHED * _text_bytes([unit for unit in to_cache if unit.source in recipe.sources])
    disk += TOKENIZED * _text_bytes(text_to_encode)
    processed = processed_files(build.cache, unpublished.kept, to_encode)

    inputs, before = inputs_of(recipe, unpublished.kept), build.store.load_record(layout.LAST_INPUTS, Inputs)
    tables = build.cache.jobs_run_of(MediaRowsJob)
    unfiltered = any(job.part.has_samples for job in build.cache.jobs_run_of(FilterJob))
    # Until tables are loaded and filtered, the media that they name are unknown.
    if before and (unfiltered or any(job.unit.files for job in tables)):
        for label in ("media", *(f"{name} (media)" for name in recipe.sources)):
            inputs.files[label] = before.files.get(label, {}) | inputs.files.get(label, {})
    changes = differences(before, inputs)
    if recipe.vision:
        items = [item for job in build.cache.jobs_run_of(MediaJob) for item in job.items]
        unseen = 0  # media that changed tables named before, and so most likely still do
        if any(change.what in PIXEL_SETTINGS for change in changes):
            unseen = max(0, len(inputs.files["media"]) - len(unpublished.kept.media.checksums))
        stages["load samples"] = count_files(job.unit for job in tables)
        stages["decode media"] = len(items) + unseen
        stages["make vision inputs"] = len(to_encode) - len(text_to_encode)
        processed += unseen
        disk += sum(job.size for job in tables) + sum(_pixel_bytes(item, recipe.vision) for item in items)
        disk += unseen * _picture_bytes(recipe.vision)
    # Any other stage is listed by its jobs.
    others = Counter(
        job.name for job in build.cache.jobs_run if not isinstance(job, (*CLEANING_JOBS, LoadJob))
    )
    stages |= {name: count for name, count in others.items() if name not in stages}

    has_work = any(stages.values())
    reasons = _reasons(build, rebuild_vocab, unexplained=has_work and not changes)
    if recipe.export:
        is_stale = build.previous is not None and not is_current(build.previous.id, recipe.export)
        if is_stale and not (changes or has_work or reasons):
            reasons.append("the export is missing, damaged or of another version")
        if changes or has_work or is_stale or not build.previous:
            stages["export"] = 1
            if is_stale or recipe.export.format == "bin":  # so all of it is written
                text_to_encode += [
                    u for u, _ in unpublished.kept.documents.units if u.source in recipe.sources
                ]
            disk += EXPORTED * _text_bytes(text_to_encode)
    up_to_date = not (any(stages.values()) or changes or reasons)
    run = None
    if up_to_date and build.previous:
        run = next_run(build.store, build.previous.id, shaping_settings(recipe))
    forecast = obstacle = None
    # Loading torch takes seconds, which a recipe that only prepares data should not pay.
    if {"model", "train"} & recipe.model_fields_set and not (run and run.record.outcome):
        try:
            forecast = _forecast(build, unpublished, run)
        except InputError as error:
            obstacle = str(error)
    return Plan(
        up_to_date=up_to_date,
        reasons=reasons,
        changes=changes,
        stages=stages,
        files=FileCounts(
            processed=processed, reused=max(0, sum(map(len, inputs.files.values())) - processed)
        ),
        disk_bytes=round(disk),
        free_bytes=build.store.free_bytes(),
        training=_training(recipe, run) if run else "a new run, if the dataset changes",
        forecast=forecast,
        obstacle=obstacle,
    )


def _forecast(build: Build, unpublished: Unpublished, run: Run | None) -> Forecast | None:
    """`run` is None if the dataset has yet to be prepared. The size of text is then guessed from its files."""
    from lmcore.training.forecasting import forecast

    recipe, previous = build.recipe, build.previous
    if run:
        return forecast(recipe, Corpus.of(Dataset.open(recipe.output, run.record.dataset).manifest), run)
    if recipe.vision or any(source.kind != "text" for source in recipe.sources.values()):
        return forecast(recipe, Corpus.of(previous), None) if previous else None
    units = [job.unit for job in build.cache.jobs_run_of(LoadJob)]
    units += [unit for unit, _ in unpublished.kept.documents.units]
    vocab_size, bytes_per_token = recipe.tokenizer.vocab_size or DEFAULT_BPE_SIZE, BYTES_PER_TOKEN
    if recipe.tokenizer.type == "char":
        vocab_size, bytes_per_token = recipe.tokenizer.vocab_size or CHARACTERS, 1
    if build.vocabulary:
        vocab_size = build.vocabulary.size
    if previous and previous.vocabulary == build.vocabulary and (health := health_of(previous.tokens)):
        bytes_per_token = health.bytes_per_token
    tokens = _text_bytes(units) / bytes_per_token * (1 - recipe.split.validation)
    return forecast(recipe, Corpus(vocab_size, round(tokens)), None)


def _not_encoded(unpublished: Unpublished) -> list[Unit]:
    """Return the loaded units that have a part with no cached shard, whichever stage that part is waiting for."""
    shards = Counter(encoded.selection.unit.key for encoded in unpublished.shards + unpublished.samples)
    return [unit for unit, loaded in unpublished.kept.documents.units if shards[unit.key] < len(loaded.parts)]


def _text_bytes(units: Sequence[Unit]) -> float:
    total = 0.0
    for unit in {unit.key: unit for unit in units}.values():
        name = unit.files[0].name
        total += (
            unit.size / COMPRESSED if COMPRESSED_NAME.search(name) or name.endswith(".parquet") else unit.size
        )
    return total


def _picture_bytes(settings: VisionSettings) -> int:
    return 3 * (settings.size**2 if settings.size else settings.max_pixels)


def _pixel_bytes(item: MediaItem, settings: VisionSettings) -> int:
    if item.kind == "image" and settings.size:
        return _picture_bytes(settings)
    limit = _picture_bytes(settings) if item.kind == "image" else 3 * 2 * settings.max_length * TOKEN_SIDE**2
    return min(limit, PIXEL_BYTES_PER_FILE_BYTE * item.size)


def _reasons(build: Build, rebuild_vocab: bool, unexplained: bool) -> list[str]:
    """Return the causes of work that are not changes to files or settings."""
    previous = build.previous
    if not previous:
        was_published = build.store.names(layout.VERSIONS)
        return ["the current manifest is damaged or missing" if was_published else "nothing is published yet"]
    reasons = []
    if not build.vocabulary or build.vocabulary.fingerprint != previous.vocabulary.fingerprint:
        reasons.append(
            "--rebuild-vocab was given" if rebuild_vocab else "the tokenizer's settings or files changed"
        )
    elif unexplained and previous.is_from_first_release:
        reasons.append("an earlier lmcore made the current version")
    elif unexplained:
        reasons.append("some of the cache is damaged or missing, or lmcore was upgraded")
    if name := _first_damaged_file(build.store, previous):
        reasons.append(f"{name} is damaged or missing")
    return reasons


def _first_damaged_file(store: Store, manifest: Manifest) -> str | None:
    for file in manifest.files:
        name = manifest.locations.get(file.path, f"{layout.CURRENT}/{file.path}")
        try:
            if store.size(name) != file.bytes:
                return name
        except FileNotFoundError:
            return name
    return None


def _training(recipe: Recipe, run: Run) -> str:
    if run.finished and is_undecided(recipe, run):
        return f"none; run {run.record.id} is finished, and has yet to be decided on"
    if run.record.outcome and (run.finished or (run.record.freed and not is_undecided(recipe, run))):
        return f"none; run {run.record.id} is finished"
    if steps := run.checkpoints():
        return f"run {run.record.id} resumes from step {steps[-1]:,}"
    return "a new run"
