"""What a run would redo, why, and the disk that it would take. It reads changed files, and writes nothing."""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from lmcore.cleaning.settings import CleanSettings
from lmcore.dataset.versions import CURRENT
from lmcore.dataset.vocabulary import check_not_outgrown
from lmcore.export.writing import is_current
from lmcore.preparation.build import Build
from lmcore.preparation.changes import LAST_INPUTS, Inputs, differences
from lmcore.recipe import Recipe
from lmcore.runs.run import Run
from lmcore.sources.files import InputFile
from lmcore.sources.fingerprints import FingerprintJob, fingerprint_files
from lmcore.sources.readers.archives import COMPRESSED_NAME
from lmcore.sources.units import Unit
from lmcore.training.identity import shaping_settings
from lmcore.vision.settings import TOKEN_SIDE

# Rough sizes, for each byte of text: as it is packed in its file, in the cache of documents, as ids, and exported.
PACKED, CACHED, TOKENIZED, EXPORTED = 1 / 3, 0.5, 0.45, 0.8
PIXEL_BYTES_A_FILE_BYTE = 20
PIXEL_SETTINGS = ("vision.max_pixels", "vision.size")


def plan(recipe: Recipe, rebuild_vocab: bool = False) -> dict[str, Any]:
    recipe.check_extras()
    build = Build(recipe, rebuild_vocab)
    _fingerprint(build, build.fingerprint_jobs())
    text, stages = build.text, {}

    to_load = [job.unit for job in text.load_jobs()]
    # What is not cleaned yet is taken to need tokenizing. Its effect on other files' duplicates cannot be known.
    cleaning, parts = build.cleaning, text.parts
    cleaning.index_jobs()
    pending = {job.part.file.path for job in cleaning.filter_jobs(parts)}
    unsigned = {
        job.part.content
        for job in cleaning.sign_jobs([one for one in parts if one.part.file.path not in pending])
    }
    waits = [
        one.part.file.path in pending or cleaning.after_filters(one.part).content in unsigned for one in parts
    ]
    to_clean = [one.unit for one, waiting in zip(parts, waits, strict=True) if waiting]
    ready = [one for one, waiting in zip(parts, waits, strict=True) if not waiting]
    vision_stages, unread_tables, vision_disk = _plan_media(build) if recipe.vision else ({}, 0, 0)
    all_decoded = not (unread_tables or vision_stages.get("decode media"))
    cleaning.merge_jobs(ready, build.vision.selections if all_decoded else ())
    text.select(cleaning.cleaned(ready))
    selections = text.selections
    stale = [job.selection for job in text.shard_jobs(build.vocabulary)] if build.vocabulary else selections
    to_tokenize = to_load + to_clean + list(map(text.unit_of, stale))
    to_tokenize = list({unit.key: unit for unit in to_tokenize}.values())
    if build.vocabulary and not to_load:
        check_not_outgrown(build.vocabulary, recipe.tokenizer, selections)
    stages["load documents"] = _files_of(to_load)
    stages["clean"] = _files_of(to_clean + to_load) if recipe.clean != CleanSettings() else 0
    stages["build vocabulary"] = int(not build.vocabulary)
    stages["tokenize"] = processed = _files_of(to_tokenize)
    disk = CACHED * sum(map(_text_bytes, to_load)) + TOKENIZED * sum(map(_text_bytes, to_tokenize))

    media: Sequence[InputFile] = []
    if recipe.vision:
        media = build.vision.media_files
        stages |= vision_stages
        if all_decoded and build.vocabulary:
            stages["make vision inputs"] = len(build.sample_jobs())
        else:
            stages["make vision inputs"] = unread_tables or len(build.vision.tables)
        processed += stages["load samples"] + stages["decode media"]
        disk += vision_disk

    inputs, before = build.inputs(media), build.store.load_record(LAST_INPUTS, Inputs)
    if stages.get("load samples") and before:  # which media the changed tables name is not known yet
        inputs.files["media"] = before.files.get("media", {}) | inputs.files.get("media", {})
    changes = differences(before, inputs)
    if recipe.vision and any(change["what"] in PIXEL_SETTINGS for change in changes):
        unseen = max(0, len(inputs.files["media"]) - len(media))  # named before, so most likely still
        stages["decode media"] += unseen
        processed += unseen
        disk += unseen * 3 * (recipe.vision.size**2 if recipe.vision.size else recipe.vision.max_pixels)
    reasons = _reasons(build, rebuild_vocab, unexplained=any(stages.values()) and not changes)
    if recipe.export and (
        changes
        or any(stages.values())
        or not build.previous
        or not is_current(build.previous.id, recipe.export)
    ):
        if not (changes or any(stages.values()) or reasons):
            reasons.append("the export is missing, damaged or of another version")
        stages["export"] = 1
        whole = build.previous and not is_current(build.previous.id, recipe.export)
        disk += EXPORTED * (
            sum(map(_text_bytes, text.units if whole or recipe.export.format == "bin" else to_tokenize))
        )
    up_to_date = not (any(stages.values()) or changes or reasons)
    files = sum(map(len, inputs.files.values()))
    return {
        "up_to_date": up_to_date,
        "reasons": reasons,
        "changes": changes,
        "stages": stages,
        "files": {"processed": processed, "reused": max(0, files - processed)},
        "disk_bytes": round(disk),
        "free_bytes": _free_bytes(build.store.root) if build.store.is_local else None,
        "training": _training(build) if up_to_date else "a new run, if the dataset changes",
    }


def _fingerprint(build: Build, jobs: list[FingerprintJob]) -> None:
    with ThreadPoolExecutor(build.recipe.worker_count) as pool:
        for job, found in zip(jobs, pool.map(fingerprint_files, jobs), strict=True):
            build.fingerprints.add(job, found)


def _files_of(units: Sequence[Unit]) -> int:
    return len({(unit.source, file.name) for unit in units for file in unit.files})


def _text_bytes(unit: Unit) -> float:
    name = unit.files[0].name
    return unit.size / PACKED if COMPRESSED_NAME.search(name) or name.endswith(".parquet") else unit.size


def _plan_media(build: Build) -> tuple[dict[str, int], int, float]:
    """Return the files for each stage, the number of tables to read, and the bytes of disk."""
    vision, settings = build.vision, build.recipe.vision
    assert settings
    tables = vision.table_jobs()
    stages = {
        "load samples": sum(len(job.files) for job in tables),
        "decode media": 0,
        "make vision inputs": 0,
    }
    disk = sum(job.size for job in tables)
    vision.look_ahead(tables)
    _fingerprint(build, vision.media_fingerprint_jobs())
    items = [item for job in vision.media_jobs() for item in job.items]
    stages["decode media"] = len(items)
    for item in items:
        most = 3 * (settings.max_pixels if item.kind == "image" else 2 * settings.max_length * TOKEN_SIDE**2)
        disk += (
            3 * settings.size**2
            if settings.size and item.kind == "image"
            else min(most, PIXEL_BYTES_A_FILE_BYTE * item.size)
        )
    return stages, len(tables), disk


def _reasons(build: Build, rebuild_vocab: bool, unexplained: bool) -> list[str]:
    if not build.previous:
        published = build.store.names("versions")
        return ["the current manifest is damaged or missing" if published else "nothing is published yet"]
    reasons = []
    if not build.vocabulary or build.vocabulary.fingerprint != build.previous.vocabulary.fingerprint:
        reasons.append(
            "--rebuild-vocab was given" if rebuild_vocab else "the tokenizer's settings or files changed"
        )
    elif unexplained and build.previous.is_from_first_release:
        reasons.append("an earlier lmcore made the current version")
    elif unexplained:
        reasons.append("some of the cache is damaged or missing")
    for file in build.previous.files:
        name = build.previous.locations.get(file.path, f"{CURRENT}/{file.path}")
        with suppress(FileNotFoundError):
            if build.store.size(name) == file.bytes:
                continue
        return [*reasons, f"{name} is damaged or missing"]
    return reasons


def _training(build: Build) -> str:
    assert build.previous
    run = Run.next_for(build.store, build.previous.id, shaping_settings(build.recipe))
    if run.finished:
        return f"none; run {run.record.id} is finished"
    return (
        f"run {run.record.id} resumes from step {steps[-1]:,}"
        if (steps := run.checkpoints())
        else "a new run"
    )


def _free_bytes(path: str) -> int:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return shutil.disk_usage(path).free
