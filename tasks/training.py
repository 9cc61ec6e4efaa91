"""The task that trains a model."""

from contextlib import ExitStack
from typing import Any

from prefect import get_run_logger

from lmcore.recipe import Recipe
from lmcore.report.page import update_page
from lmcore.report.training import curves, training_sections
from lmcore.runs.results import TrainingResult
from lmcore.storage.store import open_store
from lmcore.training.launch import train_recipe
from tasks.runtime.artifacts import Artifact
from tasks.runtime.progress import Bar, progress_bar, say
from tasks.runtime.stage import stage


@stage("train")
def train_model(recipe: Recipe) -> TrainingResult:
    with ExitStack() as stack:
        watcher = _Watcher(stack)
        training = train_recipe(recipe, watcher)
    watcher.progress.show_progress(1, "Trained")
    sections = training_sections(recipe, training)
    for section in sections:
        (watcher.curves if section.key == "curves" else Artifact(section.key)).show(section)
    update_page(open_store(recipe.output), recipe.file.stem, "training", sections)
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
