"""`lmcore promote` and `lmcore rollback`: changing the model or the dataset by hand."""

from typing import Any, Literal

from pydantic import Field

from lmcore.base.errors import InputError
from lmcore.dataset import versions
from lmcore.report import journal
from lmcore.report.page import write_report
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
    entry: str | None = Field(None, exclude=True)  # in the journal, unless nothing changed

    @property
    def sentence(self) -> str:
        kind = "run" if self.what == "model" else "version"
        if self.current == self.previous:
            return f"The {self.what} is {kind} {self.current} already."
        instead = f", in place of {kind} {self.previous}" if self.previous else ""
        return f"The {self.what} is now {kind} {self.current}{instead}."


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
    return _recorded(
        store, Switched(what="model", action="promote", current=run.record.id, previous=previous)
    )


def roll_back_model(output: str) -> Switched:
    store = open_output(output)
    with promotions.switching(store, "rolling the model back"):
        previous = next((switch.run for switch in promotions.active(store)), None)
        model = promotions.roll_back(store)
    return _recorded(
        store, Switched(what="model", action="rollback", current=model.run.record.id, previous=previous)
    )


def roll_back_dataset(output: str) -> Switched:
    store = open_output(output)
    with locks.hold(store, locks.DATASET_LOCK, "rolling the dataset back"):
        previous, current = versions.roll_back(store)
    model = promotions.current(store)
    switched = Switched(
        what="dataset",
        action="rollback",
        current=current,
        previous=previous,
        model_trained_on_previous=model is not None and model.run.record.dataset == previous,
    )
    return _recorded(store, switched)


def record(store: Store, command: journal.Command, summary: str, message: str, **fields: Any) -> str:
    """Add what was done by hand to the journal and the report, and return the entry's id."""
    entry = journal.Entry(
        command=command, ended=journal.now(), state="completed", summary=summary, message=message, **fields
    )
    journal.save(store, entry)
    write_report(store)
    return entry.id


def _recorded(store: Store, switched: Switched) -> Switched:
    if switched.current == switched.previous:
        return switched
    done = "promoted" if switched.action == "promote" else "rolled back"
    entry = record(
        store,
        switched.action,
        f"{switched.what.capitalize()} {done}",
        switched.sentence,
        switched=switched.what,
    )
    return switched.model_copy(update={"entry": entry})


def _promote_version(store: Store, id: str) -> Switched:
    with locks.hold(store, locks.DATASET_LOCK, "switching the dataset"):
        previous = versions.current_id(store)
        if not versions.intact_manifest(store, layout.version(id)):
            raise InputError(
                f"Version {id} is no longer stored whole. `lmcore prepare` makes it again from its sources."
            )
        versions.switch_to(store, id, store.current_revision())
    return _recorded(store, Switched(what="dataset", action="promote", current=id, previous=previous))


def _current_run(store: Store) -> str | None:
    model = promotions.current(store)
    return model.run.record.id if model else None
