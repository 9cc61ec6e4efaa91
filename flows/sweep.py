"""The flow of `lmcore sweep`, with a subflow for each combination."""

from typing import Annotated

from prefect import State
from pydantic import Field

from flows.outcome import run_recipe
from flows.pipeline import prepare_dataset
from flows.setup import Overrides, Profile, RecipePath, begin, recipe_flow
from lmcore.base import stopping
from lmcore.base.errors import BusyError, LmcoreError, UnavailableError
from lmcore.base.terminal import one_line
from lmcore.commands.sweep import Combination, Ranking, Trial, check_has_held_out_text, combinations, sweeping
from lmcore.recipe import Recipe, load_recipe
from lmcore.training.launch import check_settings
from tasks.runtime.failures import state_of, unwrap
from tasks.runtime.progress import say
from tasks.training import close_trial, evaluate_model, rank_trials, train_model

Values = Annotated[list[str], Field(description="Such as optimizer.lr=1e-3,3e-3")]


@recipe_flow
def sweep(recipe: RecipePath, profile: Profile = None, values: Values | None = None) -> State:
    """Train each combination of the values, and rank the runs on one held-out set."""
    planned = combinations(recipe, profile or None, values or [])

    def work(settings: Recipe) -> Ranking:
        for combination in planned:
            check_settings(load_recipe(recipe, profile or None, combination.overrides))
        with sweeping(settings):
            return rank_trials(settings, _run_trials(recipe, profile, planned))

    return run_recipe(work, recipe, profile, planned[0].overrides)


def _run_trials(
    recipe: str, profile: str | None, planned: list[Combination]
) -> list[tuple[Combination, Trial]]:
    trials, errors = [], []
    for number, combination in enumerate(planned, 1):
        say(f"Trial {number} of {len(planned)}: {combination.name}")
        # Prefect takes the name as a template.
        name = one_line(combination.name).replace("{", "{{").replace("}", "}}")
        state = trial.with_options(flow_run_name=name)(
            recipe, profile, combination.overrides, combination.name, return_state=True
        )
        try:
            trials.append((combination, unwrap(state.result(raise_on_failure=False))))
        except (BusyError, UnavailableError, stopping.Stopped):
            raise
        except LmcoreError as error:  # such as a loss that is not finite, which is a result too
            say(str(error))
            errors.append(error)
            trials.append((combination, Trial(error=str(error))))
    if len(errors) == len(trials):
        raise errors[0]
    return trials


@recipe_flow
def trial(recipe: RecipePath, profile: Profile, overrides: Overrides, name: str) -> Trial | State:
    """Prepare and train one combination. Neither `dataset` nor `model` moves."""
    try:
        settings = begin(recipe, profile, overrides)
        dataset = prepare_dataset(settings, is_trial=True).dataset
        assert dataset
        check_has_held_out_text(settings, dataset.id)
        trained = train_model(settings, dataset, name, is_trial=True)
        return close_trial(settings, evaluate_model(settings, trained))
    except BaseException as error:
        return state_of(error)
