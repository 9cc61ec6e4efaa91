"""Progress on stderr: a bar in a terminal, and an occasional line in a log."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from lmcore.base.terminal import one_line, printable
from lmcore.runs.events import Event, ScoringEvent

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
LOG_EVERY_SECONDS = 15
Unit = Literal["bytes", "steps"]


def say(text: str) -> None:
    console.print(printable(text))


class Bar:
    def __init__(self, progress: Progress, title: str, total: int | None) -> None:
        self.progress, self.title, self.total = progress, title, total
        self.done = 0
        self._id = progress.add_task(title, total=total, detail="")
        self._logged_at = time.monotonic()

    def advance(self, amount: int, detail: str = "") -> None:
        self.done += amount
        self.progress.update(self._id, completed=self.done, detail=detail)
        if not self.total:
            return
        if not console.is_terminal and time.monotonic() - self._logged_at > LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            say(f"{self.title}: {self.done / self.total:.0%} {detail}".rstrip())


@contextmanager
def progress_bar(title: str, total: int | None = None, unit: Unit | None = None) -> Iterator[Bar]:
    """Show a bar while the block runs, or a spinner if there is no total."""
    amount = DownloadColumn() if unit == "bytes" else MofNCompleteColumn()
    columns = [BarColumn(), amount, TimeRemainingColumn()] if total else [TimeElapsedColumn()]
    with Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        *columns,
        TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal or total == 0,
    ) as progress:
        yield Bar(progress, title, total)


class ScoringBars(ExitStack):
    """A listener that shows a bar for each model that is scored. The last bar ends with its `with` block."""

    scoring: Bar | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, ScoringEvent):
            if not event.done or not self.scoring:
                self.close()
                self.scoring = self.enter_context(
                    progress_bar(one_line(f"Score {event.model}"), event.total, "bytes")
                )
            self.scoring.advance(event.done - self.scoring.done)
