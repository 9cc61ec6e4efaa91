"""Starting the runs that are due, one at a time for each recipe, and recording how each ends.

Prefect's Runner will not do: it kills a cancelled run after a fixed 30 seconds, which saving a large
checkpoint outlasts, and it prevents overlap with leases, which a killed run keeps for up to five minutes.
"""

import os
import signal
import subprocess
import time
from contextlib import suppress
from datetime import UTC, datetime
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.responses import FlowRunResponse
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling, Pending

from flows.monitor.served import Served, write_served
from flows.outcome import SERVE_STOPPED
from flows.serve.deployments import ServedRecipe
from flows.serve.endings import paused_runs, record_ending
from flows.serve.notifying import announce, log_line
from flows.serve.server import python_command
from lmcore.base.errors import InputError, LmcoreError
from tasks.runtime import live
from tasks.runtime.home import home

RUNS_LISTED = 20  # of a recipe's next ones
# The server's own services change runs too, without a word: chiefly by scheduling them soon after a request.
ALERT_SECONDS, QUIET_SECONDS = 15, 30


class Supervisor:
    def __init__(self, client: SyncPrefectClient, recipes: list[ServedRecipe], monitor: str) -> None:
        self.client, self.recipes, self.monitor = client, recipes, monitor
        self.children: dict[UUID, tuple[ServedRecipe, subprocess.Popen]] = {}
        self.terminated: set[tuple[UUID, int]] = set()  # with its process, since a run may be tried again
        self.published: list[Served] | None = None
        self._last_poll = self._last_news = time.monotonic()
        self._last_seen: object = None
        for recipe in recipes:
            recipe.paused.update(paused_runs(recipe))

    def has_work(self, has_news: bool) -> bool:
        """Return whether a poll is called for. Polling every second would keep the server from ever being idle."""
        now, clock = datetime.now(UTC), time.monotonic()
        if has_news:
            self._last_news = clock
        return (
            clock - self._last_news < ALERT_SECONDS
            or clock - self._last_poll > QUIET_SECONDS
            or any(recipe.next_run and recipe.next_run <= now for recipe in self.recipes)
            or any(child.poll() is not None for _, child in self.children.values())
            or self._runs_and_recipes() != self._last_seen
        )

    def _runs_and_recipes(self) -> object:
        return set(live.tracked_runs()), [recipe.stamp() for recipe in self.recipes]

    def poll(self) -> None:
        """Close the runs that have ended, stop those that are asked to, and start those that are due."""
        seen, self._last_seen = self._runs_and_recipes(), None  # so that a poll that fails is repeated
        for run_id, (recipe, child) in list(self.children.items()):
            if child.poll() is not None:
                live.close_run(self.client, run_id)
                del self.children[run_id]
                self._report(recipe, run_id)
        busy = {os.path.realpath(recipe.file) for recipe, _ in self.children.values()}
        tracked = list(live.tracked_runs())
        self.terminated &= {(run.id, run.pid) for run in tracked}
        for run in tracked:
            if run.alive:
                busy.add(run.recipe)
                self._stop_if_asked(run)
            elif run.id not in self.children:
                live.close_run(self.client, run.id)
        for recipe in self.recipes:
            self._refresh(recipe)
            for run_id in list(recipe.paused):
                self._report(recipe, run_id)
            due, recipe.next_run = self._scheduled_runs(recipe)
            if due and os.path.realpath(recipe.file) not in busy:
                self._start(recipe, due.pop(0))
            recipe.due = due
            recipe.is_schedule_paused = not recipe.next_run and recipe.has_paused_schedule(self.client)
        self.publish()
        self._last_seen, self._last_poll = seen, time.monotonic()

    def publish(self) -> None:
        """Tell the monitor how the recipes stand."""
        if (served := list(map(self._as_served, self.recipes))) != self.published:
            # A full disk must not end the schedules. The next poll tries again.
            with suppress(LmcoreError, OSError):
                write_served(served)
                self.published = served

    def stop_all(self) -> None:
        """Cancel every run and wait for it, so that a training can save first."""
        for run_id, (_, child) in self.children.items():
            if (run_id, child.pid) not in self.terminated:
                with suppress(Exception):  # the server may be what has stopped
                    self.client.set_flow_run_state(run_id, Cancelling(message=SERVE_STOPPED))
                child.terminate()
        for _, child in self.children.values():
            child.wait()
        for run_id in self.children:
            live.close_run(self.client, run_id)

    def _refresh(self, recipe: ServedRecipe) -> None:
        try:
            if recipe.refresh(self.client):
                log_line(f"{recipe.name}: {recipe.describe()}")
            recipe.problem = None
        except InputError as error:  # its next run will fail with this too
            recipe.problem = str(error)

    def _scheduled_runs(self, recipe: ServedRecipe) -> tuple[list[UUID], datetime | None]:
        """Return the runs that are due, oldest first, and the next one's time. Missed runs go, but for the latest."""
        now = datetime.now(UTC)

        def start_time(run: FlowRunResponse) -> datetime:
            return run.next_scheduled_start_time or now

        deployments = list(recipe.deployments.values())
        runs = sorted(
            self.client.get_scheduled_flow_runs_for_deployments(deployments, limit=RUNS_LISTED),
            key=start_time,
        )
        due = [run for run in runs if start_time(run) <= now]
        missed = [run.id for run in due if run.auto_scheduled and not run.run_count][:-1]
        for run_id in missed:
            self.client.delete_flow_run(run_id)
        if missed:
            return self._scheduled_runs(recipe)
        return [run.id for run in due], next(map(start_time, runs[len(due) :]), None)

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
        log_line(f"{recipe.name}: started, {self.monitor}/runs/{run_id}")

    def _stop_if_asked(self, run: live.TrackedRun) -> None:
        """Stop a run that is cancelled or paused, or deleted, after which nobody could see or stop it."""
        with suppress(ObjectNotFound):
            state = self.client.read_flow_run(run.id).state
            if not state or state.is_running() or state.is_pending():
                return
            if state.is_final() and not state.is_cancelled():  # its process is about to end
                return
        if (run.id, run.pid) not in self.terminated:
            self.terminated.add((run.id, run.pid))
            with suppress(ProcessLookupError):
                os.kill(run.pid, signal.SIGTERM)

    def _report(self, recipe: ServedRecipe, run_id: UUID) -> None:
        """Record and announce how a run ended. One that is paused is asked about until it no longer is."""
        was_paused = run_id in recipe.paused
        try:
            run = self.client.read_flow_run(run_id)
        except ObjectNotFound:
            recipe.paused.discard(run_id)
            return
        assert run.state
        if run.state.is_paused():
            recipe.paused.add(run_id)
        else:
            recipe.paused.discard(run_id)
        if run.state.is_final():
            record_ending(self.client, recipe, run)
        if run.state.is_final() or not was_paused:
            announce(recipe, run, f"{self.monitor}/runs/{run_id}")

    def _as_served(self, recipe: ServedRecipe) -> Served:
        started = [run_id for run_id, (of, _) in self.children.items() if of is recipe]
        return Served(
            name=recipe.name,
            file=str(recipe.file),
            output=recipe.settings.output,
            schedule=recipe.describe(),
            flow=recipe.flow,
            deployments=recipe.deployments,
            problem=recipe.problem,
            next_run=recipe.next_run,
            under_way=[*started, *recipe.due],
            paused=sorted(recipe.paused),
            is_schedule_paused=recipe.is_schedule_paused,
            failure=recipe.failure,
        )
