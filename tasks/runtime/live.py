"""Which runs are alive. Each holds a lock until its process ends, so none is ever wrongly taken for dead."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from uuid import UUID

from tasks.runtime.home import RECORD_EVERY_SECONDS, home

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient

TRACKING = "LMCORE_TRACK_RUNS"  # set where runs are recorded by the server of LMCORE_HOME


class Live(NamedTuple):
    id: UUID
    pid: int
    recipe: str
    alive: bool


def hold_for_life(path: Path, content: object) -> int:
    """Returns the descriptor that holds the lock. The file is locked before it has its name."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.write(descriptor, json.dumps(content).encode())
    draft.replace(path)
    return descriptor


def read_held(path: Path) -> tuple[dict, bool] | None:
    """What the file says, and whether its writer still lives."""
    with suppress(FileNotFoundError, ValueError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return json.load(file), True
        return json.load(file), False
    return None


def announce(flow_run_id: UUID | str, recipe: str) -> None:
    if os.environ.get(TRACKING):
        hold_for_life(
            home() / "live" / str(flow_run_id), {"pid": os.getpid(), "recipe": os.path.realpath(recipe)}
        )


def own_runs() -> list[Live]:
    return (
        [run for run in announced() if run.alive and run.pid == os.getpid()]
        if os.environ.get(TRACKING)
        else []
    )


def withdraw() -> None:
    """This process's runs have recorded their own ends."""
    for run in own_runs():
        (home() / "live" / str(run.id)).unlink(missing_ok=True)


def announced() -> Iterator[Live]:
    for path in home().glob("live/[!.]*"):
        if found := read_held(path):
            yield Live(UUID(path.name), found[0]["pid"], found[0]["recipe"], found[1])


def close_run(client: "SyncPrefectClient", id: UUID, cancelled: bool = False) -> None:
    """Give a run whose process has ended its true state, if it could not do so itself."""
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
    from prefect.exceptions import ObjectNotFound
    from prefect.states import Cancelled, Crashed, State

    with suppress(ObjectNotFound):
        state = client.read_flow_run(id).state
        cancelled = bool(state and (state.is_cancelling() or (cancelled and not state.is_completed())))
        if cancelled or not (state and state.is_final()):
            ended: State = (
                Cancelled(message="Cancelled.")
                if cancelled
                else Crashed(message="Its process was killed. The next run resumes its work.")
            )
            client.set_flow_run_state(id, ended, force=True)
            # Until the server has stored what it last heard of the tasks.
            time.sleep(1.5 * RECORD_EVERY_SECONDS)
            for task in client.read_task_runs(flow_run_filter=FlowRunFilter(id=FlowRunFilterId(any_=[id]))):
                if not (task.state and task.state.is_final()):
                    client.set_task_run_state(task.id, Cancelled() if cancelled else Crashed(), force=True)
    (home() / "live" / str(id)).unlink(missing_ok=True)
