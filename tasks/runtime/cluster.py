"""Running tasks on Dask: reaching the cluster, checking its workers, and saying what went wrong there."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from prefect import Task
from prefect.futures import PrefectFuture

from lmcore.base import stopping
from lmcore.base.errors import InputError, LmcoreError, needs_extra
from lmcore.base.urls import is_url
from lmcore.recipe import Recipe
from lmcore.storage.layout import MARKER
from tasks.runtime.batching import Batch, BatchResult
from tasks.runtime.failures import unwrap
from tasks.runtime.prefect_internals import wrapped_future
from tasks.runtime.progress import say

try:
    from distributed import KilledWorker
    from distributed.client import FutureCancelledError
    from prefect_dask import DaskTaskRunner
except ImportError:
    raise InputError(needs_extra("`cluster`", "dask")) from None

CONNECT_SECONDS = 20
WAIT_FOR_WORKERS_SECONDS = 900  # long enough for a cluster that starts machines on demand


@contextmanager
def connect(recipe: Recipe) -> Iterator["Cluster"]:
    local = {
        "n_workers": recipe.worker_count,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": 0,  # one worker's share of the machine may be too little for the merge
        "silence_logs": logging.CRITICAL,  # a failure is reported once, by the command
        # Each gets our `tasks`, and a process group of its own: Ctrl-C is for the command, which then closes them.
        "preload": ["import os, lmcore.__main__\nos.setpgrp()"],
    }
    where = {"cluster_kwargs": local} if recipe.cluster == "local" else {"address": recipe.cluster}
    with DaskTaskRunner(**where, client_kwargs={"timeout": CONNECT_SECONDS}) as runner:
        try:
            client = runner.client
        except OSError as error:
            raise LmcoreError(f"Cannot reach the Dask scheduler at {recipe.cluster}: {error}") from None
        yield Cluster(recipe, runner, client)


class Cluster:
    def __init__(self, recipe: Recipe, runner: Any, client: Any) -> None:
        self.address, self.runner, self.client = recipe.cluster, runner, client
        paths = [
            f"{recipe.output}/{MARKER}",
            *(path for files in recipe.inputs.values() for path in files.path),
        ]
        self._shared = [path for path in paths if not is_url(path) and os.path.exists(path)]
        self._probe = _make_probe()
        self._our_code, _ = self._probe([])
        self._checked: set[str] = set()
        self._no_workers_since: float | None = None

    def submit(self, task: Task, batch: Batch) -> PrefectFuture:
        with self._explaining_lost_scheduler():
            return self.runner.submit(task, {"batch": batch})

    def slots(self) -> int:
        """Return twice the threads that the cluster has now, so that each has its next task ready."""
        with self._explaining_lost_scheduler():
            threads = self.client.nthreads()
            self._check_workers(list(threads.keys() - self._checked))
        if threads:
            self._no_workers_since = None
        elif self._no_workers_since is None:
            self._no_workers_since = time.monotonic()
            say(f"The Dask scheduler at {self.address} has no workers. Waiting for some.")
        elif time.monotonic() - self._no_workers_since > WAIT_FOR_WORKERS_SECONDS:
            raise LmcoreError(
                f"The Dask scheduler at {self.address} has had no workers for {WAIT_FOR_WORKERS_SECONDS // 60} "
                "minutes. Start some, and run the same command again."
            )
        return max(1, 2 * sum(threads.values()))

    def result(self, batch: Batch, future: PrefectFuture) -> BatchResult:
        try:
            return unwrap(future.result(raise_on_failure=False))
        except KilledWorker:
            raise LmcoreError(
                f"Each worker that took the task `{batch.title}` died, perhaps for lack of memory "
                "or in a filter. Their logs may say more."
            ) from None
        except FutureCancelledError:
            raise self._lost_scheduler_error() from None

    def cancel(self, future: PrefectFuture) -> None:
        """Cancel a task. On a shared cluster, one that has started runs on, but it writes only whole files."""
        if self.client.status == "running":
            wrapped_future(future).cancel()
            if self.address == "local":
                self.client.run(stopping.request, on_error="ignore")

    def _check_workers(self, workers: list[str]) -> None:
        if not workers:
            return
        answers = self.client.run(self._probe, self._shared, workers=workers, on_error="ignore")
        for worker, (code, missing) in answers.items():
            if code != self._our_code:
                raise LmcoreError(
                    f"The Dask worker at {worker} has {'another' if code else 'no'} lmcore. Install the one that "
                    "this command has, and restart the worker."
                )
            if missing:
                raise LmcoreError(
                    f"The Dask worker at {worker} cannot see {missing[0].removesuffix(MARKER)}. Workers "
                    "need the sources and the output at the same paths, or in a bucket."
                )
            self._checked.add(worker)

    @contextmanager
    def _explaining_lost_scheduler(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a client whose scheduler is gone fails in many ways
            if self.client.status == "running" and not isinstance(error, OSError):
                raise
            raise self._lost_scheduler_error() from None

    def _lost_scheduler_error(self) -> LmcoreError:
        return LmcoreError(
            f"The Dask scheduler at {self.address} stopped answering, or cancelled the tasks. The same command "
            "carries on from the work that was finished."
        )


def _make_probe() -> Callable[[list[str]], tuple[str | None, list[str]]]:
    # Nested, so that it is sent whole and runs on a worker that has no lmcore.
    def probe(paths: list[str]) -> tuple[str | None, list[str]]:
        """Return a hash of the lmcore here, and those of `paths` that are not here."""
        import hashlib
        import importlib.util
        from pathlib import Path

        if not ((spec := importlib.util.find_spec("lmcore")) and spec.origin):
            return None, []
        root = Path(spec.origin).parents[1]
        files = sorted(file for package in ("lmcore", "tasks") for file in (root / package).rglob("*.py"))
        code = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
        return code, [path for path in paths if not Path(path).exists()]

    return probe
