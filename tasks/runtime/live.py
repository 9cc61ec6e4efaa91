"""Tracking which runs are alive. A run holds a file lock until its process ends, so there is no timeout."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import UUID

from tasks.runtime.home import RECORD_EVERY_SECONDS, home

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.client.schemas.filters import FlowRunFilter

TRACKING_VARIABLE = "LMCORE_TRACK_RUNS"  # set where runs are recorded by the server of LMCORE_HOME


class TrackedRun(NamedTuple):
    id: UUID
    pid: int
    recipe: str
    alive: bool


def write_and_lock(path: Path, content: object) -> int:
    """Write JSON and return the descriptor that holds the file's lock. It is locked before it has its name."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.write(descriptor, json.dumps(content).encode())
    draft.replace(path)
    return descriptor


def read_lock_file(path: Path) -> tuple[Any, bool]:
    """Return the file's JSON, or None if it has none, and whether its writer still holds the lock."""
    with suppress(FileNotFoundError, ValueError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return json.load(file), True
        return json.load(file), False
    return None, False


def _lock_path(run_id: UUID | str) -> Path:
    return home() / "live" / str(run_id)


def track_run(flow_run_id: UUID | str, recipe: str) -> None:
    """Mark a run as alive until this process ends."""
    if os.environ.get(TRACKING_VARIABLE):
        write_and_lock(_lock_path(flow_run_id), {"pid": os.getpid(), "recipe": os.path.realpath(recipe)})


def announce_pending(run_id: UUID) -> None:
    """Track a run that has no process yet, so that it is closed as crashed if it never gets one."""
    os.close(write_and_lock(_lock_path(run_id), {"pid": 0, "recipe": ""}))


def untrack(run_id: UUID) -> None:
    _lock_path(run_id).unlink(missing_ok=True)


def tracked_runs() -> Iterator[TrackedRun]:
    for path in home().glob("live/[!.]*"):
        content, locked = read_lock_file(path)
        if content:
            yield TrackedRun(UUID(path.name), content["pid"], content["recipe"], alive=locked)


def runs_of_this_process() -> list[UUID]:
    if not os.environ.get(TRACKING_VARIABLE):
        return []
    return [run.id for run in tracked_runs() if run.alive and run.pid == os.getpid()]


def only_run(run_id: UUID) -> "FlowRunFilter":
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId

    return FlowRunFilter(id=FlowRunFilterId(any_=[run_id]))


def close_run(client: "SyncPrefectClient", run_id: UUID, cancelled: bool = False) -> None:
    """Give an ended run and its tasks their final state, if its process could not, and stop tracking it.

    A deployment's run that is paused, or due to be tried again, stays so.
    """
    from prefect.exceptions import ObjectNotFound
    from prefect.states import Cancelled, Crashed

    from lmcore.report.journal import KILLED

    with suppress(ObjectNotFound):
        run = client.read_flow_run(run_id)
        assert run.state
        is_waiting = run.state.is_paused() or run.state.is_scheduled()
        is_open = not (run.state.is_final() or (is_waiting and run.deployment_id))
        if is_open or (cancelled and run.state.is_crashed()):
            cancelled = cancelled or is_waiting or run.state.is_cancelling()
            final_state = Cancelled if cancelled else Crashed
            client.set_flow_run_state(
                run_id, final_state(message="Cancelled." if cancelled else KILLED), force=True
            )
            time.sleep(1.5 * RECORD_EVERY_SECONDS)  # until the server has stored the tasks' last states
            for task in client.read_task_runs(flow_run_filter=only_run(run_id)):
                if not (task.state and task.state.is_final()):
                    client.set_task_run_state(task.id, final_state(), force=True)
    untrack(run_id)
