"""What came of a training run."""

from lmcore.storage.store import Stored


class Outcome(Stored):
    """The figures of a finished run, as run.json holds them."""

    steps: int
    parameters: int
    peak_lr: float
    epochs: dict[str, float]
    loss: float | None
    validation_loss: float | None
    best_step: int | None
    best_validation_loss: float | None


class TrainingResult(Outcome):
    """What `lmcore train --json` prints under `training`."""

    id: str
    dataset: str
    path: str
    model: str
    already_finished: bool
    resumed_from: int | None
    started_from: str | None
