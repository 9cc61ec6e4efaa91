"""The stage that scores a run: the model that it starts from, and the one that it offers."""

from lmcore.dataset.dataset import Dataset
from lmcore.evaluation.card import write_cards
from lmcore.evaluation.entries import all_entries
from lmcore.evaluation.held_out import HeldOut
from lmcore.evaluation.statistics import score_sets
from lmcore.evaluation.subjects import START, Subject, model_of, save_losses, start_of
from lmcore.recipe import Recipe
from lmcore.runs import promotions
from lmcore.runs.events import Listener, ignore
from lmcore.runs.records import LAST, Evaluation, Scores
from lmcore.runs.run import Run


def starts_from_a_model(run: Run) -> bool:
    return bool(run.record.started_from) or "path" in run.record.settings.get("model", {})


def score_start(recipe: Recipe, run: Run, on_event: Listener) -> Scores:
    """Score the model that a run starts from. The losses are saved, so this loads it only once."""
    return _score(run, START, start_of(run, recipe, on_event), _held_out(recipe, run))


def evaluate_run(recipe: Recipe, run: Run, on_event: Listener = ignore) -> None:
    """Score a finished run, unless that is done, and write its cards."""
    folder, evaluation = offered_folder(recipe, run), run.record.evaluation
    if (evaluation and evaluation.folder == folder) or not (run.finished and run.has_dataset):
        return
    outcome = run.record.outcome
    assert outcome
    held_out = _held_out(recipe, run)
    before = None
    # Even random weights find some positives, by the words that they share with their queries.
    if (starts_from_a_model(run) or held_out.dataset.manifest.pairs) and run.has_start:
        before = _score(run, START, start_of(run, recipe, on_event), held_out)
    after = _score(run, folder, model_of(run, folder, recipe.train.device, on_event), held_out)
    step = outcome.steps if folder == LAST else outcome.best_step or outcome.steps
    evaluation = Evaluation(folder=folder, step=step, before=before, after=after)
    write_cards(run, held_out.dataset.manifest, evaluation)
    # Another command may be deciding on it.
    with promotions.switching(run.store, f"scoring run {run.record.id}"):
        run.record = run.reloaded().record
        run.save(evaluation=evaluation)


def offered_folder(recipe: Recipe, run: Run) -> str:
    """Return which of a run's models is put forward: that of its best validated step, or with `always` its last."""
    for switch in reversed(promotions.history(run.store)):
        if switch.run == run.record.id and run.has_model(switch.folder):
            return switch.folder
    return LAST if recipe.promote.when == "always" else run.best_folder


def _held_out(recipe: Recipe, run: Run) -> HeldOut:
    return HeldOut(Dataset.open(recipe.output, run.record.dataset), [run], recipe.train.eval_tokens)


def _score(run: Run, name: str, subject: Subject, held_out: HeldOut) -> Scores:
    validation, fixed = held_out.validation(), held_out.fixed()
    known = len(subject.losses)
    losses = subject.score(all_entries(validation, fixed))
    if len(losses) > known:
        save_losses(run, name, losses, all_entries(validation) or all_entries(fixed))
    return score_sets(validation, fixed, losses, held_out.count_left_out())
