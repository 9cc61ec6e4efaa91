"""Starting the runs that are due, one at a time for each recipe, and seeing each to its true end.

Prefect's own runner kills a cancelled run after 30 seconds, which a large checkpoint outlasts, and tracks
overlap with leases, which outlive a kill. On one machine, processes and locks tell the truth.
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

from flows.serve.deployments import Served
from flows.serve.server import python_command
from lmcore.base.errors import InputError
from lmcore.base.redaction import redact
from lmcore.base.terminal import one_line
from tasks.runtime import live
from tasks.runtime.home import home
from tasks.runtime.progress import say


class Supervisor:
    def __init__(self, client: SyncPrefectClient, served: list[Served], dashboard: str) -> None:
        self.client, self.served, self.dashboard = client, served, dashboard
        self.children: dict[UUID, tuple[Served, subprocess.Popen]] = {}
        self.signalled: set[UUID] = set()

    def look_around(self) -> None:
        for id, (recipe, child) in list(self.children.items()):
            if child.poll() is not None:
                live.close_run(self.client, id, cancelled=id in self.signalled)
                del self.children[id]
                self._report(recipe, id)
        busy = {os.path.realpath(recipe.file) for recipe, _ in self.children.values()}
        for run in live.announced():
            if run.alive:
                busy.add(run.recipe)
                self._pass_on_cancellation(run)
            elif run.id not in self.children:
                live.close_run(self.client, run.id, cancelled=run.id in self.signalled)
        for recipe in self.served:
            with suppress(InputError):  # its next run will fail, and show the message
                if recipe.refresh(self.client):
                    _log(recipe.describe())
            if (due := self._due(recipe)) and os.path.realpath(recipe.file) not in busy:
                self._start(recipe, due[0])

    def check_notifiers(self) -> None:
        """Only a warning, since blocks are made in the dashboard, which has to be running for that."""
        for recipe in self.served:
            if recipe.schedule and (name := recipe.schedule.notify):
                try:
                    load_notifier(name)
                except ValueError:
                    _log(
                        f"{recipe.name}: there is no notification block {name}. Make it at {self.dashboard}/blocks"
                    )

    def stop_all(self) -> None:
        """A training saves first."""
        for id, (_, child) in self.children.items():
            if id not in self.signalled:
                child.terminate()
        for _, child in self.children.values():
            child.wait()
        for id in self.children:
            live.close_run(self.client, id, cancelled=True)

    def _due(self, recipe: Served) -> list[UUID]:
        """Runs that a person asked for, and only the latest of those that the schedule has missed."""
        runs = self.client.get_scheduled_flow_runs_for_deployments(recipe.deployments, datetime.now(UTC))
        runs.sort(key=lambda run: run.next_scheduled_start_time or datetime.now(UTC))
        missed = [run.id for run in runs if run.auto_scheduled][:-1]
        for id in missed:
            self.client.delete_flow_run(id)
        if missed:
            return self._due(recipe)  # the server lists only so many at once
        return [run.id for run in runs]

    def _start(self, recipe: Served, id: UUID) -> None:
        if self.client.set_flow_run_state(id, Pending()).status.value != "ACCEPT":
            return
        os.close(
            live.hold_for_life(home() / "live" / str(id), {"pid": 0, "recipe": ""})
        )  # in case we die first
        child = subprocess.Popen(
            python_command("flows.serve.run_process", str(id)),
            stdin=subprocess.PIPE,
            cwd=home(),
            start_new_session=True,
        )
        self.children[id] = recipe, child
        _log(f"{recipe.name}: started, {self.dashboard}/runs/flow-run/{id}")

    def _pass_on_cancellation(self, run: live.Live) -> None:
        try:
            state = self.client.read_flow_run(run.id).state
            cancelled = state and (state.is_cancelling() or state.is_cancelled())
        except ObjectNotFound:
            cancelled = True  # deleted, after which nobody could see or stop it
        if cancelled and run.id not in self.signalled and run.pid:
            self.signalled.add(run.id)
            with suppress(ProcessLookupError):
                os.kill(run.pid, signal.SIGTERM)

    def _report(self, recipe: Served, id: UUID) -> None:
        try:
            state = self.client.read_flow_run(id).state
        except ObjectNotFound:
            return
        assert state
        failed = state.is_failed() or state.is_crashed()
        outcome, cause = f"{recipe.name}: {(state.name or '').lower()}", redact(state.message or "") * failed
        cause = re.sub(
            r"^Flow run encountered an exception: ((Input|HeldBack|Lmcore|Busy|Damaged)Error: )?", "", cause
        )
        _log(f"{outcome}. {cause}")
        if failed and recipe.schedule and recipe.schedule.notify:
            try:
                load_notifier(recipe.schedule.notify).notify(
                    f"{one_line(cause)}\n{self.dashboard}/runs/flow-run/{id}", subject=f"lmcore {outcome}"
                )
            except Exception as error:  # each service fails in its own way, and none may stop the schedule
                _log(f"{recipe.name}: could not notify {recipe.schedule.notify} ({type(error).__name__})")


def load_notifier(name: str) -> Any:
    import prefect.blocks.notifications  # noqa: F401 (it registers the block types)

    block = Block.load(name)
    if not isinstance(block, NotificationBlock):
        raise ValueError(f"{name} is not a notification block")
    return block


def _log(text: str) -> None:
    say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {one_line(text)}")
