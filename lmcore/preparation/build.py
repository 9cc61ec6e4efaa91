"""A build: one attempt to bring an output up to date with its recipe. Every stage is handed it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import ParamSpec

from lmcore.base.errors import FileChangedError, is_transient
from lmcore.cleaning import user_code
from lmcore.dataset import versions
from lmcore.dataset import vocabulary as vocabularies
from lmcore.dataset.manifest import Manifest, Vocabulary
from lmcore.export.formats import check_fits
from lmcore.export.writing import check_destination
from lmcore.preparation.ownership import check_owner
from lmcore.recipe import Recipe
from lmcore.storage import layout, locks
from lmcore.storage.cache import JobCache
from lmcore.storage.jobs import Executor, T, ThreadExecutor
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store
from lmcore.vision.layout import Layout

RETRY_PAUSES_SECONDS = (1, 5)

P = ParamSpec("P")


@dataclass(frozen=True)
class Build:
    recipe: Recipe
    store: Store
    cache: JobCache  # through which stages run their jobs
    previous: Manifest | None  # the current version, unless there is none or it is damaged
    revision: str | None  # of the store, to notice another writer
    vocabulary: Vocabulary | None  # one that is kept or given, and so need not be built

    @property
    def dry_run(self) -> bool:
        """Whether this is `lmcore plan`. Results are then partial, and a stage must not write or judge them."""
        return self.cache.executor.dry_run

    @property
    def skip_bad_records(self) -> bool:
        return self.recipe.bad_records == "skip"


@contextmanager
def start_build(
    recipe: Recipe, executor: AbstractContextManager[Executor], rebuild_vocab: bool = False
) -> Iterator[Build]:
    """Lock the output, refuse what can be refused before any work, and then start the executor."""
    store = open_store(recipe.output)
    store.claim()
    with locks.hold(store, locks.DATASET_LOCK, f"preparing {recipe.file}"):
        revision = store.current_revision()
        previous, kept = _read_output(recipe, store, rebuild_vocab)
        store.remove(layout.SCRATCH)  # what a killed run left half written
        if previous and previous.vocabulary != kept:
            vocabularies.restore(store, previous.vocabulary)  # in case its settings come back
        vocabulary = _usable_vocabulary(recipe, store, kept)
        for filter in recipe.clean.filters:
            if filter.function:
                user_code.load_function(filter, user_code.find_code(filter))
        with executor as started:
            yield Build(recipe, store, JobCache(store, started), previous, revision, vocabulary)


def retrying_build(prepare: Callable[P, T]) -> Callable[P, T]:
    """Start a build again if a file changed under it, or after a transient error. Finished jobs are kept."""

    def with_retries(*arguments: P.args, **keywords: P.kwargs) -> T:
        for pause in RETRY_PAUSES_SECONDS:
            try:
                return prepare(*arguments, **keywords)
            except Exception as error:
                if not (isinstance(error, FileChangedError) or is_transient(error)):
                    raise
            time.sleep(pause)
        return prepare(*arguments, **keywords)

    return with_retries


def dry_build(recipe: Recipe, rebuild_vocab: bool = False) -> Build:
    """Return a build that runs no job that writes. It takes no lock, and changes nothing in the output."""
    store = open_store(recipe.output)
    store.check_ours()
    previous, kept = _read_output(recipe, store, rebuild_vocab)
    cache = JobCache(store, ThreadExecutor(recipe.worker_count, dry_run=True))
    return Build(recipe, store, cache, previous, None, kept)


def _read_output(
    recipe: Recipe, store: Store, rebuild_vocab: bool
) -> tuple[Manifest | None, Vocabulary | None]:
    """Check that the output and the export are this recipe's. Return the current version and kept vocabulary."""
    if recipe.export:
        check_destination(recipe.export, recipe.output)
    previous = versions.intact_manifest(store)
    check_owner(store, recipe, previous)
    if rebuild_vocab:
        return previous, None
    return previous, vocabularies.find_kept(
        store, recipe.tokenizer, previous.vocabulary if previous else None
    )


def _usable_vocabulary(recipe: Recipe, store: Store, kept: Vocabulary | None) -> Vocabulary | None:
    """Repair the kept vocabulary or fetch a given one, and check that it suits the recipe."""
    if kept and vocabularies.restore(store, kept):
        vocabulary = kept
    elif recipe.tokenizer.path:
        vocabulary = vocabularies.fetch(store, recipe.tokenizer)
    elif kept:
        raise vocabularies.lost_error(store)
    else:
        return None
    if recipe.vision and recipe.tokenizer.type == "pretrained":
        Layout(vocabularies.tokenizer_of(store, vocabulary), recipe.vision)  # which refuses a text-only one
    if recipe.export:
        check_fits(recipe.export.format, vocabulary.size)
    return vocabulary
