"""Keeping the database in LMCORE_HOME from growing for ever. The journal in each output is the lasting history."""

from contextlib import suppress

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import TERMINAL_STATES
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound

from tasks.runtime.live import only_run

RUNS_KEPT = 500
RUNS_REMOVED_AT_ONCE = 20
OUR_FLOWS = filters.FlowFilter(
    name=filters.FlowFilterName(any_=["pipeline", "prepare", "train", "sweep", "trial"])
)


def forget_old_runs(client: SyncPrefectClient, keep: int = RUNS_KEPT) -> None:
    """Remove the ended runs before the newest `keep`, with their tasks, logs and artifacts.

    Prefect's own vacuum goes by age, and does not run in the server that a command starts for itself.
    """
    ended = filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=list(TERMINAL_STATES)))
    for run in client.read_flow_runs(
        flow_filter=OUR_FLOWS,
        flow_run_filter=filters.FlowRunFilter(state=ended),
        sort=FlowRunSort.EXPECTED_START_TIME_DESC,
        offset=keep,
        limit=RUNS_REMOVED_AT_ONCE,
    ):
        with suppress(ObjectNotFound):  # another command got there first
            for artifact in client.read_artifacts(flow_run_filter=only_run(run.id)):
                client.delete_artifact(artifact.id)
            client.delete_flow_run(run.id)


def forget_samples(client: SyncPrefectClient) -> None:
    """Remove the tables and pictures that release 0.1.0 stored with its runs, which hold users' text."""
    kinds = filters.ArtifactFilter(type=filters.ArtifactFilterType(any_=["table", "image"]))
    query = {"flows": OUR_FLOWS.model_dump(mode="json"), "artifacts": kinds.model_dump(mode="json")}
    while found := client.request("POST", "/artifacts/filter", json=query).json():
        for artifact in found:
            client.delete_artifact(artifact["id"])
