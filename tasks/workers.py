"""Where tasks run: in this process's threads, or on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from prefect import Task
from prefect.futures import PrefectFuture

from lmcore import stopping
from lmcore.allocation import reuse_freed_memory
from lmcore.errors import InputError, LmcoreError, needs_extra
from lmcore.recipe import Recipe
from tasks.artifacts import Artifact
from tasks.batching import Batch, Batcher, J
from tasks.progress import progress_bar

CONNECT_SECONDS = 20


def _ignore(job: object, result: object) -> None:
    pass


@dataclass
class Workers:
    submit: Callable[[Task, Any], PrefectFuture]
    slots: Callable[[], int]
    progress: Artifact

    def each(self, stage: Task, jobs: Sequence[J], take: Callable[[J, Any], None] = _ignore) -> None:
        """Run `stage` on each job, and hand each result to `take`. A failure stops the rest."""
        batcher = Batcher(jobs)
        running: dict[int, tuple[Batch[J], PrefectFuture]] = {}
        finished: SimpleQueue[int] = SimpleQueue()
        size = sum(job.size for job in jobs)
        with progress_bar(
            stage.name.capitalize(), size or (None if jobs else 0), "bytes", self.progress
        ) as bar:
            try:
                while batcher.waiting or running:
                    slots = self.slots()
                    while batcher.waiting and len(running) < slots:
                        batch, number = batcher.take(slots), len(batcher.waiting)
                        future = self.submit(stage, batch)
                        running[number] = (batch, future)
                        future.add_done_callback(lambda _, number=number: finished.put(number))  # type: ignore[misc]
                    batch, future = running.pop(finished.get())
                    batcher.learn(done := future.result())
                    for job, result in zip(batch.jobs, done.results, strict=True):
                        take(job, result)
                    bar.advance(sum(job.size for job in batch.jobs))
            finally:
                if running:
                    with stopping.everything():
                        for _, future in running.values():
                            self.abandon(future)

    def abandon(self, future: Any) -> None:
        # A thread sees the request to stop. A worker elsewhere does not, but all that it writes is whole.
        if not future.wrapped_future.cancel() and hasattr(future.wrapped_future, "running"):
            future.wait()


@contextmanager
def workers_for(recipe: Recipe) -> Iterator[Workers]:
    progress = Artifact("prepare-progress")
    if not recipe.cluster:
        reuse_freed_memory()
        yield Workers(lambda stage, batch: stage.submit(batch), lambda: recipe.worker_count, progress)
        return
    try:
        from prefect_dask import DaskTaskRunner
    except ImportError:
        raise InputError(needs_extra("`cluster`", "dask")) from None
    local = {
        "n_workers": recipe.worker_count,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": 0,  # one worker's share of the machine may be too little for the merge
    }
    where = {"cluster_kwargs": local} if recipe.cluster == "local" else {"address": recipe.cluster}
    with DaskTaskRunner(**where, client_kwargs={"timeout": CONNECT_SECONDS}) as runner:
        try:
            client = runner.client
        except OSError as error:
            raise LmcoreError(f"Cannot reach the Dask scheduler at {recipe.cluster}: {error}") from None

        def slots() -> int:
            """Asked again and again, since workers come and go. Twice as many keeps each one's next task ready."""
            return max(1, 2 * sum(client.nthreads().values()))

        yield Workers(lambda stage, batch: runner.submit(stage, {"batch": batch}), slots, progress)
