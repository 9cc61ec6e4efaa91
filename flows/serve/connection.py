"""Running a flow from the command line."""

import gc
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from flows.serve.server import prefect_api
from lmcore.base.errors import LmcoreError
from lmcore.base.stopping import Stopped
from tasks.runtime import live, prefect_internals
from tasks.runtime.home import OWN_SERVER_VARIABLE


@contextmanager
def connected() -> Iterator[Any]:
    """Yield the module `flows.pipeline`, once there is a server to record its runs."""
    # A failure is reported once, by the command. The dashboard still gets the log.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with prefect_api() as wait_until_ready:
        gc.disable()  # importing makes many objects and no garbage
        from flows import pipeline

        gc.freeze()
        gc.set_threshold(50_000)  # so does reading a vocabulary, or listing many files
        gc.enable()
        import httpx
        from prefect.exceptions import Abort, ObjectNotFound, Pause

        from tasks.runtime.progress import progress_bar

        with progress_bar("Start the server"):
            wait_until_ready()
        try:
            yield pipeline
            for run_id in live.runs_of_this_process():  # they have recorded their final states
                live.untrack(run_id)
        except (KeyboardInterrupt, Stopped, Pause, Abort):
            _mark_cancelled()
            raise KeyboardInterrupt from None
        except (RuntimeError, httpx.HTTPError, ObjectNotFound) as error:
            if isinstance(error, RuntimeError) and not prefect_internals.is_unreachable_error(error):
                raise
            raise LmcoreError(
                f"The Prefect server at {os.environ['PREFECT_API_URL']} cannot be reached, or refused the request. "
                "Check PREFECT_API_URL and PREFECT_API_AUTH_STRING, or unset them, and run the command again."
            ) from None
        finally:
            _forget_old_runs()
            prefect_internals.flush_logs_and_events(timeout_seconds=2)  # while the server is still there
            gc.freeze()  # or the interpreter would search it all for garbage as it exits


def _forget_old_runs() -> None:
    import httpx
    from prefect import get_client

    from flows.serve.housekeeping import forget_old_runs

    # A server of the user's own keeps what they have set it to keep.
    if os.environ.get(OWN_SERVER_VARIABLE):
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            forget_old_runs(client)


def _mark_cancelled() -> None:
    """Record this process's runs as cancelled. Prefect would call a run that got Ctrl-C crashed."""
    from prefect import get_client

    # `lmcore serve` sends SIGTERM to a run that it sees cancelled.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with get_client(sync_client=True) as client:
        for run_id in live.runs_of_this_process():
            live.close_run(client, run_id, cancelled=True)
