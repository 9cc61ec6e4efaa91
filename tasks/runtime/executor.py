"""The executor that runs jobs as Prefect tasks, in this process's threads or on a Dask cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol

from prefect import Task
from prefect.futures import PrefectFuture

from lmcore.base import stopping
from lmcore.base.machine import reuse_freed_memory
from lmcore.base.retrying import retrying
from lmcore.recipe import Recipe
from lmcore.storage.jobs import Job, T
from lmcore.storage.store import Store
from tasks.runtime.batching import Batch, Batcher, BatchResult
from tasks.runtime.failures import unwrap
from tasks.runtime.prefect_internals import wrapped_future
from tasks.runtime.progress import Bar, progress_bar
from tasks.runtime.reporting import reporter
from tasks.runtime.stage import job_task

POLL_SECONDS = 5  # how often to ask a cluster for its size while no task finishes


class Workers(Protocol):
    def slots(self) -> int: ...
    def submit(self, task: Task, batch: Batch) -> PrefectFuture: ...
    def result(self, batch: Batch, future: PrefectFuture) -> BatchResult: ...
    def cancel(self, future: PrefectFuture) -> None: ...


@dataclass
class Threads:
    count: int

    def slots(self) -> int:
        return self.count

    def submit(self, task: Task, batch: Batch) -> PrefectFuture:
        return task.submit(batch)

    def result(self, batch: Batch, future: PrefectFuture) -> BatchResult:
        return unwrap(future.result(raise_on_failure=False))

    def cancel(self, future: PrefectFuture) -> None:
        if not wrapped_future(future).cancel():
            future.wait()  # until it sees the request to stop


@dataclass
class TaskExecutor:
    workers: Workers
    dry_run = False

    def map(self, store: Store, jobs: Sequence[Job[T]]) -> list[T]:
        if not jobs:
            return []
        size = sum(job.size for job in jobs)
        with progress_bar(jobs[0].name.capitalize(), size or None, "bytes") as bar:
            if len(jobs) == 1 and not jobs[0].label and isinstance(self.workers, Threads):
                # A task of its own would cost time, and show no more than its stage's task does.
                return [retrying(partial(jobs[0].execute, store))]
            results: dict[int, T] = dict(self._run(job_task(jobs[0].name), Batcher(store, jobs), bar))
        return [results[id(job)] for job in jobs]

    def _run(self, task: Task, batcher: Batcher, bar: Bar) -> Iterator[tuple[int, T]]:
        """Yield each job's `id` and result, keeping all workers busy. A failure stops the rest."""
        running: dict[Batch, PrefectFuture] = {}
        finished: SimpleQueue[Batch] = SimpleQueue()
        try:
            while batcher.waiting or running:
                slots = self.workers.slots()
                while batcher.waiting and len(running) < slots:
                    batch = batcher.take(slots)
                    running[batch] = self.workers.submit(task, batch)
                    running[batch].add_done_callback(partial(lambda done, _: finished.put(done), batch))
                try:
                    batch = finished.get(timeout=POLL_SECONDS)
                except Empty:
                    continue
                done = self.workers.result(batch, running.pop(batch))
                batcher.record_time(done)
                bar.advance(sum(job.size for job in batch.jobs))
                if bar.total:
                    reporter().advance(bar.title, bar.done, bar.total, "bytes")
                yield from zip(map(id, batch.jobs), done.results, strict=True)
        finally:
            if running:
                with stopping.stopping_all():
                    for future in running.values():
                        self.workers.cancel(future)


@contextmanager
def executor_for(recipe: Recipe) -> Iterator[TaskExecutor]:
    if recipe.cluster:
        from tasks.runtime.cluster import connect

        with connect(recipe) as cluster:
            yield TaskExecutor(cluster)
    else:
        reuse_freed_memory()
        yield TaskExecutor(Threads(recipe.worker_count))
