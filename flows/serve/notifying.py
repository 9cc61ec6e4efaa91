"""Telling people how a served run ended: in the terminal, and through the recipe's `notify` block."""

from datetime import datetime
from typing import Any

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.client.schemas.objects import FlowRun

from flows.outcome import NOT_PROMOTED
from flows.serve.deployments import ServedRecipe
from lmcore.base.redaction import redact
from lmcore.base.terminal import one_line
from tasks.runtime.progress import say


def announce(recipe: ServedRecipe, run: FlowRun, url: str) -> None:
    state, schedule = run.state, recipe.settings.schedule
    assert state
    outcome, cause = f"{recipe.name}: {(state.name or '').lower()}", redact(state.message or "")
    log_line(f"{outcome}. {cause.removeprefix(f'{state.name}.').strip()}")
    needs_a_person = state.is_failed() or state.is_crashed() or state.name == NOT_PROMOTED
    if needs_a_person and schedule and schedule.notify:
        try:
            _load_notifier(schedule.notify).notify(f"{one_line(cause)}\n{url}", subject=f"lmcore {outcome}")
        except Exception as error:  # each service fails in its own way, and none may stop the schedule
            log_line(f"{recipe.name}: could not notify {schedule.notify} ({type(error).__name__})")


def check_notifier(recipe: ServedRecipe, prefect: str) -> None:
    """Warn of a missing notification block. It is no error, since blocks are made in this server's pages."""
    if (schedule := recipe.settings.schedule) and schedule.notify:
        try:
            _load_notifier(schedule.notify)
        except ValueError:
            log_line(
                f"{recipe.name}: there is no notification block {schedule.notify}. Make it at {prefect}/blocks"
            )


def log_line(text: str) -> None:
    say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {one_line(text)}")


def _load_notifier(name: str) -> Any:
    import prefect.blocks.notifications  # noqa: F401 (it registers the block types)

    block = Block.load(name)
    if not isinstance(block, NotificationBlock):
        raise ValueError(f"{name} is not a notification block")
    return block
