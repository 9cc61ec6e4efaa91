"""Deciding what `train` has to do, and doing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from lmcore.base.errors import InputError
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import Manifest
from lmcore.dataset.vocabulary import is_made_by
from lmcore.recipe import Recipe
from lmcore.runs.run import RUN_FORMAT, Run, TrainingResult, model_folder
from lmcore.storage import locks
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.training.events import Event, Listener, NoteEvent, StartEvent, ignore
from lmcore.training.identity import shaping_settings
from lmcore.training.processes import train_in_processes


def check_settings(recipe: Recipe) -> None:
    """Check the settings that need torch and transformers, so that a mistake shows before hours of preparing."""
    from lmcore.models.building import build_meta_model
    from lmcore.models.configs import build_config
    from lmcore.models.devices import choose_device
    from lmcore.training.memory import check_fits_memory

    recipe.check_extras()
    device = choose_device(recipe.train.device)
    config = build_config(recipe.model, recipe.train.seq_length, None)
    check_fits_memory(build_meta_model(recipe.model, config), recipe, device)


def train_recipe(recipe: Recipe, on_event: Listener = ignore) -> TrainingResult:
    """Train on the published dataset, or resume, unless that run is finished."""
    start: StartEvent | None = None

    def watch(event: Event) -> None:
        nonlocal start
        if isinstance(event, StartEvent):
            start = event
        on_event(event)

    run = _next_run(recipe)
    if recipe.train.processes > 1 and not run.finished:
        check_settings(recipe)  # before the processes start, since they may not fit in memory
        train_in_processes(recipe, watch)
        run = Run.load(run.store, start.id if start else run.record.id) or run
    else:
        with holding_run(recipe, watch) as run:
            if not run.finished:
                from lmcore.training.parts import train

                train(recipe, run, watch)
    assert run.record.outcome
    return TrainingResult(
        id=run.record.id,
        dataset=run.record.dataset,
        path=run.store.path(run.folder),
        model=run.path("model"),
        already_finished=start is None,
        resumed_from=start.resumed_from if start else None,
        started_from=run.record.started_from,
        **run.record.outcome.model_dump(),
    )


def _next_run(recipe: Recipe) -> Run:
    return Run.next_for(open_store(recipe.output), Dataset.open(recipe.output).id, shaping_settings(recipe))


@contextmanager
def holding_run(recipe: Recipe, on_event: Listener) -> Iterator[Run]:
    """Lock the next run and yield it. Its model becomes the latest if the block raises nothing."""
    chosen = _next_run(recipe)
    with locks.hold(chosen.store, chosen.lock, f"training run {chosen.record.id}"):
        saved = Run.load(chosen.store, chosen.record.id)
        run = saved if saved and saved.finished else chosen  # it may have finished a moment ago
        for text in _notes(recipe, run):
            on_event(NoteEvent(text=text))
        if not run.finished:
            run.store.remove(run.scratch)
            _check_same_vocabulary(recipe, run)
            # Once the record is saved, nothing removes the dataset's version.
            run.save(
                started=datetime.now(UTC).isoformat(),
                diverged=False,
                format=run.record.format if run.checkpoints() else RUN_FORMAT,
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
        yield (
            "The validation split is empty, so there will be no validation loss. Raise split.validation, "
            "or set `split.by: tail` to hold out the end of each file."
        )


def _check_same_vocabulary(recipe: Recipe, run: Run) -> None:
    if parent := run.record.started_from:
        tokenizer = Dataset.open(recipe.output, run.record.dataset).tokenizer
        if load_tokenizer(run.store.fetch(model_folder(parent))).vocab != tokenizer.vocab:
            raise InputError(
                f"train.init_from is latest, but run {parent} has another vocabulary than the dataset. "
                "Run once with train.init_from=null to start afresh."
            )


def _changed_since_prepared(recipe: Recipe, store: Store, manifest: Manifest) -> list[str]:
    wanted = {name: (source.weight, source.split) for name, source in recipe.all_sources.items()}
    published = {name: (entry.weight, entry.split) for name, entry, _ in manifest.by_source()}
    same = {
        "sources": wanted == published,
        "split settings": recipe.split.model_dump() == manifest.settings["split"],
        "tokenizer settings": is_made_by(store, recipe.tokenizer, manifest.vocabulary),
    }
    return [name for name, unchanged in same.items() if not unchanged]
