"""What `lmcore train` does: train a model, score it, and decide on it."""

from lmcore.evaluation.promoting import free_old_runs, promote_run
from lmcore.evaluation.scoring import evaluate_run
from lmcore.recipe import Recipe
from lmcore.runs.events import Listener, ignore
from lmcore.runs.results import TrainingResult, result_of
from lmcore.training.launch import Trained, train_recipe


def train_and_decide(recipe: Recipe, on_event: Listener = ignore, name: str | None = None) -> TrainingResult:
    """The stages of the flow `train`, as plain calls."""
    trained = train_recipe(recipe, on_event, name)
    evaluate_run(recipe, trained.run, on_event)
    return decide(recipe, trained, on_event)


def decide(recipe: Recipe, trained: Trained, on_event: Listener) -> TrainingResult:
    decided = promote_run(recipe, trained.run, on_event)
    free_old_runs(recipe, trained.run)
    return result_of(trained.run, trained.start, decided)
