"""Showing a run's events in the terminal and on the dashboard."""

from prefect import get_run_logger

from lmcore.report.training import curves
from lmcore.runs.events import Event, NoteEvent, PlotEvent, ScoringEvent, StartEvent, StepEvent
from lmcore.runs.run import Run
from tasks.runtime.artifacts import Artifact
from tasks.runtime.progress import Bar, ScoringBars, progress_bar, say


class Watcher(ScoringBars):
    """A listener for training and scoring. Its bars end with its `with` block."""

    training: Bar

    def __init__(self) -> None:
        super().__init__()
        self.validation = ""
        self.progress = Artifact("train-progress")
        self.curves = Artifact("curves")

    def __call__(self, event: Event) -> None:
        if isinstance(event, NoteEvent):
            say(event.text)
            get_run_logger().warning(event.text)
        elif isinstance(event, ScoringEvent):
            super().__call__(event)
        elif isinstance(event, StartEvent):
            self.close()
            resuming = f", from step {event.resumed_from:,}" if event.resumed_from else ""
            say(
                f"Training {event.parameters:,} parameters on {event.device} for {event.steps:,} steps"
                f"{resuming}, peak learning rate {event.peak_lr:.3g}"
            )
            say("Epochs: " + ", ".join(f"{epochs:.3g} of {name}" for name, epochs in event.epochs.items()))
            self.training = self.enter_context(progress_bar("Train", event.steps, "steps", self.progress))
        elif isinstance(event, PlotEvent):
            self.curves.show(curves(event.path))
        elif isinstance(event, StepEvent):
            if event.validation_loss is not None:
                self.validation = f", validation {event.validation_loss:.3f}"
            self.training.advance(event.step - self.training.done, f"loss {event.loss:.3f}{self.validation}")

    def show_finished(self, run: Run) -> None:
        self.progress.show_progress(1, "Trained")
        if run.store.exists(run.plot_file):
            self.curves.show(curves(run.store.fetch(run.plot_file)))
