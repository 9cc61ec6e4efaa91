"""Where tasks run: in this process's threads, or on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from prefect import Task
from prefect.futures import PrefectFuture

from lmcore.base import stopping
from lmcore.base.machine import reuse_freed_memory
from lmcore.recipe import Recipe
from tasks.runtime.artifacts import Artifact
from tasks.runtime.batching import Batch, Batcher, Done, J
from tasks.runtime.progress import progress_bar

LOOK_AROUND_SECONDS = 5


def _ignore(job: object, result: object) -> None:
    pass


class Place(Protocol):
    def submit(self, stage: Task, batch: Batch) -> PrefectFuture: ...
    def slots(self) -> int: ...
    def result(self, stage: Task, batch: Batch, future: PrefectFuture) -> Done: ...
    def abandon(self, future: Any) -> None: ...


@dataclass
class Threads:
    count: int

    def submit(self, stage: Task, batch: Batch) -> PrefectFuture:
        return stage.submit(batch)

    def slots(self) -> int:
        return self.count

    def result(self, stage: Task, batch: Batch, future: PrefectFuture) -> Done:
        return future.result()

    def abandon(self, future: Any) -> None:
        if not future.wrapped_future.cancel():
            future.wait()  # until it sees the request to stop


class Workers:
    def __init__(self, place: Place) -> None:
        self.place, self.progress = place, Artifact("prepare-progress")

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
                    slots = self.place.slots()
                    while batcher.waiting and len(running) < slots:
                        batch, number = batcher.take(slots), len(batcher.waiting)
                        future = self.place.submit(stage, batch)
                        running[number] = (batch, future)
                        future.add_done_callback(lambda _, number=number: finished.put(number))  # type: ignore[misc]
                    try:
                        batch, future = running.pop(finished.get(timeout=LOOK_AROUND_SECONDS))
                    except Empty:
                        continue
                    batcher.learn(done := self.place.result(stage, batch, future))
                    for job, result in zip(batch.jobs, done.results, strict=True):
                        take(job, result)
                    bar.advance(sum(job.size for job in batch.jobs))
            finally:
                if running:
                    with stopping.everything():
                        for _, future in running.values():
                            self.place.abandon(future)


@contextmanager
def workers_for(recipe: Recipe) -> Iterator[Workers]:
    if recipe.cluster:
        from tasks.runtime.cluster import connect

        with connect(recipe) as cluster:
            yield Workers(cluster)
    else:
        reuse_freed_memory()
        yield Workers(Threads(recipe.worker_count))
