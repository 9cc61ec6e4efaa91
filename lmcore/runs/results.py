"""What `lmcore train --json` prints under `training`, and `lmcore plan --json` under `forecast`."""

import shlex

from lmcore.runs import promotions
from lmcore.runs.events import StartEvent
from lmcore.runs.records import Comparison, Evaluation, Outcome, RunSettings
from lmcore.runs.run import Run
from lmcore.storage.store import Stored


class Forecast(Stored):
    """What `lmcore plan` expects of a run. The memory and the time are estimates."""

    parameters: int
    steps: int
    epochs: float
    device: str
    memory_bytes: int
    available_bytes: int
    seconds: float  # for the steps that are left
    settings: RunSettings  # that model.size and train.minutes stand for


class TrainingResult(Outcome):
    id: str
    name: str | None
    dataset: str
    path: str
    model: str | None  # the folder of the model that it offers, unless its weights were freed
    already_finished: bool
    resumed_from: int | None
    started_from: str | None
    evaluation: Evaluation | None
    promoted: bool  # whether it is the output's model now
    decided: bool  # whether this command made that decision
    reason: str
    comparisons: list[Comparison]
    current: str | None  # the run that is the output's model
    overrule: str | None  # the command that would promote it


def result_of(run: Run, start: StartEvent | None, decided: bool) -> TrainingResult:
    """Describe a finished run. `start` is None if this command did not train it."""
    record, model = run.record, promotions.current(run.store)
    assert record.outcome
    is_current = model is not None and model.run.record.id == record.id
    folder = model.switch.folder if model and is_current else run.scored_folder
    overrule = shlex.join(["lmcore", "promote", run.store.root, record.id])
    return TrainingResult(
        **dict(record.outcome),
        id=record.id,
        name=record.name,
        dataset=record.dataset,
        path=run.store.path(run.folder),
        model=None if record.freed else run.path(folder),
        already_finished=start is None,
        resumed_from=start.resumed_from if start else None,
        started_from=record.started_from,
        evaluation=record.evaluation,
        promoted=is_current,
        decided=decided,
        reason=status_of(run, promotions.history(run.store))[1],
        comparisons=record.verdict.comparisons if record.verdict else [],
        current=model.run.record.id if model else None,
        overrule=None if is_current or record.freed else overrule,
    )


def status_of(run: Run, history: list[promotions.Switch]) -> tuple[str, str]:
    """Return where a run stands, in a word or two, and a sentence that says why."""
    record, active = run.record, promotions.still_active(history)
    verdict = record.verdict.reason if record.verdict else ""
    if active and active[0].run == record.id:
        if history[-1].action == "rollback":
            return "model", "A rollback returned to it."
        return "model", "It was promoted by hand." if active[
            0
        ].by_hand else verdict or "It was the last run to finish."
    if any(switch.run == record.id for switch in active):
        return "replaced", f"It was the model, and run {active[0].run} is now."
    if any(switch.run == record.id for switch in history):
        return "rolled back", "It was the model, and was rolled back."
    if record.diverged:
        return "diverged", "Its loss was not finite."
    if record.given_up:
        return "given up", f"It could not be resumed: {record.given_up}."
    if not record.outcome:
        if record.freed:
            return "given up", "Its checkpoints were removed to save space."
        return (
            ("training", "It is training now.")
            if run.is_running
            else ("interrupted", "The recipe's next run resumes it.")
        )
    if record.is_trial:
        return "trial", "It is a trial of a sweep."
    if record.awaits_decision and not verdict:
        return "finished", "It awaits a decision."
    return ("not promoted", verdict) if verdict else ("finished", "No decision was made on it.")
