"""`lmcore.prepare` and `lmcore.run`: the stages of flows/pipeline.py as plain calls, with no Prefect."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from lmcore.base.machine import reuse_freed_memory
from lmcore.commands.results import Result
from lmcore.dataset.manifest import Vocabulary
from lmcore.preparation.build import Build, retrying_build, start_build
from lmcore.preparation.documents import load_documents
from lmcore.preparation.evaluation_sets import load_evaluation_sets
from lmcore.preparation.files import find_files
from lmcore.preparation.filters import filter_documents
from lmcore.preparation.media import decode_media
from lmcore.preparation.publishing import export_dataset, publish_dataset
from lmcore.preparation.samples import make_vision_inputs
from lmcore.preparation.selecting import Kept, select_documents
from lmcore.preparation.shards import Encoded
from lmcore.preparation.tokens import tokenize_shards
from lmcore.preparation.vocabulary import build_vocabulary
from lmcore.recipe import Recipe, load_recipe
from lmcore.report.journal import Entry
from lmcore.report.preview import preview_dataset
from lmcore.report.recording import Recorder, recording
from lmcore.storage.jobs import ThreadExecutor

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]


class Unpublished(NamedTuple):
    kept: Kept
    vocabulary: Vocabulary
    shards: list[Encoded]
    samples: list[Encoded]


def make_shards(build: Build) -> Unpublished:
    """Run the stages that come before publishing. `lmcore plan` runs them too, as a dry run."""
    files = find_files(build)
    documents = load_documents(build, files)
    sets = load_evaluation_sets(build, files)
    filtered = filter_documents(build, documents, sets)
    media = decode_media(build, filtered)
    kept = select_documents(build, filtered, media)
    vocabulary = build_vocabulary(build, kept)
    shards = tokenize_shards(build, kept, vocabulary)
    samples = make_vision_inputs(build, kept, vocabulary)
    return Unpublished(kept, vocabulary, shards, samples)


@retrying_build
def _prepare(recipe: Recipe, rebuild_vocab: bool, recorder: Recorder) -> Result:
    reuse_freed_memory()
    with start_build(recipe, nullcontext(ThreadExecutor(recipe.worker_count)), rebuild_vocab) as build:
        recorder.begin_stage("prepare")
        kept, vocabulary, shards, samples = make_shards(build)
        dataset = publish_dataset(build, kept, vocabulary, shards, samples)
        recorder.published(dataset)
        preview_dataset(build, dataset)
        return Result(dataset=dataset, export=export_dataset(build, dataset))


def prepare(
    recipe: RecipeSource,
    *,
    profile: str | None = None,
    overrides: Sequence[str] = (),
    rebuild_vocab: bool = False,
) -> dict[str, Any]:
    """Turn a recipe's files into a dataset, and return what `lmcore prepare --json` prints.

    `recipe` is the path of a recipe, or its keys as a dict, in which relative paths start at the current folder.
    """
    settings = load_recipe(recipe, profile, overrides)
    with recording(settings, Entry(command="prepare", started_by="python")) as recorder:
        return _prepare(settings, rebuild_vocab, recorder).model_dump(mode="json")


def run(
    recipe: RecipeSource,
    *,
    profile: str | None = None,
    overrides: Sequence[str] = (),
    rebuild_vocab: bool = False,
    name: str | None = None,
) -> dict[str, Any]:
    """Prepare the dataset as `prepare` does, train on it, and return what `lmcore run --json` prints."""
    from lmcore.commands.train import train_and_decide
    from lmcore.report.samples import sample_model
    from lmcore.training.launch import check_settings

    settings = load_recipe(recipe, profile, overrides)
    with recording(settings, Entry(command="pipeline", name=name, started_by="python")) as recorder:
        check_settings(settings)
        prepared = _prepare(settings, rebuild_vocab, recorder)
        recorder.begin_stage("train")
        training = train_and_decide(settings, recorder, name)
        recorder.decided(training)
        sample_model(settings, training)
    return prepared.with_training(training).model_dump(mode="json")
