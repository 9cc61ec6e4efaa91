"""The flows. Each reads its recipe afresh, so a scheduled run sees every edit."""

import time
from pathlib import Path
from typing import Annotated, Any, Literal

from prefect import flow
from prefect.runtime import deployment, flow_run
from prefect.utilities.annotations import opaque
from pydantic import Field

from lmcore.base.errors import FileChangedError, is_transient
from lmcore.base.terminal import one_line
from lmcore.dataset.dataset import Dataset
from lmcore.preparation.build import Build
from lmcore.recipe import Recipe, load_recipe
from lmcore.report.dataset import report_job
from lmcore.runs.schedule import DEFAULT_MAX_LOSS
from lmcore.training.launch import check_settings
from tasks.dataset import (
    build_vocabulary,
    check_cache,
    check_files,
    decode_media,
    export_dataset,
    filter_documents,
    index_evaluation,
    load_documents,
    load_samples,
    make_vision_inputs,
    publish_dataset,
    report_dataset,
    select_documents,
    sign_documents,
    tokenize_shard,
)
from tasks.runtime import live
from tasks.runtime.workers import workers_for
from tasks.training import train_model

PAUSES_BEFORE_TRYING_AGAIN = (1, 5)  # seconds


RecipePath = Annotated[str, Field(description="The recipe's path")]
Profile = Annotated[str | None, Field(description="A profile of the recipe")]
Overrides = Annotated[list[str] | None, Field(description="Such as optimizer.lr=1e-3")]
RebuildVocab = Annotated[bool, Field(description="Replace the kept vocabulary")]
AcceptLoss = Annotated[bool, Field(description="Publish even if many documents are gone")]


def _run_name() -> str:
    given = flow_run.parameters
    name = " ".join(filter(None, [flow_run.flow_name, Path(given["recipe"]).stem, given.get("profile")]))
    return one_line(name).replace("{", "{{").replace("}", "}}")


@flow(flow_run_name=_run_name, persist_result=False)
def pipeline(
    recipe: RecipePath,
    profile: Profile = None,
    overrides: Overrides = None,
    rebuild_vocab: RebuildVocab = False,
    accept_loss: AcceptLoss = False,
) -> dict[str, Any]:
    """Prepare the dataset, then train on it."""
    settings = _begin(recipe, profile, overrides)
    check_settings(settings)
    return _prepare(settings, rebuild_vocab, accept_loss) | {
        "training": train_model(opaque(settings)).model_dump()
    }


@flow(flow_run_name=_run_name, persist_result=False)
def prepare(
    recipe: RecipePath,
    profile: Profile = None,
    overrides: Overrides = None,
    rebuild_vocab: RebuildVocab = False,
    accept_loss: AcceptLoss = False,
    until: Literal["vocab"] | None = None,
) -> dict[str, Any]:
    """Turn the recipe's files into a published dataset, redoing only what changed."""
    return _prepare(_begin(recipe, profile, overrides), rebuild_vocab, accept_loss, until)


@flow(flow_run_name=_run_name, persist_result=False)
def train(recipe: RecipePath, profile: Profile = None, overrides: Overrides = None) -> dict[str, Any]:
    """Train on the published dataset, or resume."""
    settings = _begin(recipe, profile, overrides)
    training = train_model(opaque(settings)).model_dump()
    manifest = Dataset.open(settings.output, training["dataset"]).manifest
    files = {"processed": 0, "reused": manifest.input_files}
    return {"dataset": manifest.summary() | {"files": files}, "training": training}


def _begin(recipe: str, profile: str | None, overrides: list[str] | None) -> Recipe:
    live.announce(flow_run.id, recipe)
    return load_recipe(recipe, profile or None, overrides or [])


def _prepare(
    recipe: Recipe, rebuild_vocab: bool, accept_loss: bool, until: str | None = None
) -> dict[str, Any]:
    # Whoever runs a command by hand sees its counts. A deployment's run may have nobody watching.
    unattended = deployment.id and not accept_loss
    max_loss = (recipe.schedule.max_loss if recipe.schedule else DEFAULT_MAX_LOSS) if unattended else None
    for pause in PAUSES_BEFORE_TRYING_AGAIN:
        try:
            return _build(recipe, rebuild_vocab, max_loss, until)
        except Exception as error:
            if not (isinstance(error, FileChangedError) or is_transient(error)):
                raise
            time.sleep(pause)  # and list the files again; all other work is kept
    return _build(recipe, rebuild_vocab, max_loss, until)


def _build(recipe: Recipe, rebuild_vocab: bool, max_loss: float | None, until: str | None) -> dict[str, Any]:
    with Build.start(recipe, rebuild_vocab) as build, workers_for(recipe) as workers:
        each = workers.each
        text, cleaning, vision = build.text, build.cleaning, build.vision
        each(check_cache, build.checksum_jobs(), build.integrity.add)
        each(check_files, build.fingerprint_jobs(), build.fingerprints.add)
        each(load_samples, vision.table_jobs(), vision.add_table)
        each(check_files, vision.media_fingerprint_jobs(), build.fingerprints.add)
        build.fingerprints.save()
        each(load_documents, text.load_jobs(), text.add_loaded)
        each(index_evaluation, cleaning.index_jobs(), cleaning.add_index)
        each(filter_documents, cleaning.filter_jobs(text.parts), cleaning.add_filtered)
        each(sign_documents, cleaning.sign_jobs(text.parts), cleaning.add_signed)
        each(decode_media, vision.media_jobs(), vision.add_media)
        each(select_documents, cleaning.merge_jobs(text.parts, vision.selections), cleaning.add_merged)
        text.settle_selections()
        each(build_vocabulary, build.vocabulary_jobs(), build.add_vocabulary)
        if until == "vocab":
            return {"dataset": None, "vocabulary": build.vocabulary_summary(), "training": None}
        each(tokenize_shard, build.shard_jobs(), text.add_shard)
        each(make_vision_inputs, build.sample_jobs(), vision.add_samples)
        dataset = publish_dataset(build, max_loss)
        each(report_dataset, [report_job(build, dataset)])
        workers.progress.show_progress(1, "Published")
        return {"dataset": dataset, "export": recipe.export and export_dataset(build), "training": None}
