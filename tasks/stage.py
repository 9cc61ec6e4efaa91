"""What every task shares, and running many of them side by side."""

import errno
import functools
import traceback
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import PrefectFuture
from prefect.utilities.annotations import opaque

from lmcore import stopping
from lmcore.errors import LmcoreError
from lmcore.redaction import redact
from lmcore.terminal import one_line
from tasks.artifacts import Artifact
from tasks.progress import progress_bar

RETRY_DELAYS_SECONDS = [1.0, 4.0, 16.0]
LASTING_ERRORS = {
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOENT,
    errno.EISDIR,
}


class Job(Protocol):
    @property
    def size(self) -> int: ...
    @property
    def label(self) -> str: ...


J = TypeVar("J", bound=Job)


def _may_pass(task: Any, run: Any, state: Any) -> bool:
    error = state.data
    return (
        isinstance(error, OSError) and error.errno not in LASTING_ERRORS and not stopping.requested.is_set()
    )


def stage(name: str) -> Callable[[Callable[..., Any]], Task]:
    """A task that retries passing I/O errors. lmcore's own store decides what is reused, not Prefect's cache."""

    def run_name(parameters: dict[str, Any]) -> str:
        return f"{name} {one_line(parameters['job'].label)}" if "job" in parameters else name

    declare = task(
        name=name,
        task_run_name=run_name,  # type: ignore[arg-type]
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_may_pass,
    )
    return lambda function: declare(_without_secrets(function))


def _without_secrets(function: Callable[..., Any]) -> Callable[..., Any]:
    """Prefect logs an error with all its causes, and a library's may quote a URL that holds a token."""

    @functools.wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            story = "".join(traceback.format_exception(error))
            if redact(story) == story:
                raise
            if isinstance(error, LmcoreError):
                raise error from None
            kind = (
                OSError if isinstance(error, OSError) and error.errno not in LASTING_ERRORS else LmcoreError
            )
            raise kind(redact(f"{type(error).__name__}: {error}")) from None

    return guarded


def run_all(
    stage: Task, jobs: Sequence[J], take: Callable[[J, Any], None], workers: int, artifact: Artifact
) -> None:
    """Run `stage` on each job, `workers` at a time, and hand each result to `take`. A failure stops the rest."""
    waiting = sorted(jobs, key=lambda job: job.size)  # the largest first, so that none finishes alone
    running: dict[Any, tuple[J, PrefectFuture]] = {}
    finished: SimpleQueue[Any] = SimpleQueue()
    with progress_bar(stage.name.capitalize(), sum(job.size for job in jobs), "bytes", artifact) as bar:
        try:
            while waiting or running:
                while waiting and len(running) < workers:
                    job = waiting.pop()
                    future = stage.submit(opaque(job))  # or Prefect would walk through every file's name
                    running[future.task_run_id] = (job, future)
                    future.add_done_callback(lambda done: finished.put(done.task_run_id))
                job, future = running.pop(finished.get())
                take(job, future.result())
                bar.advance(job.size)
        finally:
            if running:
                with stopping.everything():
                    for _, future in running.values():
                        future.wait()
