"""The contract between a stage, which says what work there is, and an executor, which decides where it runs."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar, get_args

from lmcore.base import stopping
from lmcore.storage import layout
from lmcore.storage.store import Store, Stored, StoredFile

UNWRITTEN = StoredFile(path="", bytes=0, checksum="")  # stands for a file in the result of a dry run


class JobResult(Stored):
    """What a cached job returns: counts, and a StoredFile for each file that it wrote. Bulk data stays in those."""

    def files(self) -> Iterator[StoredFile]:
        """Yield the files in its fields and its nested results. If one is damaged, the job runs again."""
        for name in _fields_with_files(type(self)):
            value = getattr(self, name)
            if isinstance(value, dict):
                value = list(value.values())
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, StoredFile):
                    yield item
                elif item is not None:
                    yield from item.files()


@functools.cache
def _fields_with_files(kind: Any) -> list[str]:
    def has_files(annotation: Any) -> bool:
        if arguments := get_args(annotation):
            return any(map(has_files, arguments))
        return isinstance(annotation, type) and issubclass(annotation, StoredFile | JobResult)

    return [name for name, field in kind.model_fields.items() if has_files(field.annotation)]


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

    @property
    def record_name(self) -> str:
        return layout.cached(self.folder, self.key, ".json")

    def file(self, suffix: str) -> str:
        """Return the name for a file that this job writes. `suffix` is like .parquet or -train.parquet."""
        if suffix == ".json":
            raise ValueError("The job's own record has the suffix .json. Use another, such as -counts.json.")
        return layout.cached(self.folder, self.key, suffix)

    def can_reuse(self, result: R) -> bool:
        return True

    def execute(self, store: Store) -> R:
        result = self.run(store)
        store.save_record(self.record_name, result)  # last, so that a killed job leaves no result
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
