"""A Prefect task for each stage that makes a dataset. The tasks of a stage's jobs are nested in its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from lmcore.preparation import build as builds
from lmcore.preparation import (
    documents,
    evaluation_sets,
    files,
    filters,
    media,
    publishing,
    samples,
    selecting,
    tokens,
    vocabulary,
)
from lmcore.recipe import Recipe
from lmcore.report import preview
from tasks.runtime.executor import executor_for
from tasks.runtime.progress import progress_bar
from tasks.runtime.stage import Handle, stage_task


@contextmanager
def start_build(recipe: Recipe, rebuild_vocab: bool) -> Iterator[Handle]:
    with builds.start_build(recipe, executor_for(recipe), rebuild_vocab) as build:
        yield Handle(build)


def _export(build: builds.Build, dataset: publishing.Published) -> publishing.ExportResult | None:
    with progress_bar("Export"):
        return publishing.export_dataset(build, dataset)


find_files = stage_task("find files", files.find_files)
load_documents = stage_task("load documents", documents.load_documents)
load_evaluation_sets = stage_task(
    "load evaluation sets", evaluation_sets.load_evaluation_sets, requires_key="evaluate"
)
filter_documents = stage_task("filter", filters.filter_documents)
decode_media = stage_task("decode media", media.decode_media, requires_key="vision")
select_documents = stage_task("select documents", selecting.select_documents)
build_vocabulary = stage_task("build vocabulary", vocabulary.build_vocabulary)
tokenize_shards = stage_task("tokenize", tokens.tokenize_shards, requires_key="sources")
make_vision_inputs = stage_task("make vision inputs", samples.make_vision_inputs, requires_key="vision")
publish_dataset = stage_task("publish", publishing.publish_dataset, retry=True, is_result=True)
add_trial_version = stage_task("add version", publishing.add_trial_version, retry=True, is_result=True)
preview_dataset = stage_task("preview", preview.preview_dataset)
export_dataset = stage_task("export", _export, requires_key="export", retry=True, is_result=True)
