"""Making Prefect tasks of lmcore's stages and jobs, with their names and their retries."""

import functools
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import State, Task, task
from prefect.cache_policies import NO_CACHE

from lmcore.base import stopping
from lmcore.base.errors import is_transient
from lmcore.base.retrying import PAUSES_SECONDS
from lmcore.base.terminal import one_line
from lmcore.report.words import duration
from tasks.runtime.batching import Batch, BatchResult
from tasks.runtime.failures import error_in, state_of, unwrap
from tasks.runtime.reporting import log, reporter

P = ParamSpec("P")
T = TypeVar("T")


class Handle:
    """Carries a large record from one task to the next.

    Prefect draws an edge for it. It would also search a bare record for futures, which is slow, and send it to
    Dask along with every nested task.
    """

    def __init__(self, value: Any = None) -> None:
        self.value = value
        self.upstream: set[Handle] = set()  # all that the task which made it came after

    def __reduce__(self) -> tuple[type, tuple]:
        return Handle, ()


def stage(name: str, retry: bool = True) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that makes a function a task, and a stage in the journal and the log."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        as_task: Any = _make_task(name, function, retry)

        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            reporter().recorder.begin_stage(name)
            started = time.monotonic()
            result = unwrap(as_task(*arguments, **keywords, return_state=True).result(raise_on_failure=False))
            log(f"{name.capitalize()}: done in {duration(max(0.1, time.monotonic() - started))}")
            return result

        return call

    return decorate


def stage_task(
    name: str,
    function: Callable[..., Any],
    requires_key: str | None = None,
    retry: bool = False,
    is_result: bool = False,
) -> Callable[..., Any]:
    """Make a task of a stage, whose first argument is the build.

    If the recipe lacks `requires_key`, the stage has nothing to do and gets no task. Set `retry` if the stage does
    I/O outside its jobs, which have retries of their own. The flow gets a Handle, or with `is_result`,
    the record itself.
    """

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        result = function(*(item.value if isinstance(item, Handle) else item for item in arguments))
        return result if is_result else Handle(result)

    as_task = stage(name, retry)(run)

    def call(build: Handle, *arguments: Any) -> Any:
        if requires_key and not getattr(build.value.recipe, requires_key):
            return run(build, *arguments)
        # An edge that others imply would only tangle the graph, so such a record goes in a handle of its own.
        handles = {item for item in arguments if isinstance(item, Handle)}
        implied = {earlier for handle in handles for earlier in handle.upstream}
        passed = [
            Handle(item.value) if isinstance(item, Handle) and item in implied else item for item in arguments
        ]
        if isinstance(result := as_task(build, *passed), Handle):
            result.upstream = handles | implied
        return result

    return call


@functools.cache
def job_task(name: str) -> Task:
    """Return the task that runs a batch of the jobs with this name. Pass its result to `unwrap`."""

    def run(batch: Batch) -> BatchResult:
        return batch.run()

    run.__name__ = run.__qualname__ = f"{name} jobs".replace(" ", "_")  # Prefect tells tasks apart by it
    return _make_task(name, run, retry=True)


def _make_task(name: str, function: Callable[..., Any], retry: bool) -> Task:
    """lmcore's own cache decides what is reused, so Prefect's is off."""

    def run_name(parameters: dict[str, object]) -> str:
        batch = parameters.get("batch")
        return one_line(batch.title) if isinstance(batch, Batch) else name

    @functools.wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except BaseException as error:
            return state_of(error)

    declare = task(
        name=name,
        task_run_name=run_name,  # type: ignore[arg-type]
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(PAUSES_SECONDS) if retry else 0,
        retry_delay_seconds=list(PAUSES_SECONDS),
        retry_condition_fn=_should_retry,
    )
    return declare(guarded)


def _should_retry(task: Any, run: Any, state: State) -> bool:
    error = error_in(state)
    return error is not None and is_transient(error) and not stopping.requested.is_set()
