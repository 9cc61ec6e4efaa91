"""The contract between a stage, which says what work there is, and an executor, which decides where it runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar, Generic, Protocol, TypeVar

from lmcore.base import stopping
from lmcore.storage import layout
from lmcore.storage.store import Store, Stored, StoredFile


class JobResult(Stored):
    """What a cached job returns: counts and paths. Bulk data stays in the files that it names."""

    @property
    def files(self) -> Sequence[StoredFile]:
        """The files that the job wrote. If one is damaged or missing, the job runs again."""
        return ()


T = TypeVar("T")
R = TypeVar("R", bound=JobResult)


class Job(ABC, Generic[T]):
    """A piece of work that may run in another thread or on another machine, so it must be picklable."""

    name: ClassVar[str]  # of this kind of job, for progress bars, the dashboard and `lmcore plan`

    @property
    def label(self) -> str:
        """What it works on, such as a file's name."""
        return ""

    @property
    def size(self) -> int:
        """The bytes that it reads, or 0 if that is unknown. Larger jobs start first."""
        return 0

    @abstractmethod
    def run(self, store: Store) -> T: ...

    def execute(self, store: Store) -> T:
        """Do all that a worker does with the job."""
        return self.run(store)

    def preview(self, store: Store) -> T | None:
        """Return what a dry run should take as the result, without writing anything. None means unknown."""
        return None


class CachedJob(Job[R]):
    """A job that runs only if the cache has no result under its key."""

    folder: ClassVar[str]  # in the cache
    result_type: ClassVar[type[JobResult]]

    @property
    @abstractmethod
    def key(self) -> str:
        """A `digest` of everything that the result depends on."""

    def file(self, suffix: str) -> str:
        """Return the name for a file that this job writes. `suffix` is like .parquet or -train.parquet."""
        return layout.cached(self.folder, self.key, suffix)

    def can_reuse(self, result: R) -> bool:
        return True

    def execute(self, store: Store) -> R:
        result = self.run(store)
        store.save_record(self.file(".json"), result)  # last, so that a killed job leaves no result
        return result


class Executor(Protocol):
    @property
    def dry_run(self) -> bool: ...

    def map(self, store: Store, jobs: Sequence[Job[T]]) -> Sequence[T | None]:
        """Run jobs of one kind, and return their results in order. Only a dry run may return None for one."""


@dataclass(frozen=True)
class ThreadExecutor:
    """Runs jobs in this process. A dry run previews them instead."""

    threads: int
    dry_run: bool = False

    def map(self, store: Store, jobs: Sequence[Job[T]]) -> list[T | None]:
        with ThreadPoolExecutor(self.threads) as pool:
            futures = [pool.submit(job.preview if self.dry_run else job.execute, store) for job in jobs]
            try:
                return [future.result() for future in futures]
            except BaseException:
                with stopping.stopping_all():
                    pool.shutdown(cancel_futures=True)
                raise
