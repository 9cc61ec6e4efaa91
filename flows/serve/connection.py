"""Running a flow from the command line."""

import gc
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flows.serve.server import prefect_api
from lmcore.base.errors import LmcoreError
from tasks.runtime import live


@contextmanager
def connected() -> Iterator[Any]:
    """The module of flows, with a server to record their runs."""
    # A failure is reported once, by the command. The dashboard still gets the log.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with prefect_api() as wait_until_ready:
        gc.disable()  # importing makes many objects and no garbage
        from flows import pipeline

        gc.freeze()
        gc.set_threshold(50_000)  # so does reading a vocabulary, or listing many files
        gc.enable()
        import httpx
        from prefect.exceptions import ObjectNotFound

        from tasks.runtime.progress import progress_bar

        with progress_bar("Start the server"):
            wait_until_ready()
        try:
            yield pipeline
            live.withdraw()
        except KeyboardInterrupt:
            _mark_cancelled()
            raise
        except (RuntimeError, httpx.HTTPError, ObjectNotFound) as error:
            if isinstance(error, RuntimeError) and not str(error).startswith("Failed to reach API"):
                raise
            raise LmcoreError(
                f"The Prefect server at {os.environ['PREFECT_API_URL']} cannot be reached, or refused the request. "
                "Check PREFECT_API_URL and PREFECT_API_AUTH_STRING, or unset them, and run the command again."
            ) from None
        finally:
            _flush()
            gc.freeze()  # or the interpreter would search it all for garbage as it exits


def _mark_cancelled() -> None:
    """Prefect calls a run that got Ctrl-C crashed."""
    from prefect import get_client

    # `lmcore serve` sends this to a run that it sees cancelled.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with get_client(sync_client=True) as client:
        for run in live.own_runs():
            live.close_run(client, run.id, cancelled=True)


def _flush() -> None:
    """Prefect sends task states and logs in the background, and they need the server."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=2)
    EventsWorker.drain_all(timeout=2)
