"""What can be done from the monitor. Each action is first a proposal, which says what it will do."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Cancelling

from flows.monitor.places import PREFIX, Place
from flows.monitor.served import Served
from lmcore.base.errors import InputError
from lmcore.base.redaction import redact
from lmcore.commands import switching
from lmcore.dataset import versions
from lmcore.preparation import guard
from lmcore.report import journal
from lmcore.report.overview import Overview, TrainingRun
from lmcore.report.words import moment
from lmcore.runs import promotions
from tasks.runtime import live

FLOWS = {
    "pipeline": "It reads the recipe and its files again, redoes only what changed, trains, and promotes the model "
    "if it is no worse.",
    "prepare": "It reads the recipe and its files again, and publishes the dataset, redoing only what changed.",
    "train": "It trains on the published dataset, and promotes the model if it is no worse.",
}


@dataclass(frozen=True)
class Proposal:
    question: str
    effects: list[str]
    button: str
    carry_out: Callable[[], str]  # returns the address of the page that shows what happened
    premise: str = ""  # what it takes to be so. If that changes before it is confirmed, it is refused


def run_now(place: Place, target: str) -> Proposal:
    """Propose the recipe's usual run, or with a `target`, one like that."""
    if not (served := place.served):
        raise InputError(f"This recipe is not served. Add it to the command: `lmcore serve {place.file}`.")
    flow, parameters = _like(served, target)
    effects = [FLOWS[flow]]
    if overrides := parameters.get("overrides"):
        effects.append(f"It has the same overrides as before: `{redact(' '.join(overrides))}`.")
    if served.under_way or Overview(place.store, 10).running:
        effects.append("A run of this recipe is under way, so this one waits for it.")
    return Proposal(f"Run {place.name} now?", effects, "Run now", lambda: _start(served, flow, parameters))


def cancel(place: Place, target: str) -> Proposal:
    if not can_cancel(place, target):
        raise InputError("That run has ended, or was not started through this server.")
    has_process = target in (str(run.id) for run in live.tracked_runs())

    def carry_out() -> str:
        with _client() as client:
            state = client.read_flow_run(UUID(target)).state
            if state and not state.is_final():
                is_working = state.is_running() or state.is_pending()
                client.set_flow_run_state(
                    target, Cancelling() if is_working else Cancelled(), force=not is_working
                )
        return f"{PREFIX}/runs/{target}?cancelled"

    effect = "It is not running now, and will not be started."
    if has_process:
        effect = (
            "A training saves its step and stops. The next run carries on from the work that was finished."
        )
    return Proposal("Cancel this run?", [effect], "Cancel the run", carry_out)


def can_cancel(place: Place, id: str) -> bool:
    waiting = [*place.served.under_way, *place.served.paused] if place.served else []
    return id in map(str, [*waiting, *(run.id for run in live.tracked_runs())])


def resume(place: Place, target: str) -> Proposal:
    if not (place.served and target in map(str, place.served.paused)):
        raise InputError("That run is no longer paused, or its recipe is not served here.")

    def carry_out() -> str:
        with _client() as client:
            client.resume_flow_run(UUID(target))
        return f"{PREFIX}/runs/{target}"

    return Proposal("Resume this run?", ["It carries on from the step that it saved."], "Resume", carry_out)


def accept(place: Place, target: str) -> Proposal:
    entry = journal.find(place.store, target)
    if not (entry and (held := entry.held)) or held.after != versions.current_id(place.store):
        raise InputError("No version is held back from that run any longer.")

    def carry_out() -> str:
        guard.accept(place.store, held)
        recorded = switching.record(place.store, "accept", "Loss accepted", held.reason, settles=entry.file)
        return _start(place.served, *_like(place.served, target)) if place.served else _done(place, recorded)

    then = "A run starts now, and publishes" if place.served else "The next run publishes"
    effects = [
        held.reason,
        f"{then} what is left. If much more has been lost since, that is held back again.",
    ]
    if held.changes:
        effects.insert(
            1, "; ".join(f"{change.change.capitalize()} {change.what}" for change in held.changes) + "."
        )
    return Proposal("Accept the loss?", effects, "Accept the loss", carry_out)


def dismiss(place: Place, target: str) -> Proposal:
    if not (entry := journal.find(place.store, target)):
        raise InputError("That run is not in this output's journal. The notice goes with the next run.")

    def carry_out() -> str:
        message = (
            f"The notice about the run of {moment(entry.started)} was dismissed. Nothing else was changed."
        )
        return _done(
            place, switching.record(place.store, "dismiss", "Notice dismissed", message, settles=entry.file)
        )

    effects = ["The model and the dataset stay as they are. If the trouble comes again, so does the notice."]
    return Proposal("Dismiss this notice?", effects, "Dismiss", carry_out)


def promote(place: Place, target: str) -> Proposal:
    output = Overview(place.store)
    model, shown = output.model, output.training_run(target)
    if not (shown and shown.run.finished):
        raise InputError("That run has no model to promote. It is unfinished, or its weights were removed.")
    if model and model.run.record.id == target:
        raise InputError("That run is the model already.")
    effects = [
        f"{_named(shown)} becomes the model{f', in place of {_named(model, False)}' if model else ''}."
    ]
    if shown.state == "not promoted":
        effects.append(f"It was not promoted for this reason: {shown.reason}")
    effects.append("Whatever loads `model` in the output gets it from then on. Rolling back undoes this.")

    def carry_out() -> str:
        return _done(place, switching.promote(place.output, target).entry)

    return Proposal("Promote this run?", effects, "Promote", carry_out, _model_id(model))


def roll_back(place: Place, target: str) -> Proposal:
    output = Overview(place.store)
    earlier = output.described(promotions.model_before(place.store).run)
    instead = f", in place of {_named(output.model, False)}" if output.model else ""
    effects = [
        f"{_named(earlier)} becomes the model again{instead}.",
        "No later run promotes the present one again. You can, on the Models page.",
    ]

    def carry_out() -> str:
        return _done(place, switching.roll_back_model(place.output).entry)

    return Proposal("Roll back the model?", effects, "Roll back", carry_out, _model_id(output.model))


def roll_back_dataset(place: Place, target: str) -> Proposal:
    current, earlier = versions.version_before(place.store)
    effects = [
        f"Version `{earlier}` becomes the dataset again, in place of `{current}`. The model stays as it is.",
        "The present version is not published again while the sources give it, so mend or remove the files.",
    ]

    def carry_out() -> str:
        return _done(place, switching.roll_back_dataset(place.output).entry)

    return Proposal("Roll back the dataset?", effects, "Roll back", carry_out, current)


# Each takes the id of the run that it is about, or "" if it is about the whole output.
ACTIONS = {
    "run": run_now,
    "cancel": cancel,
    "resume": resume,
    "accept": accept,
    "dismiss": dismiss,
    "promote": promote,
    "roll-back": roll_back,
    "roll-back-dataset": roll_back_dataset,
}


def _client() -> SyncPrefectClient:
    return get_client(sync_client=True)


def _like(served: Served, run_id: str) -> tuple[str, dict[str, Any]]:
    """Return the flow and the settings of an earlier run of this recipe, or else those of its usual run."""
    if run_id:
        with _client() as client, suppress(ObjectNotFound, ValueError):
            run = client.read_flow_run(UUID(run_id))
            flow = client.read_flow(run.flow_id).name
            if flow in served.deployments and run.parameters.get("recipe") == served.file:
                return flow, {key: run.parameters.get(key) for key in ("profile", "overrides")}
    return served.flow, {}


def _start(served: Served, flow: str, parameters: dict[str, Any]) -> str:
    with _client() as client:
        run = client.create_flow_run_from_deployment(served.deployments[flow], parameters=parameters)
    return f"{PREFIX}/runs/{run.id}"


def _done(place: Place, entry: str | None) -> str:
    return f"{place.url}?done={entry or ''}"


def _named(shown: TrainingRun, opens_sentence: bool = True) -> str:
    score = "" if shown.scores.score is None else f" ({shown.scores.describe()})"
    return f"{'Run' if opens_sentence else 'run'} {shown.run.record.name or shown.run.record.id}{score}"


def _model_id(model: TrainingRun | None) -> str:
    return model.run.record.id if model else "none"
