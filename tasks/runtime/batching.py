"""How many jobs go into one task.

A task costs Prefect's client and server about 0.1 s of work, which is more than many jobs take. So where a stage
has many quick jobs, each task runs several. Every job still saves its own result, so this changes no output.
"""

import time
from collections.abc import Sequence
from typing import Any

from lmcore.base import stopping
from lmcore.storage.jobs import Job
from lmcore.storage.store import Store

TASK_SECONDS = 3
MAX_TASKS_PER_SECOND = 4  # over all slots, so that a large cluster does not swamp the server
FEW_JOBS_PER_SLOT = 4  # up to this many, each job is a task, and the dashboard names every file


# These two are plain classes, because Prefect would walk through all that a dataclass or a list holds.
class BatchResult:
    def __init__(self, results: list[Any], seconds: float) -> None:
        self.results, self.seconds = results, seconds


class Batch:
    def __init__(self, store: Store, jobs: list[Job]) -> None:
        self.store, self.jobs = store, jobs

    @property
    def title(self) -> str:
        first, more = self.jobs[0], len(self.jobs) - 1
        return f"{first.name} {first.label}".rstrip() + (f", then {more:,} more" if more else "")

    def run(self) -> BatchResult:
        started, results = time.monotonic(), []
        for job in self.jobs:
            stopping.check()
            results.append(job.execute(self.store))
        return BatchResult(results, time.monotonic() - started)


class Batcher:
    """Hands out the largest jobs first, in batches that shrink towards the end, so that no task finishes alone."""

    def __init__(self, store: Store, jobs: Sequence[Job]) -> None:
        self.store = store
        self.waiting = sorted(jobs, key=lambda job: job.size)
        self._total = len(jobs)
        self._seconds_per_job = float("inf")

    def take(self, slots: int) -> Batch:
        count = 1
        if self._total > FEW_JOBS_PER_SLOT * slots:
            jobs_in_time = max(TASK_SECONDS, slots / MAX_TASKS_PER_SECOND) / self._seconds_per_job
            count = max(1, int(min(jobs_in_time, len(self.waiting) / slots + 0.5)))
        return Batch(self.store, [self.waiting.pop() for _ in range(count)])

    def record_time(self, done: BatchResult) -> None:
        self._seconds_per_job = max(done.seconds / len(done.results), 1e-6)
