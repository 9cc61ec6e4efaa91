"""How many jobs go into one task.

A task costs Prefect's client and server about 0.1 s of work, which is more than many a job takes. So where a stage
has many quick jobs, each task runs several. Every job still saves its own result, so this changes no output.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from lmcore.base import stopping

TASK_SECONDS = 3
MOST_TASKS_A_SECOND = 4  # over all slots, so that a large cluster does not swamp the server
FEW_JOBS_A_SLOT = 4  # up to this many, each job is a task, and the dashboard names every file


class Job(Protocol):
    @property
    def size(self) -> int: ...
    @property
    def label(self) -> str: ...


J = TypeVar("J", bound=Job)


# Plain classes, because Prefect would walk through all that a dataclass or a list holds.
class Batch(Generic[J]):
    def __init__(self, jobs: list[J]) -> None:
        self.jobs = jobs

    @property
    def label(self) -> str:
        more = len(self.jobs) - 1
        return self.jobs[0].label + (f", then {more:,} more" if more else "")


class Done:
    def __init__(self, results: list[Any], seconds: float) -> None:
        self.results, self.seconds = results, seconds


def run_batch(work: Callable[[J], Any], batch: Batch[J]) -> Done:
    started, results = time.monotonic(), []
    for job in batch.jobs:
        stopping.check()
        results.append(work(job))
    return Done(results, time.monotonic() - started)


class Batcher(Generic[J]):
    """Hands out the largest jobs first, in batches that shrink towards the end, so that no task finishes alone."""

    def __init__(self, jobs: Sequence[J]) -> None:
        self.waiting = sorted(jobs, key=lambda job: job.size)
        self._total = len(jobs)
        self._seconds_a_job = float("inf")

    def take(self, slots: int) -> Batch[J]:
        in_time = max(TASK_SECONDS, slots / MOST_TASKS_A_SECOND) / self._seconds_a_job
        count = min(in_time, len(self.waiting) / slots + 0.5) if self._total > FEW_JOBS_A_SLOT * slots else 1
        return Batch([self.waiting.pop() for _ in range(max(1, int(count)))])

    def learn(self, done: Done) -> None:
        self._seconds_a_job = max(done.seconds / len(done.results), 1e-6)
