"""Training in several processes on this machine.

They meet through a file, because torchrun would listen on every interface, and with no password.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Annotated

from pydantic import Field, TypeAdapter

from lmcore.base import stopping
from lmcore.base.errors import InputError, LmcoreError
from lmcore.base.machine import available_cores
from lmcore.recipe import Recipe
from lmcore.runs.events import ErrorEvent, Event, Listener

GRACE_SECONDS = 10  # for the others to say why and give up the run's lock, once one process has failed


def train_in_processes(recipe: Recipe, run_id: str, on_event: Listener) -> None:
    """Start a worker for each of `train.processes`, pass on their events, and raise the first one's error."""
    errors: list[ErrorEvent] = []
    failed: list[subprocess.Popen] = []
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(Path(folder, "log").open("w+", errors="replace"))
        stack.enter_context(stopping.deferring_signals())
        reading, writing = os.pipe()
        with open(reading, "rb") as events:
            workers: list[subprocess.Popen] = []
            stack.push(lambda _, error, __: _stop(workers, now=isinstance(error, KeyboardInterrupt)))
            with open(writing, "wb") as output:
                for rank in range(recipe.train.processes):
                    workers.append(_start_worker(recipe, run_id, rank, f"{folder}/rendezvous", output, log))
            _send_recipe(recipe, workers)
            watcher = threading.Thread(target=_watch, args=[workers, failed], daemon=True)
            watcher.start()
            for event in _read_events(events):
                if isinstance(event, ErrorEvent):
                    errors.append(event)
                else:
                    on_event(event)
        watcher.join()
        if errors:
            raise _as_exception(errors[0])
        if failed:
            log.seek(0)
            raise LmcoreError(
                f"A training process failed: {_describe_failure(failed, log.read())}. "
                "The same command resumes from the last checkpoint."
            )


def _start_worker(
    recipe: Recipe, run_id: str, rank: int, rendezvous_file: str, output: IO, log: IO
) -> subprocess.Popen:
    processes = recipe.train.processes
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    environment = {
        "OMP_NUM_THREADS": str(max(1, available_cores() // processes)),
        **os.environ,
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes)),
    }
    command = [sys.executable, "-P", "-m", "lmcore.training.worker", "-"]
    command += ["--meet-at", rendezvous_file, "--run", run_id]
    # In a session of its own, so that Ctrl-C does not reach a process that is still starting.
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=log, start_new_session=True
    )


def _send_recipe(recipe: Recipe, workers: list[subprocess.Popen]) -> None:
    """Send the recipe through a pipe and never a file, since the recipe's paths may hold passwords."""
    line = recipe.model_dump_json(exclude_unset=True, exclude={"profiles"}).encode() + b"\n"
    for worker in workers:
        assert worker.stdin
        with suppress(BrokenPipeError):  # it has failed already
            worker.stdin.write(line)
            worker.stdin.flush()


def _read_events(lines: IO[bytes]) -> Iterator[Event | ErrorEvent]:
    adapter: TypeAdapter = TypeAdapter(Annotated[Event | ErrorEvent, Field(discriminator="event")])
    for line in lines:
        with suppress(ValueError):  # a library may print to the same pipe
            yield adapter.validate_python(json.loads(line))


def _ask_to_stop(workers: list[subprocess.Popen]) -> None:
    for worker in workers:
        assert worker.stdin
        with suppress(BrokenPipeError):
            worker.stdin.close()


def _stop(workers: list[subprocess.Popen], now: bool) -> None:
    """Stop the workers and wait for them. `now` is for a second Ctrl-C, which does not wait for a checkpoint."""
    _ask_to_stop(workers)
    for worker in workers:
        if now:
            worker.kill()
        worker.wait()


def _watch(workers: list[subprocess.Popen], failed: list[subprocess.Popen]) -> None:
    """Pass on a request to stop. Once a process fails, end the others, which might wait for it for ever."""
    deadline = None
    while True:
        statuses = [worker.poll() for worker in workers]
        if deadline is None and any(statuses):
            failed += [worker for worker in workers if worker.returncode]
            deadline = time.monotonic() + GRACE_SECONDS
        if None not in statuses:
            return
        if stopping.requested.is_set():
            _ask_to_stop(workers)
        if deadline and time.monotonic() > deadline:
            for worker in workers:
                worker.kill()
        time.sleep(0.1)


def _as_exception(event: ErrorEvent) -> Exception:
    if event.errno is not None:  # as it would be in one process, so that it is retried
        return OSError(event.errno, event.text)
    return InputError(event.text) if event.status == InputError.exit_status else LmcoreError(event.text)


def _describe_failure(failed: list[subprocess.Popen], log: str) -> str:
    for worker in failed:
        if worker.returncode < 0:
            last_line = "".join(log.strip().splitlines()[-1:])[:300]
            hint = last_line if worker.returncode == -signal.SIGABRT else "perhaps for lack of memory"
            return f"it got {signal.Signals(-worker.returncode).name} ({hint})"
    errors = (line.strip()[:300] for line in log.splitlines() if "Error" in line)
    return next(errors, f"its exit status was {failed[0].returncode}")
