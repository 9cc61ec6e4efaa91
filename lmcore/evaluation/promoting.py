"""The stage that makes a scored run the model, or records why not."""

from lmcore.base.errors import DamagedError, InputError
from lmcore.evaluation.judging import judge
from lmcore.evaluation.scoring import evaluate_run, offered_folder
from lmcore.recipe import Recipe
from lmcore.runs import freeing, promotions
from lmcore.runs.events import Listener, NoteEvent, ignore
from lmcore.runs.results import status_of
from lmcore.runs.run import Run, all_runs
from lmcore.storage.store import Store


def promote_run(recipe: Recipe, run: Run, on_event: Listener = ignore) -> bool:
    """Decide on a finished run and act on it, unless that is done. Return whether this call decided."""
    store = run.store
    while run.finished and is_undecided(recipe, run):
        model, folder = promotions.current(store), offered_folder(recipe, run)
        verdict = judge(recipe, run, folder, model, on_event)  # which may take long, so it holds no lock
        with promotions.switching(store, f"deciding on run {run.record.id}"):
            run.record = run.reloaded().record
            latest = promotions.current(store)
            is_same_model = (latest and latest.switch) == (model and model.switch)
            if is_same_model and run.finished and is_undecided(recipe, run):
                # It awaits the decision until the history has it, so that after a kill the next night acts.
                run.save(verdict=verdict, awaits_decision=True)
                if verdict.promoted:
                    promotions.promote(run, folder, by_hand=False)
                run.save(awaits_decision=False)
                return True
    _close(run)
    return False


def _close(run: Run) -> None:
    """Note that a run awaits nothing. With the lock taken, this also mends a link that a kill left behind."""
    with promotions.switching(run.store, f"deciding on run {run.record.id}"):
        run.record = run.reloaded().record
        if run.record.awaits_decision and run.record.outcome:
            run.save(awaits_decision=False)


def decide_pending(recipe: Recipe, store: Store, but: Run, on_event: Listener) -> None:
    """Decide on the runs that were killed after saving their model, so that the next night can build on them."""
    for run in all_runs(store):
        record = run.record
        is_pending = record.awaits_decision and not record.is_trial and run.finished and not run.is_running
        if is_pending and record.id != but.record.id:
            on_event(
                NoteEvent(
                    text=f"Run {run.label} had finished with no decision. {_decide(recipe, run, on_event)}"
                )
            )


def _decide(recipe: Recipe, run: Run, on_event: Listener) -> str:
    try:
        its_recipe = recipe.for_run(run.record.recipe)
        evaluate_run(its_recipe, run, on_event)
        promote_run(its_recipe, run, on_event)
    except (InputError, DamagedError) as error:  # which would otherwise stop every later night
        _close(run)
        return f"It cannot be scored, so it is not promoted: {error}"
    state, reason = status_of(run, promotions.history(run.store))
    return f"It is {'now the model' if state == 'model' else 'not promoted'}. {reason}"


def free_old_runs(recipe: Recipe, latest: Run) -> None:
    """Apply `keep_runs`. The run that the command has just reported on stays, however old it is."""
    if recipe.keep_runs:
        with promotions.switching(latest.store, "removing old weights"):
            for run in freeing.old_runs(latest.store, recipe.keep_runs):
                if run.record.id != latest.record.id:
                    freeing.free(run)


def is_undecided(recipe: Recipe, run: Run) -> bool:
    """A refused run is considered again if the `promote` settings change. One that has been the model never is."""
    record = run.record
    if any(switch.run == record.id for switch in promotions.history(run.store)):
        return False
    return record.awaits_decision or record.verdict is None or record.verdict.settings != recipe.promote
