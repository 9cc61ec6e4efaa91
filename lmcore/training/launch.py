"""Deciding what `train` has to do, and doing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lmcore.base.errors import DamagedError, InputError, LmcoreError
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import Manifest
from lmcore.dataset.vocabulary import is_made_by
from lmcore.evaluation.promoting import decide_pending, is_undecided
from lmcore.evaluation.scoring import score_start, starts_from_a_model
from lmcore.recipe import Recipe
from lmcore.retrieval.settings import PIXEL_KEYS
from lmcore.runs import promotions
from lmcore.runs.choosing import interrupted, next_run, why_not_resumable
from lmcore.runs.events import Event, Listener, NoteEvent, StartEvent, ignore
from lmcore.runs.exposure import note_inherited
from lmcore.runs.records import RUN_FORMAT
from lmcore.runs.run import Run, all_runs, now
from lmcore.storage import locks
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.training.identity import shaping_settings, whole_settings
from lmcore.training.processes import train_in_processes


class Trained(NamedTuple):
    run: Run
    start: StartEvent | None  # None if it was finished already


def check_settings(recipe: Recipe) -> None:
    """Check the settings that need torch and transformers, so that a mistake shows before hours of preparing."""
    from lmcore.training.forecasting import check_can_fit

    recipe.check_extras()
    check_can_fit(recipe)


def train_recipe(
    recipe: Recipe, on_event: Listener = ignore, name: str | None = None, trial_version: str | None = None
) -> Trained:
    """Train on the published dataset, or resume, unless that run is finished. A sweep gives `trial_version`."""
    start: StartEvent | None = None

    def watch(event: Event) -> None:
        nonlocal start
        if isinstance(event, StartEvent):
            start = event
        on_event(event)

    run, to_train = choose_run(recipe, watch, trial_version), False
    try:
        with holding_run(recipe, run, watch, name, is_trial=bool(trial_version)):
            to_train = has_work(run)
            if to_train and (starts_from_a_model(run) or recipe.train.processes > 1):
                check_settings(recipe)  # before any weights are loaded, since they may not fit in memory
            if to_train and starts_from_a_model(run):
                score_start(recipe, run, watch)
            if to_train and recipe.train.processes == 1:
                from lmcore.training.running import train

                train(recipe, run, watch)
        if to_train and recipe.train.processes > 1:
            train_in_processes(recipe, run.record.id, watch)
    except LmcoreError:
        if not (to_train and run.reloaded().record.given_up):
            raise
        return train_recipe(recipe, on_event, name, trial_version)  # which now takes the current version
    return Trained(run.reloaded(), start)


def choose_run(recipe: Recipe, on_event: Listener, trial_version: str | None = None) -> Run:
    """Clear up after earlier runs that were cut off, and return the one to do now."""
    store, settings = open_store(recipe.output), shaping_settings(recipe)
    dataset = Dataset.open(recipe.output, trial_version)
    if trial_version:
        return next_run(store, dataset.id, settings, is_trial=True)
    for run in interrupted(all_runs(store), settings):
        if (why := why_not_resumable(run)) and not run.is_running:
            _give_up(run, why, on_event)
    decide_pending(recipe, store, next_run(store, dataset.id, settings), on_event)
    run = next_run(store, dataset.id, settings)
    for text in _notes(recipe, run, dataset.manifest):
        on_event(NoteEvent(text=text))
    return run


@contextmanager
def holding_run(
    recipe: Recipe, run: Run, on_event: Listener, name: str | None = None, is_trial: bool = False
) -> Iterator[None]:
    """Lock a run, and record its start unless it is finished."""
    with locks.hold(run.store, run.lock, f"training run {run.record.id}"):
        if (saved := run.reloaded()).finished:  # which it may be since a moment ago
            run.record = saved.record
        if is_trial and run.record.name:  # a sweep renames no run
            name = None
        # A sweep or a new decision needs a freed run's weights after all.
        if run.record.freed and (is_trial or is_undecided(recipe, run)):
            run.record = run.record.model_copy(update={"freed": False})
        if has_work(run):
            _begin(recipe, run, name, is_trial)
        else:
            _relabel(recipe, run, name, is_trial)
        try:
            yield
        except DamagedError as error:
            # `prepare` repairs only the current version, so such a run would fail every night.
            if not is_trial and not run.finished and run.record.dataset != Dataset.open(recipe.output).id:
                _give_up(run, f"a file that it needs is lost ({str(error).partition(' (')[0]})", on_event)
            raise


def has_work(run: Run) -> bool:
    """Return whether a run has steps left, or a model to save again. One that `keep_runs` freed has neither."""
    if run.record.freed and run.record.outcome:
        return False
    promoted = [switch.folder for switch in promotions.active(run.store)[:1] if switch.run == run.record.id]
    return not (run.finished and all(map(run.has_model, promoted)))


def _begin(recipe: Recipe, run: Run, name: str | None, is_trial: bool) -> None:
    """Save the run's record, after which nothing removes its version."""
    record, dataset = run.record, Dataset.open(recipe.output, run.record.dataset)
    run.store.remove(run.scratch)
    _check_same_vocabulary(run, dataset)
    is_resumed = bool(record.created and run.checkpoints())
    # A sweep may come upon a night's interrupted run of the same settings, which stays that night's.
    is_a_nights = is_trial and bool(record.started) and not record.is_trial
    whole = whole_settings(recipe.with_derived(record.derived), dataset.manifest)
    run.save(
        recipe=record.recipe if is_a_nights and record.recipe else whole,
        name=name or record.name,
        is_trial=is_trial and not is_a_nights,
        created=run.created or now(),
        started=now(),
        unseen_tail=record.unseen_tail if is_resumed else note_inherited(run, dataset),
        diverged=False,
        given_up=None,
        freed=False,
        format=record.format if run.checkpoints() else RUN_FORMAT,
        outcome=None,
        weights={},
        evaluation=None,
        awaits_decision=True,
    )


def _relabel(recipe: Recipe, run: Run, name: str | None, is_trial: bool) -> None:
    """Give a finished run its new name, adopt it from a sweep, and complete a record of release 0.1.0."""
    record = run.record
    changes: dict[str, object] = {"name": name or record.name, "is_trial": record.is_trial and is_trial}
    if not record.recipe and run.has_dataset:
        changes["recipe"] = whole_settings(recipe, Dataset.open(recipe.output, record.dataset).manifest)
    if record.model_copy(update=changes) != record:
        run.save(**changes)


def _give_up(run: Run, why: str, on_event: Listener) -> None:
    run.save(given_up=why, awaits_decision=False)
    run.store.remove_files(run.checkpoint_files())
    on_event(NoteEvent(text=f"Run {run.label} was interrupted, and is given up: {why}."))


def _notes(recipe: Recipe, run: Run, manifest: Manifest) -> Iterator[str]:
    model, promoted = promotions.current(run.store), promotions.active(run.store)
    if promoted and promoted[0].run not in (run.record.id, model and model.switch.run):
        instead = f"Run {model.run.label} stands in for it" if model else "This run starts afresh"
        yield f"The files of the model, run {promoted[0].run}, are missing or cut short. {instead}."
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
    if has_work(run) and not manifest.shards("validation"):
        by_tail = "" if manifest.pairs else ", or set `split.by: tail` to hold out the end of each file"
        yield f"The validation split is empty, so there will be no validation loss. Raise split.validation{by_tail}."


def _check_same_vocabulary(run: Run, dataset: Dataset) -> None:
    if (
        run.start_folder
        and load_tokenizer(run.store.fetch(run.start_folder)).vocab != dataset.tokenizer.vocab
    ):
        raise InputError(
            f"train.init_from is latest, but run {run.record.started_from} has another vocabulary than the dataset. "
            "Put the tokenizer back, or return to an earlier version with `lmcore promote` or `lmcore rollback "
            "--dataset`. To start afresh, run once with train.init_from=null and promote=always."
        )


def _changed_since_prepared(recipe: Recipe, store: Store, manifest: Manifest) -> list[str]:
    wanted = {name: (source.weight, source.split) for name, source in recipe.all_sources.items()}
    published = {name: (entry.weight, entry.split) for name, entry, _ in manifest.by_source()}
    pixels = recipe.embedding.model_dump(include=PIXEL_KEYS)
    same = {
        "sources": wanted == published,
        "evaluation sets": recipe.evaluate.keys() == manifest.evaluate.keys(),
        "split settings": recipe.split.model_dump() == manifest.settings["split"],
        "embedding settings": pixels == manifest.settings.get("embedding", pixels),
        "tokenizer settings": is_made_by(store, recipe.tokenizer, manifest.vocabulary),
    }
    return [name for name, unchanged in same.items() if not unchanged]
