"""Which run `train` does next, and which model it starts from."""

from collections.abc import Iterator
from typing import NamedTuple

from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.base.hub import cached_revision
from lmcore.dataset import versions
from lmcore.runs import promotions
from lmcore.runs.records import LAST, RUN_FORMAT, RunRecord, RunSettings
from lmcore.runs.run import Run, all_runs
from lmcore.storage.store import Store


class Parent(NamedTuple):
    run: Run
    folder: str


def next_run(store: Store, dataset: str, settings: RunSettings, is_trial: bool = False) -> Run:
    """Return the run that `train` should do, which may be finished already. It writes nothing.

    An interrupted run of these settings comes first, on its own version and revision. A sweep's trial waits for none.
    """
    runs = all_runs(store)
    resumable = (run for run in interrupted(runs, settings) if not why_not_resumable(run))
    run = None if is_trial else next(resumable, None)
    run = run or _on_version(store, runs, dataset, settings, is_trial)
    if "revision" in settings and not run.revision and not run.finished:
        pinned = run.record.settings | {"revision": _revision_of(run, settings)}
        run.record = run.record.model_copy(update={"settings": pinned})
    return run


def interrupted(runs: list[Run], settings: RunSettings) -> Iterator[Run]:
    for run in runs:
        record = run.record
        is_over = record.is_trial or record.diverged or record.given_up or record.freed
        is_alike = _without_revision(record.settings) == _without_revision(settings)
        if is_alike and not is_over and not run.finished and run.checkpoints():
            yield run


def why_not_resumable(run: Run) -> str | None:
    if not run.has_dataset:
        return f"its version, {run.record.dataset}, is gone"
    if not run.has_start:
        return f"the model that it began with, of run {run.record.started_from}, is gone"
    return why_overruled(run)


def why_overruled(run: Run) -> str | None:
    """Say how a person has turned away from a run's data or from its start, if they have."""
    record = run.record
    if versions.is_rejected(run.store, record.dataset):
        return f"its version, {record.dataset}, was rolled back"
    chosen = [
        switch.run for switch in promotions.history(run.store) if switch.by_hand and switch.time > run.created
    ]
    if record.started_from and chosen and chosen[-1] not in (record.started_from, record.id):
        return f"it builds on run {record.started_from}, and run {chosen[-1]} was then chosen by hand"
    return None


def _on_version(store: Store, runs: list[Run], dataset: str, settings: RunSettings, is_trial: bool) -> Run:
    parent = None
    if settings.get("train", {}).get("init_from") and (model := promotions.current(store)):
        parent, record = Parent(model.run, model.switch.folder), model.run.record
        if record.dataset == dataset and not is_trial:
            if _without_init_from(record.settings) == _without_init_from(settings):
                return model.run
            # Other settings on the same data start where the model did. Otherwise each attempt would build on
            # the last, and seem better for the extra steps alone.
            parent = _parent_of(model.run, otherwise=parent)
    if parent:
        if parent.run.record.settings.get("model") != settings.get("model"):
            raise InputError(
                f"train.init_from is latest, but `model` is not what run {parent.run.record.id} had. "
                "Put it back, or remove init_from to start afresh."
            )
        if "revision" in settings:  # its weights come from the parent's revision, wherever the hub is now
            settings = settings | {"revision": _revision_of(parent.run, settings)}

    parent_id, folder = (parent.run.record.id, parent.folder) if parent else (None, LAST)
    for run in runs:
        record = run.record
        # Release 0.1.0 recorded no revision, and left the parent out of the id.
        wanted = settings if run.revision else _without_revision(settings)
        found = record.dataset, record.settings, record.started_from, record.parent_folder
        if found == (dataset, wanted, parent_id, folder) and run.has_begun:
            return run
    id = digest(dataset, settings, *([parent_id, folder] if parent else []))[:12]
    if any(run.record.id == id and run.has_begun for run in runs):
        id = digest(id)[:12]  # 0.1.0 gave it to a run that has a parent
    record = RunRecord(
        id=id,
        dataset=dataset,
        settings=settings,
        started_from=parent_id,
        parent_folder=folder,
        format=RUN_FORMAT,
    )
    return Run(store, record)


def _parent_of(run: Run, otherwise: Parent) -> Parent | None:
    """Return the model that a run began with, or `otherwise` if that is gone."""
    if not run.record.started_from:
        return None
    if run.has_start and (parent := Run.load(run.store, run.record.started_from)):
        return Parent(parent, run.record.parent_folder)
    return otherwise


def _without_revision(settings: RunSettings) -> RunSettings:
    return {key: value for key, value in settings.items() if key != "revision"}


def _without_init_from(settings: RunSettings) -> RunSettings:
    train = {key: value for key, value in settings.get("train", {}).items() if key != "init_from"}
    return _without_revision(settings) | {"train": train}


def _revision_of(run: Run, settings: RunSettings) -> str:
    """Return the revision that a run began with. Release 0.1.0 recorded none, but left it in the cache."""
    return run.revision or cached_revision(settings["model"]["path"]) or settings["revision"]
