"""Starting the runs that are due, one at a time for each recipe, and recording how each ends.

Prefect's Runner will not do: it kills a cancelled run after a fixed 30 seconds, which saving a large
checkpoint outlasts, and it prevents overlap with leases, which a killed run keeps for up to five minutes.
"""

import os
import re
import signal
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.client.orchestration import SyncPrefectClient
from prefect.exceptions import ObjectNotFound
from prefect.states import Pending

from flows.serve.deployments import ServedRecipe
from flows.serve.server import python_command
from flows.setup import NOT_PROMOTED
from lmcore.base.errors import InputError
from lmcore.base.redaction import redact
from lmcore.base.terminal import one_line
from tasks.runtime import live
from tasks.runtime.home import home
from tasks.runtime.prefect_internals import FAILURE_PREFIX
from tasks.runtime.progress import say

ERROR_PREFIX = re.compile(rf"^{FAILURE_PREFIX}((Input|HeldBack|Lmcore|Busy|Damaged)Error: )?")


class Supervisor:
    def __init__(self, client: SyncPrefectClient, recipes: list[ServedRecipe], dashboard: str) -> None:
        self.client, self.recipes, self.dashboard = client, recipes, dashboard
        self.children: dict[UUID, tuple[ServedRecipe, subprocess.Popen]] = {}
        self.terminated: set[UUID] = set()

    def poll(self) -> None:
        """Close the runs that have ended, stop the cancelled ones, and start those that are due."""
        for run_id, (recipe, child) in list(self.children.items()):
            if child.poll() is not None:
                live.close_run(self.client, run_id, cancelled=run_id in self.terminated)
                del self.children[run_id]
                self._report(recipe, run_id)
        busy = {os.path.realpath(recipe.file) for recipe, _ in self.children.values()}
        for run in live.tracked_runs():
            if run.alive:
                busy.add(run.recipe)
                self._stop_if_cancelled(run)
            elif run.id not in self.children:
                live.close_run(self.client, run.id, cancelled=run.id in self.terminated)
        for recipe in self.recipes:
            with suppress(InputError):  # its next run will fail, and show the message
                if recipe.refresh(self.client):
                    _log(recipe.describe())
            if (due := self._due_runs(recipe)) and os.path.realpath(recipe.file) not in busy:
                self._start(recipe, due[0])

    def check_notifiers(self) -> None:
        """Warn of missing notification blocks. It is no error, since they are made in this dashboard."""
        for recipe in self.recipes:
            if recipe.schedule and (name := recipe.schedule.notify):
                try:
                    _load_notifier(name)
                except ValueError:
                    advice = f"Make it at {self.dashboard}/blocks"
                    _log(f"{recipe.name}: there is no notification block {name}. {advice}")

    def stop_all(self) -> None:
        """Stop every run and wait for it, so that a training can save first."""
        for run_id, (_, child) in self.children.items():
            if run_id not in self.terminated:
                child.terminate()
        for _, child in self.children.values():
            child.wait()
        for run_id in self.children:
            live.close_run(self.client, run_id, cancelled=True)

    def _due_runs(self, recipe: ServedRecipe) -> list[UUID]:
        """Return the runs that are due, oldest first. Of the missed scheduled runs, delete all but the latest."""
        runs = self.client.get_scheduled_flow_runs_for_deployments(recipe.deployments, datetime.now(UTC))
        runs.sort(key=lambda run: run.next_scheduled_start_time or datetime.now(UTC))
        missed = [run.id for run in runs if run.auto_scheduled][:-1]
        for run_id in missed:
            self.client.delete_flow_run(run_id)
        if missed:
            return self._due_runs(recipe)  # the server lists only so many at once
        return [run.id for run in runs]

    def _start(self, recipe: ServedRecipe, run_id: UUID) -> None:
        if self.client.set_flow_run_state(run_id, Pending()).status.value != "ACCEPT":
            return
        live.announce_pending(run_id)
        child = subprocess.Popen(
            python_command("flows.serve.run_process", str(run_id)),
            stdin=subprocess.PIPE,
            cwd=home(),
            start_new_session=True,
        )
        self.children[run_id] = recipe, child
        _log(f"{recipe.name}: started, {self.dashboard}/runs/flow-run/{run_id}")

    def _stop_if_cancelled(self, run: live.TrackedRun) -> None:
        try:
            state = self.client.read_flow_run(run.id).state
            cancelled = state and (state.is_cancelling() or state.is_cancelled())
        except ObjectNotFound:
            cancelled = True  # deleted, after which nobody could see or stop it
        if cancelled and run.id not in self.terminated and run.pid:
            self.terminated.add(run.id)
            with suppress(ProcessLookupError):
                os.kill(run.pid, signal.SIGTERM)

    def _report(self, recipe: ServedRecipe, run_id: UUID) -> None:
        try:
            state = self.client.read_flow_run(run_id).state
        except ObjectNotFound:
            return
        assert state
        needs_a_person = state.is_failed() or state.is_crashed() or state.name == NOT_PROMOTED
        outcome = f"{recipe.name}: {(state.name or '').lower()}"
        cause = ERROR_PREFIX.sub("", redact(state.message or "")) if needs_a_person else ""
        _log(f"{outcome}. {cause}")
        if needs_a_person and recipe.schedule and recipe.schedule.notify:
            try:
                _load_notifier(recipe.schedule.notify).notify(
                    f"{one_line(cause)}\n{self.dashboard}/runs/flow-run/{run_id}", subject=f"lmcore {outcome}"
                )
            except Exception as error:  # each service fails in its own way, and none may stop the schedule
                _log(f"{recipe.name}: could not notify {recipe.schedule.notify} ({type(error).__name__})")


def _load_notifier(name: str) -> Any:
    import prefect.blocks.notifications  # noqa: F401 (it registers the block types)

    block = Block.load(name)
    if not isinstance(block, NotificationBlock):
        raise ValueError(f"{name} is not a notification block")
    return block


def _log(text: str) -> None:
    say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {one_line(text)}")
