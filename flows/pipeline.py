"""The flows. Each reads its recipe afresh, so a scheduled run sees every edit."""

import time
from functools import partial
from pathlib import Path
from typing import Any, Literal

from prefect import flow
from prefect.runtime import flow_run
from prefect.utilities.annotations import opaque

from lmcore.build.build import Build
from lmcore.dataset.dataset import Dataset
from lmcore.errors import FileChangedError
from lmcore.recipe import Recipe, load_recipe
from lmcore.training.launch import check_settings
from tasks.dataset import (
    build_vocabulary,
    check_files,
    decode_media,
    export_dataset,
    load_documents,
    load_samples,
    make_vision_inputs,
    publish_dataset,
    tokenize_shard,
)
from tasks.stage import run_all
from tasks.training import train_model

PAUSES_FOR_A_CHANGING_FILE = (1, 5)  # seconds


def _run_name() -> str:
    given = flow_run.parameters
    return " ".join(filter(None, [flow_run.flow_name, Path(given["recipe"]).stem, given.get("profile")]))


@flow(flow_run_name=_run_name, persist_result=False)
def pipeline(
    recipe: str, profile: str | None = None, overrides: list[str] | None = None, rebuild_vocab: bool = False
) -> dict[str, Any]:
    """Prepare the dataset, then train on it."""
    settings = load_recipe(recipe, profile, overrides or [])
    check_settings(settings)
    return _prepare(settings, rebuild_vocab) | {"training": train_model(opaque(settings))}


@flow(flow_run_name=_run_name, persist_result=False)
def prepare(
    recipe: str,
    profile: str | None = None,
    overrides: list[str] | None = None,
    rebuild_vocab: bool = False,
    until: Literal["vocab"] | None = None,
) -> dict[str, Any]:
    """Turn the recipe's files into a published dataset, redoing only what changed."""
    return _prepare(load_recipe(recipe, profile, overrides or []), rebuild_vocab, until)


@flow(flow_run_name=_run_name, persist_result=False)
def train(recipe: str, profile: str | None = None, overrides: list[str] | None = None) -> dict[str, Any]:
    """Train on the published dataset."""
    settings = load_recipe(recipe, profile, overrides or [])
    training = train_model(opaque(settings))
    manifest = Dataset.open(settings.output, training["dataset"]).manifest
    files = {"processed": 0, "reused": manifest.input_files}
    return {"dataset": manifest.summary() | {"files": files}, "training": training}


def _prepare(recipe: Recipe, rebuild_vocab: bool, until: str | None = None) -> dict[str, Any]:
    for pause in PAUSES_FOR_A_CHANGING_FILE:
        try:
            return _build(recipe, rebuild_vocab, until)
        except FileChangedError:
            time.sleep(pause)  # and list the files again; all other work is kept
    return _build(recipe, rebuild_vocab, until)


def _build(recipe: Recipe, rebuild_vocab: bool, until: str | None) -> dict[str, Any]:
    each = partial(run_all, workers=recipe.worker_count)
    with Build.start(recipe, rebuild_vocab) as build:
        text, vision = build.text, build.vision
        each(check_files, build.fingerprint_jobs(), build.fingerprints.add)
        each(load_samples, vision.table_jobs(), vision.add_table)
        each(check_files, vision.media_fingerprint_jobs(), build.fingerprints.add)
        build.fingerprints.save()
        each(load_documents, text.load_jobs(), text.add_loaded)
        each(decode_media, vision.media_jobs(), vision.add_media)
        vocabulary = build_vocabulary(build)
        if until == "vocab":
            return {"dataset": None, "vocabulary": build.vocabulary_summary(), "training": None}
        each(tokenize_shard, text.shard_jobs(vocabulary), text.add_shard)
        each(make_vision_inputs, vision.sample_jobs(vocabulary), vision.add_samples)
        dataset = publish_dataset(build)
        return {"dataset": dataset, "export": recipe.export and export_dataset(build), "training": None}
