"""What the flows share: their parameters, and how a run begins."""

from typing import Annotated

from prefect import flow
from prefect.runtime import deployment, flow_run
from pydantic import Field

from flows.schedules import schedules_of
from lmcore.recipe import Recipe, load_recipe
from lmcore.runs.schedule import DEFAULT_MAX_LOSS
from tasks.runtime import live

RecipePath = Annotated[str, Field(description="The recipe's path")]
Profile = Annotated[str | None, Field(description="A profile of the recipe")]
Overrides = Annotated[list[str] | None, Field(description="Such as optimizer.lr=1e-3")]
RebuildVocab = Annotated[bool, Field(description="Replace the kept vocabulary")]
AcceptLoss = Annotated[bool, Field(description="Publish even if many documents are gone")]
Name = Annotated[str | None, Field(description="A name for the training run")]

recipe_flow = flow(persist_result=False)


def begin(recipe: str, profile: str | None, overrides: list[str] | None) -> Recipe:
    """Tell `lmcore serve` that this run is alive, and read its recipe."""
    live.track_run(flow_run.id, recipe)
    settings = load_recipe(recipe, profile or None, overrides or [])
    schedules_of(settings)  # which refuses a wrong cron
    return settings


def max_loss(recipe: Recipe, accept_loss: bool) -> float | None:
    """Return the share of its text that a source may lose. A run by hand has no limit, since someone sees it."""
    if accept_loss or not deployment.id:
        return None
    return recipe.schedule.max_loss if recipe.schedule else DEFAULT_MAX_LOSS
