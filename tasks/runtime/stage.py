"""Making Prefect tasks of lmcore's stages and jobs: their names, their retries, and errors without secrets."""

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
from lmcore.storage.store import Stored
from tasks.runtime.batching import Batch, BatchResult


class Handle:
    """Carries a large record from one task to the next.

    Prefect draws an edge for it. It would also search a bare record for futures, which is slow, and send it to
    Dask along with every nested task.
    """

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[type, tuple]:
        return Handle, ()


def stage_task(
    name: str, function: Callable[..., Any], requires_key: str | None = None, retry: bool = False
) -> Callable[..., Any]:
    """Make a task of a stage, whose first argument is the build.

    If the recipe lacks `requires_key`, the stage has nothing to do and gets no task. Set `retry` if the stage does
    I/O outside its jobs, which have retries of their own.
    """

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        result = function(*(item.value if isinstance(item, Handle) else item for item in arguments))
        return result if isinstance(result, Stored | None) else Handle(result)

    as_task = make_task(name, retry)(run)

    def call(build: Handle, *arguments: Any) -> Any:
        is_idle = requires_key and not getattr(build.value.recipe, requires_key)
        return run(build, *arguments) if is_idle else as_task(build, *arguments)

    return call


@functools.cache
def job_task(name: str) -> Task:
    """Return the task that runs a batch of the jobs with this name."""

    def run(batch: Batch) -> BatchResult:
        return batch.run()

    run.__name__ = run.__qualname__ = f"{name} jobs".replace(" ", "_")  # Prefect tells tasks apart by it
    return make_task(name)(run)


def make_task(name: str, retry: bool = True) -> Callable[[Callable[..., Any]], Task]:
    """Return a decorator that makes a task. lmcore's own cache decides what is reused, so Prefect's is off."""

    def run_name(parameters: dict[str, object]) -> str:
        batch = parameters.get("batch")
        return one_line(batch.title) if isinstance(batch, Batch) else name

    declare = task(
        name=name,
        task_run_name=run_name,  # type: ignore[arg-type]
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(PAUSES_SECONDS) if retry else 0,
        retry_delay_seconds=list(PAUSES_SECONDS),
        retry_condition_fn=_should_retry,
    )
    return lambda function: declare(_without_secrets(function))


def _should_retry(task: Any, run: Any, state: Any) -> bool:
    return is_transient(state.data) and not stopping.requested.is_set()


def _without_secrets(function: Callable[..., Any]) -> Callable[..., Any]:
    """Redact a function's errors. Prefect logs each with its causes, which may quote a URL that holds a token."""

    @functools.wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            if is_storage_client_error(error):
                raise ConnectionError(redact(str(error) or type(error).__name__)) from None
            full_text = "".join(traceback.format_exception(error))
            if redact(full_text) == full_text:
                raise
            if isinstance(error, LmcoreError):
                raise error from None
            kind = OSError if is_transient(error) else LmcoreError
            raise kind(redact(f"{type(error).__name__}: {error}")) from None

    return guarded
