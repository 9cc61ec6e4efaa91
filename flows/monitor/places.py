"""The outputs that the monitor knows: those that are served, and those that someone ran by hand.

A request names an output only by its key here, so none can reach another folder.
"""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID

from flows.monitor.served import Served, read_served
from lmcore.base.errors import LmcoreError, is_explainable
from lmcore.base.hashing import digest
from lmcore.base.urls import is_url
from lmcore.recipe import Recipe
from lmcore.report import journal
from lmcore.report.journal import Entry
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store, Stored
from tasks.runtime import live
from tasks.runtime.home import home

PREFIX = "/lmcore"
URL_VARIABLE = "LMCORE_MONITOR_URL"  # set for served runs, if Prefect's pages are on another server
REMEMBERED = "outputs"  # in LMCORE_HOME
REMEMBERED_SECONDS = 90 * 86400  # after its last run


class _Remembered(Stored):
    name: str
    file: str
    output: str


@dataclass(frozen=True)
class Place:
    """A recipe and its output, as the monitor lists them."""

    name: str
    file: str  # the recipe
    output: str
    served: Served | None = None

    @property
    def key(self) -> str:
        return f"{re.sub('[^a-z0-9]+', '-', self.name.lower()).strip('-')}-{digest(self.output)[:6]}"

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
    """List a recipe's output, and forget those that have long been unused."""
    record = _Remembered(name=name_of(recipe.file, profile), file=str(recipe.file), output=recipe.output)
    with suppress(LmcoreError, OSError):  # a worker may have no home to write to
        store = Store(home())
        store.save_record(f"{REMEMBERED}/{digest(recipe.output)}", record, scratch="scratch")
        for name in _remembered_files(store):
            if time.time() - store.modified(name) > REMEMBERED_SECONDS:
                store.remove(name)


def all_places() -> list[Place]:
    """Return the served recipes, and then the outputs of runs by hand that are still there."""
    store, served = Store(home()), read_served()
    places = [Place(one.name, one.file, one.output, one) for one in served]
    remembered = filter(None, store.load_records(_remembered_files(store), _Remembered))
    for one in sorted(remembered, key=lambda one: one.name):
        may_exist = is_url(one.output) or os.path.isdir(one.output)
        if may_exist and all(one.output != recipe.output for recipe in served):
            places.append(Place(one.name, one.file, one.output))
    return places


def find_place(key: str) -> Place | None:
    """Return the place with this key. Failing that, its output's hash will do, so that links outlast a new name."""
    of_output = [place for place in all_places() if place.key.rpartition("-")[2] == key.rpartition("-")[2]]
    return max(of_output, key=lambda place: place.key == key, default=None)


def find_entry(id: str) -> tuple[Place, Entry] | None:
    for place in sorted(all_places(), key=lambda place: is_url(place.output)):
        try:
            if entry := journal.find(place.store, id):
                return place, entry
        except Exception as error:  # one output that cannot be reached must not hide the others' runs
            if not is_explainable(error):
                raise
    return None


def _remembered_files(store: Store) -> list[str]:
    return [f"{REMEMBERED}/{name}" for name in store.names(REMEMBERED)]
