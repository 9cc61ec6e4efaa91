"""An output's journal: an entry for each time that a recipe was run on it, or its model or dataset was switched."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field, ValidationError

from lmcore.preparation.changes import Change, FileCounts, Growth
from lmcore.preparation.guard import Held
from lmcore.runs.records import Scored
from lmcore.storage import layout, locks
from lmcore.storage.store import Store, Stored

IDLE_ENTRIES_KEPT = 500  # an entry that changed nothing goes once this many are newer
TIDIED_AT_ONCE = 20
LOCK_PREFIX = "entry-"

Command = Literal["pipeline", "prepare", "train", "sweep", "promote", "rollback", "accept", "dismiss"]
State = Literal[
    "waiting",
    "running",
    "completed",
    "unchanged",
    "not promoted",
    "held back",
    "failed",
    "cancelled",
    "paused",
    "crashed",
]
Unit = Literal["bytes", "steps"]
KILLED = "Its process was killed. The next run resumes its work."


def now() -> datetime:
    return datetime.now(UTC)


class Stage(Stored):
    name: str
    started: datetime


class Progress(Stored):
    """How far the present stage has come."""

    title: str
    done: int
    total: int
    unit: Unit
    seconds_left: float | None
    detail: str = ""


class DatasetEntry(Stored):
    id: str
    previous: str | None
    documents: int  # with the vision samples
    tokens: int
    files: FileCounts
    growth: dict[str, Growth]  # by source
    changes: list[Change]
    more_changes: bool
    rejected: str | None


class ModelEntry(Scored):
    promoted: bool
    reason: str
    verdict: str  # in two or three words


class Entry(Stored):
    id: str = Field(default_factory=lambda: str(uuid.uuid4()))  # of the flow run, if Prefect ran it
    command: Command
    name: str | None = None
    overrides: list[str] = Field(default_factory=list)
    started_by: Literal["schedule", "dashboard", "command", "python"] = "command"
    started: datetime = Field(default_factory=now)
    ended: datetime | None = None
    state: State = "running"
    summary: str = ""  # such as "+290 documents, model 3% better"
    message: str = ""  # the outcome in sentences. For a failure, its cause and the way out
    stages: list[Stage] = Field(default_factory=list)
    progress: Progress | None = None
    notes: list[str] = Field(default_factory=list)
    dataset: DatasetEntry | None = None
    held: Held | None = None
    # The training runs that it trained or decided on. Of a sweep's, the best is last.
    runs: list[str] = Field(default_factory=list)
    model: ModelEntry | None = None
    switched: Literal["model", "dataset"] | None = None
    settles: str | None = None  # the file of the entry whose trouble was accepted or dismissed

    @property
    def file(self) -> str:
        return f"{layout.JOURNAL}/{self.started:%Y%m%dT%H%M%S%f}-{self.id}.json"

    @property
    def lock(self) -> str:
        """Its process holds this until the entry has its last state."""
        return LOCK_PREFIX + self.id

    @property
    def is_switch(self) -> bool:
        """Whether it is something that a person did, and no run."""
        return self.command in ("promote", "rollback", "accept", "dismiss")

    @property
    def changed_nothing(self) -> bool:
        is_new_version = self.dataset is not None and self.dataset.id != self.dataset.previous
        return not (is_new_version or self.runs or self.is_switch or self.state == "running")


def save(store: Store, entry: Entry) -> None:
    store.write(entry.file, entry.model_dump_json().encode(), scratch=layout.LOCKS)


def files(store: Store) -> list[str]:
    """Return the entries' files, newest first."""
    names = filter(layout.JOURNAL_FILE.fullmatch, store.names(layout.JOURNAL))
    return [f"{layout.JOURNAL}/{name}" for name in sorted(names, reverse=True)]


def read(store: Store, names: Sequence[str]) -> list[Entry]:
    """Return the entries in these files. A damaged one is left out, since nothing depends on it."""
    entries = []
    for content in store.read_each(names):
        with suppress(ValidationError, FileNotFoundError):
            entries.append(_as_it_stands(store, Entry.model_validate_json(content)))
    return entries


def find(store: Store, id: str) -> Entry | None:
    """Return the last entry with this id. A flow run that was retried or resumed has several."""
    return next(iter(read(store, [name for name in files(store) if name.endswith(f"-{id}.json")])), None)


def tidy(store: Store) -> None:
    """Remove the locks of killed runs, and old entries that changed nothing, or frequent runs would fill the disk."""
    locks.remove_abandoned(store, LOCK_PREFIX)
    for entry in read(store, files(store)[IDLE_ENTRIES_KEPT:][:TIDIED_AT_ONCE]):
        if entry.changed_nothing:
            store.remove(entry.file)


def _as_it_stands(store: Store, entry: Entry) -> Entry:
    """Return an entry, as crashed if its process has gone without ending it."""
    if entry.state != "running":
        return entry
    is_last_attempt = entry.file == next((name for name in files(store) if entry.id in name), None)
    if is_last_attempt and locks.is_held(store, entry.lock):
        return entry
    entry = Entry.model_validate_json(store.read(entry.file))  # it may have ended just now
    if entry.state != "running":
        return entry
    last_written = datetime.fromtimestamp(store.modified(entry.file), UTC)
    return entry.model_copy(
        update={"state": "crashed", "summary": "Crashed", "message": KILLED, "ended": last_written}
    )
