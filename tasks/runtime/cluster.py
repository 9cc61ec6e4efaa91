"""Running tasks on Dask: reaching the cluster, vetting its workers, and saying what went wrong there."""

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
from lmcore.recipe import Recipe
from lmcore.storage.store import OUTPUT_MARKER
from tasks.runtime.batching import Batch, Done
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
        "preload": ["import os\nos.setpgrp()"],  # Ctrl-C is for the command, which then closes them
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
        paths = [f"{recipe.output}/{OUTPUT_MARKER}", *(p for one in recipe.inputs.values() for p in one.path)]
        self._shared = [path for path in paths if "://" not in path and os.path.exists(path)]
        self._look_around = _inspector()
        self._our_code, _ = self._look_around([])
        self._vetted: set[str] = set()
        self._alone_since: float | None = None

    def submit(self, stage: Task, batch: Batch) -> PrefectFuture:
        with self._expecting_the_scheduler():
            return self.runner.submit(stage, {"batch": batch})

    def slots(self) -> int:
        """Asked again and again, since workers come and go. Twice as many keeps each one's next task ready."""
        with self._expecting_the_scheduler():
            threads = self.client.nthreads()
            self._vet(list(threads.keys() - self._vetted))
        if threads:
            self._alone_since = None
        elif self._alone_since is None:
            self._alone_since = time.monotonic()
            say(f"The Dask scheduler at {self.address} has no workers. Waiting for some.")
        elif time.monotonic() - self._alone_since > WAIT_FOR_WORKERS_SECONDS:
            raise LmcoreError(
                f"The Dask scheduler at {self.address} has had no workers for {WAIT_FOR_WORKERS_SECONDS // 60} "
                "minutes. Start some, and run the same command again."
            )
        return max(1, 2 * sum(threads.values()))

    def result(self, stage: Task, batch: Batch, future: PrefectFuture) -> Done:
        try:
            return future.result()
        except KilledWorker:
            raise LmcoreError(
                f"Each worker that took the task `{stage.name} {batch.label}` died, perhaps for lack of memory "
                "or in a filter. Their logs may say more."
            ) from None
        except FutureCancelledError:
            raise self._lost() from None

    def abandon(self, future: Any) -> None:
        """On a cluster that others may share, a task that has started runs on. All that it writes is whole."""
        if self.client.status == "running":
            future.wrapped_future.cancel()
            if self.address == "local":
                self.client.run(stopping.request, on_error="ignore")

    def _vet(self, workers: list[str]) -> None:
        found = (
            self.client.run(self._look_around, self._shared, workers=workers, on_error="ignore")
            if workers
            else {}
        )
        for worker, (code, missing) in found.items():
            if code != self._our_code:
                raise LmcoreError(
                    f"The Dask worker at {worker} has {'another' if code else 'no'} lmcore. Install the one that "
                    "this command has, and restart the worker."
                )
            if missing:
                raise LmcoreError(
                    f"The Dask worker at {worker} cannot see {missing[0].removesuffix(OUTPUT_MARKER)}. Workers "
                    "need the sources and the output at the same paths, or in a bucket."
                )
            self._vetted.add(worker)

    @contextmanager
    def _expecting_the_scheduler(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a client whose scheduler is gone fails in many ways
            if self.client.status == "running" and not isinstance(error, OSError):
                raise
            raise self._lost() from None

    def _lost(self) -> LmcoreError:
        return LmcoreError(
            f"The Dask scheduler at {self.address} stopped answering, or cancelled the tasks. The same command "
            "carries on from the work that was finished."
        )


def _inspector() -> Callable[[list[str]], tuple[str | None, list[str]]]:
    # Nested, so that it is sent whole and runs on a worker that has no lmcore.
    def look_around(paths: list[str]) -> tuple[str | None, list[str]]:
        """A hash of the lmcore here, and those of `paths` that are not here."""
        import hashlib
        import importlib.util
        from pathlib import Path

        if not ((spec := importlib.util.find_spec("lmcore")) and spec.origin):
            return None, []
        root = Path(spec.origin).parents[1]
        files = sorted(file for package in ("lmcore", "tasks") for file in (root / package).rglob("*.py"))
        code = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
        return code, [path for path in paths if not Path(path).exists()]

    return look_around
