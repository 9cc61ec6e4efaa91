"""The task that trains a model."""

from contextlib import ExitStack

from prefect import get_run_logger

from lmcore.commands.train import train_and_report
from lmcore.dataset.summary import DatasetSummary
from lmcore.recipe import Recipe
from lmcore.report.training import curves
from lmcore.runs.run import TrainingResult
from lmcore.training.events import Event, NoteEvent, PlotEvent, StartEvent, StepEvent
from tasks.runtime.artifacts import Artifact
from tasks.runtime.progress import Bar, progress_bar, say
from tasks.runtime.stage import make_task


@make_task("train")
def train_model(recipe: Recipe, dataset: DatasetSummary | None = None) -> TrainingResult:
    """Train on the published dataset. `dataset` is taken only so that Prefect draws the edge from publishing."""
    with ExitStack() as stack:
        watcher = _Watcher(stack)
        training, sections = train_and_report(recipe, watcher)
    watcher.progress.show_progress(1, "Trained")
    for section in sections:
        artifact = watcher.curves if section.key == "curves" else Artifact(section.key)
        artifact.show(section)
    return training


class _Watcher:
    """Shows training's events in the terminal and on the dashboard."""

    bar: Bar

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.validation = ""
        self.progress = Artifact("train-progress")
        self.curves = Artifact("curves")

    def __call__(self, event: Event) -> None:
        if isinstance(event, NoteEvent):
            say(event.text)
            get_run_logger().warning(event.text)
        elif isinstance(event, StartEvent):
            resuming = f", from step {event.resumed_from:,}" if event.resumed_from else ""
            say(
                f"Training {event.parameters:,} parameters on {event.device} for {event.steps:,} steps"
                f"{resuming}, peak learning rate {event.peak_lr:.3g}"
            )
            say("Epochs: " + ", ".join(f"{epochs:.3g} of {name}" for name, epochs in event.epochs.items()))
            self.bar = self.stack.enter_context(progress_bar("Train", event.steps, "steps", self.progress))
        elif isinstance(event, PlotEvent):
            self.curves.show(curves(event.path))
        elif isinstance(event, StepEvent):
            if event.validation_loss is not None:
                self.validation = f", validation {event.validation_loss:.3f}"
            self.bar.advance(event.step - self.bar.done, f"loss {event.loss:.3f}{self.validation}")
