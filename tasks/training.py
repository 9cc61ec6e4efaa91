"""The task that trains a model."""

from contextlib import ExitStack
from typing import Any

from prefect import get_run_logger

from lmcore.commands.train import train_and_report
from lmcore.recipe import Recipe
from lmcore.report.training import curves
from lmcore.runs.results import TrainingResult
from tasks.runtime.artifacts import Artifact
from tasks.runtime.progress import Bar, progress_bar, say
from tasks.runtime.stage import stage


@stage("train")
def train_model(recipe: Recipe, dataset: object = None) -> TrainingResult:
    """Train on the published dataset. `dataset` is taken only so that Prefect draws the edge from publishing."""
    with ExitStack() as stack:
        watcher = _Watcher(stack)
        training, sections = train_and_report(recipe, watcher)
    watcher.progress.show_progress(1, "Trained")
    for section in sections:
        (watcher.curves if section.key == "curves" else Artifact(section.key)).show(section)
    return training


class _Watcher:
    bar: Bar

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.validation = ""
        self.progress, self.curves = Artifact("train-progress"), Artifact("curves")

    def __call__(self, event: dict[str, Any]) -> None:
        if event["event"] == "note":
            say(event["text"])
            get_run_logger().warning(event["text"])
        elif event["event"] == "start":
            resuming = f", from step {event['resumed_from']:,}" if event["resumed_from"] else ""
            say(
                f"Training {event['parameters']:,} parameters on {event['device']} for {event['steps']:,} steps"
                f"{resuming}, peak learning rate {event['peak_lr']:.3g}"
            )
            say("Epochs: " + ", ".join(f"{epochs:.3g} of {name}" for name, epochs in event["epochs"].items()))
            self.bar = self.stack.enter_context(progress_bar("Train", event["steps"], "steps", self.progress))
        elif event["event"] == "plot":
            self.curves.show(curves(event["path"]))
        elif event["event"] == "step":
            if event.get("validation_loss") is not None:
                self.validation = f", validation {event['validation_loss']:.3f}"
            self.bar.advance(event["step"] - self.bar.done, f"loss {event['loss']:.3f}{self.validation}")
