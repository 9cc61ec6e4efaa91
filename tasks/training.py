"""The task that trains a model."""

from contextlib import ExitStack
from typing import Any

from lmcore.recipe import Recipe
from lmcore.training.launch import train_recipe
from tasks.progress import Bar, progress_bar, say
from tasks.stage import stage


@stage("train")
def train_model(recipe: Recipe) -> dict[str, Any]:
    with ExitStack() as stack:
        return train_recipe(recipe, _Watcher(stack))


class _Watcher:
    bar: Bar

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.validation = ""

    def __call__(self, event: dict[str, Any]) -> None:
        if event["event"] == "note":
            say(event["text"])
        elif event["event"] == "start":
            resuming = f", from step {event['resumed_from']:,}" if event["resumed_from"] else ""
            say(
                f"Training {event['parameters']:,} parameters on {event['device']} for {event['steps']:,} steps"
                f"{resuming}, peak learning rate {event['peak_lr']:.3g}"
            )
            say("Epochs: " + ", ".join(f"{epochs:.3g} of {name}" for name, epochs in event["epochs"].items()))
            self.bar = self.stack.enter_context(progress_bar("Train", event["steps"], "steps"))
        elif event["event"] == "step":
            if event.get("validation_loss") is not None:
                self.validation = f", validation {event['validation_loss']:.3f}"
            self.bar.advance(event["step"] - self.bar.done, f"loss {event['loss']:.3f}{self.validation}")
