"""What the supervisor knows of each served recipe. It passes this on in a file, so that a page need not ask Prefect."""

from contextlib import suppress
from datetime import datetime
from uuid import UUID

from pydantic import TypeAdapter, ValidationError

from lmcore.report.journal import Entry
from lmcore.storage.store import Store, Stored
from tasks.runtime.home import home

FILE = "served.json"  # in LMCORE_HOME


class Served(Stored):
    name: str
    file: str
    output: str
    schedule: str  # in words
    flow: str
    deployments: dict[str, UUID]  # by flow
    problem: str | None
    next_run: datetime | None
    under_way: list[UUID]  # started or due
    paused: list[UUID]
    is_schedule_paused: bool
    failure: Entry | None  # its last run, if that failed before it reached the output


_LIST = TypeAdapter(list[Served])


def write_served(recipes: list[Served]) -> None:
    Store(home()).write(FILE, _LIST.dump_json(recipes), scratch="scratch")


def read_served() -> list[Served]:
    with suppress(FileNotFoundError, ValidationError):  # as before the first `lmcore serve` of this release
        return _LIST.validate_json(Store(home()).read(FILE))
    return []
