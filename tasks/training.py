"""The tasks that train a model, score it and decide on it."""

from collections.abc import Sequence

from lmcore.commands import sweep, train
from lmcore.dataset.summary import DatasetSummary
from lmcore.evaluation.promoting import promote_run
from lmcore.evaluation.scoring import evaluate_run
from lmcore.recipe import Recipe
from lmcore.report import samples
from lmcore.runs.results import TrainingResult
from lmcore.training.launch import train_recipe
from tasks.runtime.reporting import reporter
from tasks.runtime.stage import Handle, stage
from tasks.runtime.watching import Watcher


@stage("train")
def train_model(
    recipe: Recipe, dataset: DatasetSummary | None = None, name: str | None = None, is_trial: bool = False
) -> Handle:
    """Train on the published dataset, or a sweep's trial on `dataset`. Prefect draws an edge from that either way."""
    with Watcher() as watcher:
        trained = train_recipe(recipe, watcher, name, dataset.id if dataset and is_trial else None)
    return Handle(trained)


@stage("evaluate")
def evaluate_model(recipe: Recipe, trained: Handle) -> Handle:
    with Watcher() as watcher:
        evaluate_run(recipe, trained.value.run, watcher)
    return Handle(trained.value)


@stage("promote")
def promote_model(recipe: Recipe, scored: Handle) -> TrainingResult:
    with Watcher() as watcher:
        return train.decide(recipe, scored.value, watcher)


@stage("sample")
def sample_model(recipe: Recipe, training: TrainingResult) -> None:
    samples.sample_model(recipe, training)


@stage("close trial")
def close_trial(recipe: Recipe, scored: Handle) -> sweep.Trial:
    run = scored.value.run
    if run.record.is_trial:  # and not a night's run that happens to have these settings
        promote_run(recipe, run)
    return sweep.Trial(id=run.record.id)


@stage("rank")
def rank_trials(recipe: Recipe, trials: Sequence[tuple[sweep.Combination, sweep.Trial]]) -> sweep.Ranking:
    with Watcher() as watcher:
        ranking = sweep.rank(recipe, trials, watcher)
    order = "; ".join(f"{run.name} ({run.score:.3f})" for run in ranking.runs if run.score is not None)
    reporter().recorder.ranked(
        [run.id for run in ranking.runs if run.id], f"Best first, in {ranking.runs[0].measure.name}: {order}."
    )
    return ranking
