"""Telling the journal and Prefect's log how the present run is going. The log gets none of the users' text."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from prefect import get_run_logger

from lmcore.base.redaction import without_quotations
from lmcore.base.terminal import one_line
from lmcore.report.journal import Progress, Unit
from lmcore.report.recording import Recorder
from lmcore.report.words import duration, share
from lmcore.runs.events import Event
from tasks.runtime.prefect_internals import is_routine_message

LOG_EVERY_SECONDS = 10
LOG_EVERY_SHARE = 0.02  # of the run's time so far, so that a run of weeks logs a few hundred lines


class Reporter:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._started = time.monotonic()
        self._next_log = self._started + LOG_EVERY_SECONDS

    def advance(self, title: str, done: int, total: int, unit: Unit) -> None:
        self.recorder.advance(title, done, total, unit)
        self._log_progress()

    def __call__(self, event: Event) -> None:
        self.recorder(event)
        progress = self.recorder.entry.progress
        is_first_or_last = progress is not None and (
            progress.seconds_left is None or progress.done == progress.total
        )
        self._log_progress(now=event.event == "step" and is_first_or_last)

    def _log_progress(self, now: bool = False) -> None:
        clock = time.monotonic()
        if (progress := self.recorder.entry.progress) and (now or clock > self._next_log):
            self._next_log = clock + max(LOG_EVERY_SECONDS, LOG_EVERY_SHARE * (clock - self._started))
            log(_describe(progress))


_reporter: ContextVar[Reporter] = ContextVar("reporter")


def reporter() -> Reporter:
    """Return the present run's reporter. Stages have it, since they run in the flow's thread. Jobs do not."""
    return _reporter.get()


@contextmanager
def reporting(recorder: Recorder) -> Iterator[None]:
    token = _reporter.set(Reporter(recorder))
    try:
        yield
    finally:
        _reporter.reset(token)


def log(text: str, level: int = logging.INFO) -> None:
    get_run_logger().log(level, "%s", one_line(without_quotations(text)))


def _describe(progress: Progress) -> str:
    amount = share(progress.done, progress.total)
    if progress.unit == "steps":
        amount = f"step {progress.done:,} of {progress.total:,}"
    left = f"{duration(progress.seconds_left)} left" if progress.seconds_left else ""
    return f"{progress.title}: {', '.join(filter(None, [amount, progress.detail, left]))}"


# Each job would log that it finished, and a cancelled one would log that as an error.
for name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(name).addFilter(lambda record: not is_routine_message(record.getMessage()))
