"""Showing a run's events in the terminal, the journal and Prefect's log."""

import logging
import signal

from lmcore.base import stopping
from lmcore.runs.events import Event, NoteEvent, ScoringEvent, StartEvent, StepEvent
from tasks.runtime.prefect_internals import is_pause_requested
from tasks.runtime.progress import Bar, ScoringBars, progress_bar, say
from tasks.runtime.reporting import log, reporter


class Watcher(ScoringBars):
    """A listener for training and scoring. Its bars end with its `with` block."""

    training: Bar

    def __init__(self) -> None:
        super().__init__()
        self.reporter = reporter()
        self.is_pausing = False

    def __call__(self, event: Event) -> None:
        self.reporter(event)
        if isinstance(event, NoteEvent):
            say(event.text)
            log(event.text, logging.INFO if stopping.requested.is_set() else logging.WARNING)
        elif isinstance(event, ScoringEvent):
            super().__call__(event)
        elif isinstance(event, StartEvent):
            self._start(event)
        elif isinstance(event, StepEvent):
            progress = self.reporter.recorder.entry.progress
            self.training.advance(event.step - self.training.done, progress.detail if progress else "")
            # Prefect's own workers leave a paused run going until its task ends.
            if is_pause_requested() and not self.is_pausing:
                self.is_pausing = True
                signal.raise_signal(signal.SIGTERM)

    def _start(self, event: StartEvent) -> None:
        self.close()
        resuming = f", resumed from step {event.resumed_from:,}" if event.resumed_from else ""
        opening = (
            f"Training {event.parameters:,} parameters on {event.device} for {event.steps:,} steps"
            f"{resuming}, peak learning rate {event.peak_lr:.3g}"
        )
        say(opening)
        log(opening)
        say("Epochs: " + ", ".join(f"{epochs:.3g} of {name}" for name, epochs in event.epochs.items()))
        self.training = self.enter_context(progress_bar("Train", event.steps, "steps"))
