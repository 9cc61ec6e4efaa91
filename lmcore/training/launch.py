"""Deciding what `train` has to do, and doing it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from lmcore.base.errors import InputError
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import Manifest
from lmcore.dataset.vocabulary import is_made_by
from lmcore.recipe import Recipe
from lmcore.runs.results import TrainingResult
from lmcore.runs.run import RUN_FORMAT, Run
from lmcore.storage import locks
from lmcore.storage.store import Store, open_store
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.training.identity import shaping_settings
from lmcore.training.processes import train_in_processes

Report = Callable[[dict[str, Any]], None]


def check_settings(recipe: Recipe) -> None:
    """What only torch and transformers can check, for a command that would otherwise find it after hours."""
    from lmcore.training.memory import check_fits_memory
    from lmcore.training.models import build_config, build_outline, choose_device

    recipe.check_extras()
    device = choose_device(recipe.train.device)
    config = build_config(recipe.model, recipe.train.seq_length, None)
    check_fits_memory(build_outline(recipe.model, config), recipe, device)


def train_recipe(recipe: Recipe, report: Report = lambda event: None) -> TrainingResult:
    """Train on the published dataset, or resume, unless that run is finished. Returns the run's summary."""
    started: dict[str, Any] = {}

    def watch(event: dict[str, Any]) -> None:
        started.update(event if event["event"] == "start" else {})
        report(event)

    run = _next_run(recipe)
    if recipe.train.processes > 1 and not run.finished:
        check_settings(recipe)  # before the processes start, since they may not fit in memory
        train_in_processes(recipe, watch)
        run = Run.load(run.store, started.get("id", run.record.id)) or run
    else:
        with holding_run(recipe, watch) as run:
            if not run.finished:
                from lmcore.training.loop import train

                train(recipe, run, watch)
    assert run.record.outcome
    return TrainingResult(
        id=run.record.id,
        dataset=run.record.dataset,
        path=run.store.path(run.folder),
        model=run.path("model"),
        already_finished=not started,
        resumed_from=started.get("resumed_from"),
        started_from=run.record.started_from,
        **run.record.outcome.model_dump(),
    )


def _next_run(recipe: Recipe) -> Run:
    return Run.next_for(open_store(recipe.output), Dataset.open(recipe.output).id, shaping_settings(recipe))


@contextmanager
def holding_run(recipe: Recipe, report: Report) -> Iterator[Run]:
    """The run that is next, locked. Its model becomes the latest if the block ends well."""
    chosen = _next_run(recipe)
    with locks.hold(chosen.store, chosen.lock, f"training run {chosen.record.id}"):
        saved = Run.load(chosen.store, chosen.record.id)
        run = saved if saved and saved.finished else chosen  # it may have finished a moment ago
        for text in _notes(recipe, run):
            report({"event": "note", "text": text})
        if not run.finished:
            run.store.remove(run.scratch)
            _check_same_vocabulary(recipe, run)
            format = run.record.format if run.checkpoints() else RUN_FORMAT
            # From here on, its version is kept.
            run.save(
                started=datetime.now(UTC).isoformat(),
                diverged=False,
                format=format,
                outcome=None,
                weights={},
                awaits_link=True,
            )
        yield run
        run.make_latest()


def _notes(recipe: Recipe, run: Run) -> Iterator[str]:
    manifest = Dataset.open(recipe.output).manifest
    if run.record.dataset != manifest.id:
        yield (
            f"Run {run.record.id} was interrupted, so it is finished first, on its own version "
            f"{run.record.dataset}. The next run takes version {manifest.id}."
        )
        return
    if changed := _changed_since_prepared(recipe, run.store, manifest):
        yield (
            f"The recipe's {' and '.join(changed)} differ from the published dataset's, which is what trains. "
            "Use `lmcore run` to prepare it again first."
        )
    if not (run.finished or manifest.token_count("validation") or manifest.sample_files("validation")):
        yield NO_VALIDATION


def _check_same_vocabulary(recipe: Recipe, run: Run) -> None:
    if earlier := run.record.started_from:
        ours = Dataset.open(recipe.output, run.record.dataset).tokenizer
        if load_tokenizer(run.store.fetch(f"runs/{earlier}/model")).vocab != ours.vocab:
            raise InputError(
                f"train.init_from is latest, but run {earlier} has another vocabulary than the dataset. "
                "Run once with train.init_from=null to start afresh."
            )


def _changed_since_prepared(recipe: Recipe, store: Store, manifest: Manifest) -> list[str]:
    def roles(sources: Mapping[str, Any]) -> dict[str, Any]:
        return {name: (source.weight, source.split) for name, source in sources.items()}

    same = {
        "sources": roles(recipe.sources) == roles(manifest.sources),
        "split settings": recipe.split.model_dump() == manifest.settings["split"],
        "tokenizer settings": is_made_by(store, recipe.tokenizer, manifest.vocabulary),
    }
    return [name for name, unchanged in same.items() if not unchanged]


NO_VALIDATION = (
    "The validation split is empty, so there will be no validation loss. Raise split.validation, "
    "or set `split.by: tail` to hold out the end of each file."
)
