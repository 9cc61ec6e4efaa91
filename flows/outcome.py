"""Recording a flow's run in the output's journal, and giving Prefect its outcome as a state, a name and a summary."""

import re
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
from prefect import State, get_run_logger
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.exceptions import ObjectNotFound, Pause
from prefect.states import Cancelled, Completed, Failed

from flows.entries import entry_of
from flows.monitor import places
from flows.setup import begin
from lmcore.base.errors import explain
from lmcore.base.stopping import Stopped, heeding_one_sigterm
from lmcore.base.terminal import one_line
from lmcore.preparation.guard import HeldBackError
from lmcore.recipe import Recipe
from lmcore.report.journal import Entry
from lmcore.report.recording import Recorder, recording
from lmcore.report.words import duration, signed
from tasks.runtime.failures import is_request_to_stop, log_if_unexpected, public_message
from tasks.runtime.live import only_run
from tasks.runtime.prefect_internals import flow_run_context, is_generated_name
from tasks.runtime.reporting import reporting

NOT_PROMOTED, HELD_BACK = "Not promoted", "Held back"  # states' names
CANCELLED = "Cancelled. The next run resumes its work."
SERVE_STOPPED = "`lmcore serve` was stopped."
NAME_CHARS = 110
FOLDERS = re.compile(r"(?<!\S)/\S+/")


def run_recipe(
    work: Callable[[Recipe], Any],
    recipe: str,
    profile: str | None,
    overrides: list[str] | None,
    name: str | None = None,
) -> State:
    """Read the recipe afresh and do a flow's work. The state holds its result, or its error."""
    shown = _ShownRun(places.name_of(Path(recipe), profile), name)
    recorder = None
    try:
        settings = begin(recipe, profile, overrides)
        with recording(settings, shown.new_entry()) as recorder, reporting(recorder):
            places.remember(settings, profile)
            try:
                with heeding_one_sigterm():
                    result = work(settings)
            except BaseException as error:
                if is_request_to_stop(error):
                    _record_stop(recorder, shown.state(), error)
                raise
    except BaseException as error:
        entry = recorder.entry if recorder and recorder.entry.ended else None
        if is_request_to_stop(error):
            shown.end(entry, "Cancelled")
            return _stopped(shown.state(), error)
        log_if_unexpected(error)
        has_read_documents = recorder and recorder.entry.stages
        message = public_message(error) if has_read_documents else one_line(" ".join(explain(error).split()))
        get_run_logger().error("%s", message)
        shown.end(entry, "Failed", message)
        return Failed(
            data=error, message=message, name=HELD_BACK if isinstance(error, HeldBackError) else "Failed"
        )
    entry = recorder.entry
    message = f"{entry.summary}. {entry.model.reason if entry.model else entry.message}".strip()
    if entry.state == "not promoted":
        message += f" To use it anyway: {result.training.overrule}"
    get_run_logger().info("%s", one_line(message))
    shown.end(entry, entry.summary)
    # Where the run keeps a name that was typed, its state's name has to give the outcome.
    state_name = (
        entry.summary if shown.typed_name and entry.state == "completed" else entry.state.capitalize()
    )
    return Completed(data=result, name=state_name, message=one_line(message))


def _record_stop(recorder: Recorder, state: State | None, error: BaseException) -> None:
    if isinstance(error, Pause) or (state and state.is_paused()):
        recorder.end("paused")
    elif state and state.is_running() and not isinstance(error, KeyboardInterrupt):
        recorder.end("crashed", "Another program told its process to end. The next run resumes its work.")
    else:
        recorder.end("cancelled", SERVE_STOPPED if state and state.message == SERVE_STOPPED else "")


def _stopped(state: State | None, error: BaseException) -> State:
    """Return the state of a run that has stopped, or raise what leaves its state to others."""
    if state and (state.is_cancelling() or (state.is_running() and isinstance(error, KeyboardInterrupt))):
        return Cancelled(data=Stopped(CANCELLED), message=CANCELLED)
    if state and not state.is_running():
        # It is paused, cancelled or due to run again. Only with Pause does Prefect end a flow and set no state.
        raise Pause(state=state)
    raise error


class _ShownRun:
    """What Prefect's pages show of the present run. Failing to show something never fails it."""

    def __init__(self, recipe_name: str, given_name: str | None) -> None:
        context = flow_run_context()
        self.client, self.run, self.recipe_name = context.client, context.flow_run, one_line(recipe_name)
        name = self.run.name
        is_ours = name == self.recipe_name or name.startswith(f"{self.recipe_name}: ")  # as after a retry
        is_typed = self.run.deployment_id and not (
            self.run.auto_scheduled or is_ours or is_generated_name(name)
        )
        self.typed_name: str | None = name if is_typed else given_name
        self.artifact = None
        with suppress(httpx.HTTPError):
            self.client.set_flow_run_name(self.run.id, one_line(self.typed_name or self.recipe_name))
            summary = ArtifactCreate(
                type="markdown", description="Summary", data=self._link("Watch it"), flow_run_id=self.run.id
            )
            # A run that is tried again has one already.
            earlier = (
                self.client.read_artifacts(flow_run_filter=only_run(self.run.id))
                if self.run.run_count > 1
                else []
            )
            self.artifact = (earlier[0] if earlier else self.client.create_artifact(summary)).id

    def new_entry(self) -> Entry:
        return entry_of(self.run, flow_run_context().flow.name, self.typed_name)

    def state(self) -> State | None:
        with suppress(httpx.HTTPError, ObjectNotFound):
            return self.client.read_flow_run(self.run.id).state
        return None

    def end(self, entry: Entry | None, outcome: str, cause: str = "") -> None:
        """`outcome` stands in if the run ended before it had an entry."""
        outcome = entry.summary if entry else outcome
        with suppress(httpx.HTTPError, ObjectNotFound):
            if not self.typed_name:
                # The name is all that the top of a run's page shows, so a cause goes there too.
                name = ": ".join(filter(None, [self.recipe_name, outcome, FOLDERS.sub("", cause)]))
                self.client.set_flow_run_name(
                    self.run.id, textwrap.shorten(name, NAME_CHARS, placeholder="…")
                )
            if self.artifact:
                text = f"### {outcome}\n\n{_counts(entry) if entry else ''}\n\n{self._link('See it')}"
                self.client.update_artifact(self.artifact, ArtifactUpdate(data=text))

    def _link(self, words: str) -> str:
        url = places.run_url(self.run.id)
        return (
            f"[{words} in lmcore's monitor]({url})" if url else "The output's `report.html` has the details."
        )


def _counts(entry: Entry) -> str:
    """Return a Markdown table, of numbers alone."""
    rows = {}
    if dataset := entry.dataset:
        growth = dataset.growth.values()
        rows["Documents"] = f"{dataset.documents:,} ({signed(sum(one.documents for one in growth))})"
        rows["Tokens"] = f"{dataset.tokens:,} ({signed(sum(one.tokens for one in growth))})"
        rows["Files"] = f"{dataset.files.processed:,} processed, {dataset.files.reused:,} reused"
    if entry.model and entry.model.score is not None:
        rows["Score"] = entry.model.describe()
    if entry.ended:
        rows["Time"] = duration((entry.ended - entry.started).total_seconds())
    return "| | |\n|---|---|\n" + "\n".join(f"| {name} | {value} |" for name, value in rows.items())
