"""What every task shares: its name, its retries, and errors without secrets."""

import functools
import traceback
from collections.abc import Callable
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE

from lmcore.base import stopping
from lmcore.base.errors import LmcoreError, is_storage_client_error, is_transient
from lmcore.base.redaction import redact
from lmcore.base.retrying import PAUSES_SECONDS
from lmcore.base.terminal import one_line
from tasks.runtime.batching import Batch, Done, run_batch


def _should_retry(task: Any, run: Any, state: Any) -> bool:
    return is_transient(state.data) and not stopping.requested.is_set()


def stage(name: str) -> Callable[[Callable[..., Any]], Task]:
    """A task that retries passing I/O errors. lmcore's own store decides what is reused, not Prefect's cache."""

    def run_name(parameters: dict[str, Any]) -> str:
        batch = parameters.get("batch")
        return f"{name} {one_line(batch.label)}".rstrip() if batch else name

    declare = task(
        name=name,
        task_run_name=run_name,  # type: ignore[arg-type]
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(PAUSES_SECONDS),
        retry_delay_seconds=list(PAUSES_SECONDS),
        retry_condition_fn=_should_retry,
    )
    return lambda function: declare(_without_secrets(function))


def stage_of_jobs(name: str, work: Callable[[Any], Any]) -> Task:
    """A task for `Workers.each`, which runs `work` on each job of a batch."""

    def run(batch: Batch) -> Done:
        return run_batch(work, batch)

    run.__name__ = run.__qualname__ = name.replace(" ", "_")  # Prefect tells tasks apart by it
    return stage(name)(run)


def _without_secrets(function: Callable[..., Any]) -> Callable[..., Any]:
    """Prefect logs an error with all its causes, and a library's may quote a URL that holds a token."""

    @functools.wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            if is_storage_client_error(error):
                raise ConnectionError(redact(str(error) or type(error).__name__)) from None
            story = "".join(traceback.format_exception(error))
            if redact(story) == story:
                raise
            if isinstance(error, LmcoreError):
                raise error from None
            kind = OSError if is_transient(error) else LmcoreError
            raise kind(redact(f"{type(error).__name__}: {error}")) from None

    return guarded
