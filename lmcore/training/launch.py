"""Deciding what `train` has to do, and doing it."""

from collections.abc import Callable, Mapping
from typing import Any

from lmcore.dataset import locks
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import Manifest
from lmcore.dataset.store import Store
from lmcore.recipe import Recipe
from lmcore.tokenizer.vocabulary import origin_of
from lmcore.training.runs import Run, shaping_settings


def check_settings(recipe: Recipe) -> None:
    """What only torch and transformers can check, for a command that would otherwise find it after hours."""
    from lmcore.training.models import build_config, choose_device

    choose_device(recipe.train.device)
    build_config(recipe.model, recipe.train.seq_length, None)


def train_recipe(
    recipe: Recipe, report: Callable[[dict[str, Any]], None] = lambda event: None
) -> dict[str, Any]:
    """Train on the published dataset unless that run is finished, and return the run's summary."""
    store, dataset = Store(recipe.output), Dataset.open(recipe.output)
    if changed := _changed_since_prepared(recipe, dataset.manifest):
        text = (
            f"The recipe's {' and '.join(changed)} differ from the published dataset's, which is what trains."
        )
        report({"event": "note", "text": f"{text} Use `lmcore run` to prepare it again first."})
    run = Run.of(store, dataset.id, shaping_settings(recipe))
    with locks.hold(store, run.lock, f"training run {run.record.id}"):
        run = Run.of(store, dataset.id, run.record.settings)  # it may have finished while we waited
        already_finished = run.finished
        if not already_finished:
            run.save()  # from here on, its version is kept
            from lmcore.training.loop import train

            if not dataset.manifest.token_count("validation") and not dataset.manifest.sample_files(
                "validation"
            ):
                report({"event": "note", "text": NO_VALIDATION})
            train(recipe, dataset, run, report)
        run.make_latest()
    assert run.record.outcome
    return {
        "id": run.record.id,
        "dataset": dataset.id,
        "path": store.path(run.folder),
        "model": run.path("model"),
        "already_finished": already_finished,
        "resumed_from": None,
        **run.record.outcome.model_dump(),
    }


def _changed_since_prepared(recipe: Recipe, manifest: Manifest) -> list[str]:
    def roles(sources: Mapping[str, Any]) -> dict[str, Any]:
        return {name: (source.weight, source.split) for name, source in sources.items()}

    same = {
        "sources": roles(recipe.sources) == roles(manifest.sources),
        "split settings": recipe.split.model_dump() == manifest.settings["split"],
        "tokenizer settings": origin_of(recipe.tokenizer) == manifest.vocabulary.origin,
    }
    return [name for name, unchanged in same.items() if not unchanged]


NO_VALIDATION = (
    "The validation split is empty, so there will be no validation loss. Raise split.validation, "
    "or set `split.by: tail` to hold out the end of each file."
)
