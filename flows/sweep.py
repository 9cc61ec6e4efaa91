"""The flow of `lmcore sweep`, with a subflow for each combination."""

from typing import Annotated

from prefect import flow
from pydantic import Field

from flows.pipeline import prepare_dataset
from flows.setup import Overrides, Profile, RecipePath, begin, literal_name, recipe_flow
from lmcore.base import stopping
from lmcore.base.errors import BusyError, LmcoreError, UnavailableError
from lmcore.commands.sweep import Ranking, Trial, check_has_held_out_text, combinations, sweeping
from lmcore.recipe import load_recipe
from lmcore.training.launch import check_settings
from tasks.runtime.progress import say
from tasks.training import close_trial, evaluate_model, rank_trials, train_model

Values = Annotated[list[str], Field(description="Such as optimizer.lr=1e-3,3e-3")]


@recipe_flow
def sweep(recipe: RecipePath, profile: Profile = None, values: Values | None = None) -> Ranking:
    """Train each combination of the values, and rank the runs on one held-out set."""
    planned = combinations(recipe, profile or None, values or [])
    settings = begin(recipe, profile, planned[0].overrides)
    for combination in planned:
        check_settings(load_recipe(recipe, profile or None, combination.overrides))
    trials, errors = [], []
    with sweeping(settings):
        for number, combination in enumerate(planned, 1):
            say(f"Trial {number} of {len(planned)}: {combination.name}")
            named = trial.with_options(flow_run_name=literal_name(combination.name))
            try:
                trials.append((combination, named(recipe, profile, combination.overrides, combination.name)))
            except (BusyError, UnavailableError, stopping.Stopped):
                raise
            except LmcoreError as error:  # such as a loss that is not finite, which is a result too
                say(str(error))
                errors.append(error)
                trials.append((combination, Trial(error=str(error))))
        if len(errors) == len(trials):
            raise errors[0]
        return rank_trials(settings, trials)


@flow(persist_result=False)
def trial(recipe: RecipePath, profile: Profile, overrides: Overrides, name: str) -> Trial:
    """Prepare and train one combination. Neither `dataset` nor `model` moves."""
    settings = begin(recipe, profile, overrides)
    dataset = prepare_dataset(settings, is_trial=True).dataset
    assert dataset
    check_has_held_out_text(settings, dataset.id)
    return close_trial(
        settings, evaluate_model(settings, train_model(settings, dataset, name, is_trial=True))
    )
