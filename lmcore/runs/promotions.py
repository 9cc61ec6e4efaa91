"""Which run is the output's model. promotions.json is the record, and the `model` link only mirrors it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from pydantic import ValidationError

from lmcore.base.errors import DamagedError, InputError
from lmcore.runs.records import LAST
from lmcore.runs.run import Run, all_runs, model_folder, now
from lmcore.storage import layout, locks
from lmcore.storage.store import Store, Stored


class Switch(Stored):
    """One change of the model."""

    time: str
    action: Literal["promote", "rollback"]
    run: str  # the model from then on
    folder: str  # which of that run's models
    by_hand: bool

    @property
    def model_folder(self) -> str:
        return model_folder(self.run, self.folder)


class _History(Stored):
    switches: list[Switch]


class Model(NamedTuple):
    run: Run
    switch: Switch  # that promoted it


def history(store: Store) -> list[Switch]:
    """Return every change of the model, oldest first."""
    try:
        return _History.model_validate_json(store.read(layout.PROMOTIONS)).switches
    except (FileNotFoundError, NotADirectoryError):
        return _history_from_link(store)
    except ValidationError:
        raise DamagedError(
            f"{store.path(layout.PROMOTIONS)} is damaged. Put it back from a backup, or delete it to go on from "
            "the run that `model` points to."
        ) from None


def active(store: Store) -> list[Switch]:
    """Return the promotions that no rollback has undone, newest first. The first is the model."""
    return still_active(history(store))


def still_active(switches: list[Switch]) -> list[Switch]:
    stack: list[Switch] = []
    for switch in switches:
        if switch.action == "promote":
            stack.insert(0, switch)
        else:
            while stack and stack[0].run != switch.run:
                del stack[0]
    return stack


def usable_models(store: Store) -> Iterator[Model]:
    """Yield the promoted models whose files are still there, newest first."""
    for switch in active(store):
        if (run := Run.load(store, switch.run)) and run.has_model(switch.folder):
            yield Model(run, switch)


def current(store: Store) -> Model | None:
    """Return the model. If its files are gone, the one before stands in."""
    return next(usable_models(store), None)


@contextmanager
def switching(store: Store, doing: str) -> Iterator[None]:
    """Hold the model's lock. Afterwards the link mirrors the record, even if a kill once left it behind."""
    with locks.wait_and_hold(store, locks.MODEL_LOCK, doing):
        yield
        if (model := current(store)) and store.target(layout.MODEL) != model.switch.model_folder:
            # Until promotions.json is written, the link is the only record of the model.
            if not store.exists(layout.PROMOTIONS):
                _save(store, history(store))
            store.point(layout.MODEL, model.switch.model_folder, layout.LOCKS)


def promote(run: Run, folder: str, by_hand: bool) -> None:
    """Make one of a run's models the output's. Call it within `switching`."""
    _append(
        run.store, Switch(time=now(), action="promote", run=run.record.id, folder=folder, by_hand=by_hand)
    )


def roll_back(store: Store) -> Model:
    """Return to the model before. Call it within `switching`."""
    earlier = model_before(store)
    _append(store, earlier.switch.model_copy(update={"time": now(), "action": "rollback", "by_hand": True}))
    return earlier


def model_before(store: Store) -> Model:
    """Return the model that a rollback would return to, or raise InputError."""
    if not (promoted := active(store)):
        raise InputError(f"There is no model in {store.root}, so there is nothing to roll back.")
    earlier = next((model for model in usable_models(store) if model.switch.run != promoted[0].run), None)
    if not earlier:
        why = "the earlier models' weights were removed" if promoted[1:] else "there was no model before it"
        raise InputError(
            f"Run {promoted[0].run} stays the model, since {why}. "
            "`lmcore promote` can switch to another run that has its weights."
        )
    return earlier


def _append(store: Store, switch: Switch) -> None:
    _save(store, [*history(store), switch])


def _save(store: Store, switches: list[Switch]) -> None:
    content = _History(switches=switches).model_dump_json(indent=2)
    store.write(layout.PROMOTIONS, content.encode(), durable=True, scratch=layout.LOCKS)


def _history_from_link(store: Store) -> list[Switch]:
    """Return the history of an output of release 0.1.0, where each finished run became the model."""
    target = store.target(layout.MODEL)
    if target == layout.MODEL and not store.exists(f"{layout.MODEL}/config.json"):
        return []
    runs = [run for run in all_runs(store) if run.record.outcome]
    if target == layout.MODEL:
        target = _source_of_copy(store, runs).model_folder
    id, _, folder = os.path.normpath(target).rpartition(f"{layout.RUNS}/")[2].partition("/")
    time = linked.created if (linked := Run.load(store, id)) else ""
    earlier = [
        (run.created, run.record.id, LAST) for run in runs if not run.record.created and run.created < time
    ]
    return [
        Switch(time=time, action="promote", run=id, folder=folder or LAST, by_hand=False)
        for time, id, folder in [*earlier, (time, id, folder)]
    ]


def _source_of_copy(store: Store, runs: list[Run]) -> Run:
    """Return the run whose model is in `model`, where a copy of the output has a folder in place of the link."""

    def checksums(folder: str) -> list[str]:
        names = [name for name in store.names(folder) if name.endswith(".safetensors")]
        return [store.describe(f"{folder}/{name}").checksum for name in names]

    copied = checksums(layout.MODEL)
    for run in reversed(runs):
        if copied and checksums(run.model_folder) == copied:
            return run
    raise DamagedError(
        f"{store.path(layout.MODEL)} is a folder that no run here made, but should be a link to one. "
        "Move it away, then choose the model with `lmcore promote`."
    )
