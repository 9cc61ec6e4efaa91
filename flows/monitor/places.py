"""The outputs that the monitor knows: those that are served, and those that someone ran by hand.

A request names an output only by its key here, so none can reach another folder.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import UUID

from pydantic import TypeAdapter

from lmcore.base.errors import LmcoreError, is_transient
from lmcore.base.hashing import digest
from lmcore.base.urls import is_url
from lmcore.recipe import Recipe
from lmcore.report import journal
from lmcore.report.journal import Entry
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store, Stored
from tasks.runtime import live
from tasks.runtime.home import home

if TYPE_CHECKING:
    from prefect.client.schemas.objects import FlowRun

PREFIX = "/lmcore"
URL_VARIABLE = "LMCORE_MONITOR_URL"  # set for served runs, if Prefect's pages are on another server
SERVED_FILE, REMEMBERED = "served.json", "outputs"  # in LMCORE_HOME


class Served(Stored):
    """What the supervisor knows of a recipe. It passes this on, so that a page need not ask Prefect."""

    name: str
    file: str
    output: str
    schedule: str  # in words
    flow: str
    deployments: dict[str, UUID]  # by flow
    problem: str | None
    next_run: datetime | None
    under_way: list[UUID]  # started or due
    failure: Entry | None  # its last run, if that failed before it reached the output


_SERVED = TypeAdapter(list[Served])


class _Remembered(Stored):
    name: str
    file: str
    output: str


@dataclass(frozen=True)
class Place:
    name: str
    file: str  # the recipe
    output: str
    served: Served | None = None

    @property
    def key(self) -> str:
        return (
            f"{re.sub('[^a-z0-9]+', '-', self.name.lower()).strip('-')}-{digest(self.name, self.output)[:6]}"
        )

    @property
    def url(self) -> str:
        return f"{PREFIX}/recipes/{self.key}"

    @property
    def store(self) -> Store:
        return open_store(self.output)


def name_of(file: Path, profile: str | None) -> str:
    return "-".join(filter(None, [file.stem, profile]))


def run_url(id: UUID) -> str | None:
    """Return where Prefect's pages should link to for a run, if a monitor may be serving beside them."""
    if url := os.environ.get(URL_VARIABLE):
        return f"{url}/runs/{id}"
    return f"{PREFIX}/runs/{id}" if os.environ.get(live.TRACKING_VARIABLE) else None


def remember(recipe: Recipe, profile: str | None) -> None:
    record = _Remembered(name=name_of(recipe.file, profile), file=str(recipe.file), output=recipe.output)
    with suppress(LmcoreError, OSError):  # a worker may have no home to write to
        Store(home()).save_record(f"{REMEMBERED}/{digest(recipe.output)}", record, scratch="scratch")


def publish(served: list[Served]) -> None:
    Store(home()).write(SERVED_FILE, _SERVED.dump_json(served), scratch="scratch")


def all_places() -> list[Place]:
    """Return the served recipes, and then the outputs of runs by hand that are still there."""
    store = Store(home())
    served = _SERVED.validate_json(next(store.read_each([SERVED_FILE])) or b"[]")
    places = [Place(one.name, one.file, one.output, one) for one in served]
    names = [f"{REMEMBERED}/{name}" for name in store.names(REMEMBERED)]
    for one in sorted(filter(None, store.load_records(names, _Remembered)), key=lambda one: one.name):
        if all(one.output != recipe.output for recipe in served) and _may_exist(one.output):
            places.append(Place(one.name, one.file, one.output))
    return places


def find_entry(id: str) -> tuple[Place, Entry] | None:
    for place in sorted(all_places(), key=lambda place: is_url(place.output)):
        try:
            if entry := journal.find(place.store, id):
                return place, entry
        except Exception as error:  # one output that cannot be reached must not hide the others' runs
            if not (isinstance(error, LmcoreError | OSError) or is_transient(error)):
                raise
    return None


def entry_of(run: "FlowRun", flow: str) -> Entry:
    """Describe a run that is in no journal, since it has not begun, or ended before it reached its output."""
    assert run.state
    states = {"SCHEDULED": "waiting", "PENDING": "waiting", "RUNNING": "running", "CANCELLING": "running"}
    state = states.get(run.state.type.value, run.state.type.value.lower())
    return Entry.model_validate(
        {
            "id": str(run.id),
            "command": flow,
            "started_by": "schedule"
            if run.auto_scheduled
            else "dashboard"
            if run.deployment_id
            else "command",
            "started": run.start_time or run.expected_start_time or run.created,
            "ended": run.state.timestamp if run.state.is_final() else None,
            "state": state,
            "message": run.state.message or "",
        }
    )


def _may_exist(output: str) -> bool:
    return is_url(output) or os.path.isdir(output)
