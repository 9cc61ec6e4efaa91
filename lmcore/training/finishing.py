"""Saving a run's models and its outcome, once its last step is taken. Only the main process does this."""

from pathlib import Path

from lmcore.base.errors import DamagedError
from lmcore.models.saving import ModelBundle, save_model
from lmcore.runs.records import BEST, Outcome
from lmcore.runs.run import Run
from lmcore.training.checkpoints import load_weights, read_checkpoint


def finish(run: Run, outcome: Outcome, bundle: ModelBundle, has_last_weights: bool) -> None:
    """`bundle` is a whole model. Unless it `has_last_weights`, they are read from the last checkpoint."""

    def load(step: int) -> bool:
        if checkpoint := read_checkpoint(run, step):
            load_weights(run, checkpoint, bundle.model)
        return checkpoint is not None

    def save(name: str) -> None:
        run.store.remove(name)
        with run.store.staging(name, run.scratch) as folder:
            save_model(bundle, Path(folder))

    if not (has_last_weights or load(outcome.steps)):
        raise DamagedError("The last checkpoint is damaged. The same command resumes from the one before it.")
    save(run.model_folder)
    best_folder = f"{run.folder}/{BEST}"
    if outcome.best_step and outcome.best_step < outcome.steps and load(outcome.best_step):
        save(best_folder)
    else:
        run.store.remove(best_folder)  # which an earlier attempt may have left
    run.store.remove(run.scratch)
    run.save(outcome=outcome, weights=run.weight_sizes())
