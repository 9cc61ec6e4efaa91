"""What the flows share: their parameters, their runs' names, and how a run begins and ends."""

from pathlib import Path
from typing import Annotated

from prefect import State, flow
from prefect.runtime import deployment, flow_run
from prefect.states import Completed
from pydantic import Field

from lmcore.base.terminal import one_line
from lmcore.commands.results import Result
from lmcore.recipe import Recipe, load_recipe
from lmcore.runs.schedule import DEFAULT_MAX_LOSS
from tasks.runtime import live

RecipePath = Annotated[str, Field(description="The recipe's path")]
Profile = Annotated[str | None, Field(description="A profile of the recipe")]
Overrides = Annotated[list[str] | None, Field(description="Such as optimizer.lr=1e-3")]
RebuildVocab = Annotated[bool, Field(description="Replace the kept vocabulary")]
AcceptLoss = Annotated[bool, Field(description="Publish even if many documents are gone")]
Name = Annotated[str | None, Field(description="A name for the training run")]
NOT_PROMOTED = "Not promoted"  # a state's name


def _run_name() -> str:
    parameters = flow_run.parameters
    words = [flow_run.flow_name, Path(parameters["recipe"]).stem, parameters.get("profile")]
    return literal_name(" ".join(filter(None, words)))


def literal_name(name: str) -> str:
    """Escape a run's name, which Prefect takes as a template."""
    return one_line(name).replace("{", "{{").replace("}", "}}")


recipe_flow = flow(flow_run_name=_run_name, persist_result=False)


def begin(recipe: str, profile: str | None, overrides: list[str] | None) -> Recipe:
    """Tell `lmcore serve` that this run is alive, and read its recipe."""
    live.track_run(flow_run.id, recipe)
    return load_recipe(recipe, profile or None, overrides or [])


def end(recipe: Recipe, result: Result) -> Result | State:
    """Give a deployment's run a state of its own if its model fell short, since nobody sees what it prints."""
    training = result.training
    if (
        deployment.id
        and training
        and training.decided
        and not training.promoted
        and recipe.promote.when != "never"
    ):
        message = f"{training.reason} To use it anyway: {training.overrule}"
        return Completed(name=NOT_PROMOTED, message=one_line(message))
    return result


def max_loss(recipe: Recipe, accept_loss: bool) -> float | None:
    """Return the share of its text that a source may lose. A run by hand has no limit, since someone sees it."""
    if accept_loss or not deployment.id:
        return None
    return recipe.schedule.max_loss if recipe.schedule else DEFAULT_MAX_LOSS
