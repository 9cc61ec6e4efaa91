"""Recording how a served run ended, where its own process could not."""

from contextlib import suppress
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun

from flows.entries import entry_of
from flows.monitor import places
from flows.serve.deployments import ServedRecipe
from lmcore.report import journal
from lmcore.report.page import write_report
from lmcore.report.recording import summary_of
from lmcore.report.trouble import ended_runs
from lmcore.storage.opening import open_store


def record_ending(client: SyncPrefectClient, recipe: ServedRecipe, run: FlowRun) -> None:
    """Put a run that has its final state in the journal, unless it is there. Failing to must not end the schedules."""
    recipe.failure = None
    ended = entry_of(run, client.read_flow(run.flow_id).name)
    found, store = places.find_entry(str(run.id)), open_store(recipe.settings.output)
    with suppress(Exception):
        if found and found[1].state == "paused":  # and then cancelled, or not resumed in time
            place, entry = found
            summary = summary_of(entry, ended.state)
            changes = {"state": ended.state, "summary": summary, "message": ended.message}
            journal.save(place.store, entry.model_copy(update=changes))
            write_report(place.store)
            if run.name.endswith(entry.summary):
                client.set_flow_run_name(run.id, run.name.removesuffix(entry.summary) + summary)
        elif found and ended.state == "crashed":
            write_report(found[0].store)
        elif not found and ended.state in ("failed", "crashed"):
            recipe.failure = ended
            # A wrong recipe names no output, so its run goes in the one that the recipe last had.
            if recipe.problem and store.is_ours():
                journal.save(store, ended)
                write_report(store)
                recipe.failure = None


def paused_runs(recipe: ServedRecipe) -> list[UUID]:
    """Return the runs that the journal last knew as paused."""
    store = open_store(recipe.settings.output)
    with suppress(Exception):
        runs = ended_runs(journal.read(store, journal.files(store)[:20]))
        return [UUID(run.id) for run in runs if run.state == "paused"]
    return []
