"""What the flows share: their parameters, their runs' names, and how a run begins."""

from pathlib import Path
from typing import Annotated

from prefect import flow
from prefect.runtime import deployment, flow_run
from pydantic import Field

from lmcore.base.terminal import one_line
from lmcore.recipe import Recipe, load_recipe
from lmcore.runs.schedule import DEFAULT_MAX_LOSS
from tasks.runtime import live

RecipePath = Annotated[str, Field(description="The recipe's path")]
Profile = Annotated[str | None, Field(description="A profile of the recipe")]
Overrides = Annotated[list[str] | None, Field(description="Such as optimizer.lr=1e-3")]
RebuildVocab = Annotated[bool, Field(description="Replace the kept vocabulary")]
AcceptLoss = Annotated[bool, Field(description="Publish even if many documents are gone")]


def _run_name() -> str:
    parameters = flow_run.parameters
    words = [flow_run.flow_name, Path(parameters["recipe"]).stem, parameters.get("profile")]
    return one_line(" ".join(filter(None, words))).replace("{", "{{").replace("}", "}}")


recipe_flow = flow(flow_run_name=_run_name, persist_result=False)


def begin(recipe: str, profile: str | None, overrides: list[str] | None) -> Recipe:
    """Tell `lmcore serve` that this run is alive, and read its recipe."""
    live.track_run(flow_run.id, recipe)
    return load_recipe(recipe, profile or None, overrides or [])


def max_loss(recipe: Recipe, accept_loss: bool) -> float | None:
    """Return the share of documents that this run may lose. A run by hand has no limit, since someone sees it."""
    if accept_loss or not deployment.id:
        return None
    return recipe.schedule.max_loss if recipe.schedule else DEFAULT_MAX_LOSS
