"""The one place that looks a job up in the cache, and has it run if it is not there."""

from collections.abc import Sequence
from typing import TypeVar, cast

from lmcore.storage.integrity import Integrity
from lmcore.storage.jobs import CachedJob, Executor, Job, R, T
from lmcore.storage.store import Store

J = TypeVar("J", bound=Job)


class JobCache:
    """Gives the results of one build's jobs, and remembers which it used and which had to run."""

    def __init__(self, store: Store, executor: Executor) -> None:
        self.store, self.executor = store, executor
        self.integrity = Integrity(store)
        self.used_keys: list[str] = []
        self.jobs_run: list[Job] = []  # in a dry run, those that would run

    def check_files(self) -> None:
        """Checksum the cached files that have changed on disk, in parallel, before any lookup needs them."""
        jobs = self.integrity.checksum_jobs()
        for job, files in zip(jobs, self.executor.map(self.store, jobs), strict=True):
            self.integrity.add(job, files or [])

    def results(self, jobs: Sequence[CachedJob[R]]) -> dict[str, R]:
        """Return the results of jobs of one kind, by key. A dry run leaves out those that it cannot know."""
        unique = {job.key: job for job in jobs}
        self.used_keys += unique
        results = self._look_up(list(unique.values()))
        missing = [job for key, job in unique.items() if key not in results]
        self.jobs_run += missing
        for job, result in zip(missing, self.executor.map(self.store, missing), strict=True):
            if result is None:
                continue
            results[job.key] = result
            if not self.executor.dry_run:
                self.integrity.trust(result.files())
        return results

    def has(self, job: CachedJob[R]) -> bool:
        return bool(self._look_up([job]))

    def run(self, jobs: Sequence[Job[T]]) -> list[T]:
        """Run jobs whose results are not cached, and return those in order. A dry run needs their `preview`."""
        return cast(list[T], self.executor.map(self.store, jobs))

    def jobs_run_of(self, kind: type[J]) -> list[J]:
        return [job for job in self.jobs_run if isinstance(job, kind)]

    def _look_up(self, jobs: Sequence[CachedJob[R]]) -> dict[str, R]:
        if not jobs:
            return {}
        result_type = cast(type[R], jobs[0].result_type)
        records = self.store.load_records((job.record_name for job in jobs), result_type)
        return {
            job.key: record
            for job, record in zip(jobs, records, strict=True)
            if record and job.can_reuse(record) and all(map(self.integrity.intact, record.files()))
        }
