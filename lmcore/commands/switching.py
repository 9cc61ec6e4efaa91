"""`lmcore promote` and `lmcore rollback`: changing the model or the dataset by hand."""

from typing import Literal

from lmcore.base.errors import InputError
from lmcore.dataset import versions
from lmcore.runs import promotions
from lmcore.runs.results import status_of
from lmcore.runs.run import all_runs, find_run, starts
from lmcore.storage import layout, locks
from lmcore.storage.opening import open_output
from lmcore.storage.store import Store, Stored


class Switched(Stored):
    what: Literal["model", "dataset"]
    action: Literal["promote", "rollback"]
    current: str  # a run's id, or a version's
    previous: str | None
    model_trained_on_previous: bool = False  # of a dataset


def promote(output: str, wanted: str) -> Switched:
    """Make a run the model. Given a version's id, make that the dataset, which also undoes its rollback."""
    store = open_output(output)
    ids = {id for id in store.names(layout.VERSIONS) + store.names(layout.REJECTED) if starts(id, wanted)}
    if len(ids) == 1:
        return _promote_version(store, ids.pop())
    with promotions.switching(store, "promoting a run"):
        run, previous = find_run(all_runs(store), wanted), _current_run(store)
        if not run.finished:
            why = status_of(run, promotions.history(store))[1]
            if run.record.outcome:
                why = "Its weights were removed."
            raise InputError(f"Run {run.label} has no model to promote. {why}")
        if previous != run.record.id:
            promotions.promote(run, run.scored_folder, by_hand=True)
    return Switched(what="model", action="promote", current=run.record.id, previous=previous)


def roll_back_model(output: str) -> Switched:
    store = open_output(output)
    with promotions.switching(store, "rolling the model back"):
        previous = next((switch.run for switch in promotions.active(store)), None)
        model = promotions.roll_back(store)
    return Switched(what="model", action="rollback", current=model.run.record.id, previous=previous)


def roll_back_dataset(output: str) -> Switched:
    store = open_output(output)
    with locks.hold(store, locks.DATASET_LOCK, "rolling the dataset back"):
        previous, current = versions.roll_back(store)
    model = promotions.current(store)
    return Switched(
        what="dataset",
        action="rollback",
        current=current,
        previous=previous,
        model_trained_on_previous=model is not None and model.run.record.dataset == previous,
    )


def _promote_version(store: Store, id: str) -> Switched:
    with locks.hold(store, locks.DATASET_LOCK, "switching the dataset"):
        previous = versions.current_id(store)
        if not versions.intact_manifest(store, layout.version(id)):
            raise InputError(
                f"Version {id} is no longer stored whole. `lmcore prepare` makes it again from its sources."
            )
        versions.switch_to(store, id, store.current_revision())
    return Switched(what="dataset", action="promote", current=id, previous=previous)


def _current_run(store: Store) -> str | None:
    model = promotions.current(store)
    return model.run.record.id if model else None
