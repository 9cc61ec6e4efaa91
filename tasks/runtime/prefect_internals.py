"""Every use of a Prefect name or message that its guides do not cover. Check these when upgrading Prefect.

Each import is inside its function, because Prefect is slow to import and reads its settings when it does.
"""

from datetime import timedelta
from functools import partial
from typing import Any

UI_PREFIX = "/v2"  # of the current pages' addresses


def is_routine_message(message: str) -> bool:
    """Return whether a line of Prefect's own log only repeats a run's state, or gives a name that it will not keep."""
    openings = ("Beginning flow run", "Finished in state", "Task run failed with state")
    return message.startswith(openings) and " - Retry " not in message


def is_generated_name(name: str) -> bool:
    """Return whether a run's name is one that Prefect makes up, such as `brave-otter`."""
    from coolname.data import config

    def words(key: str) -> set[str]:
        entry: Any = config[key]
        return set(entry.get("words", ())).union(*map(words, entry.get("lists", ())))

    adjective, _, noun = name.partition("-")
    return adjective in words("adj_any") and noun in words("subj")


def is_pause_requested() -> bool:
    context = flow_run_context()
    return context is not None and context.flow_run_suspension_request.is_requested()


def is_unreachable_error(error: Exception) -> bool:
    """Return whether this is the RuntimeError with which a flow says that it cannot reach the server."""
    return str(error).startswith("Failed to reach API")


def may_change_a_run(method: str, path: str) -> bool:
    """Return whether a request to the API may change a flow run or a deployment. Its queries are POSTs too."""
    queries = ("/filter", "/count", "/history", "/paginate", "/lateness", "/get_scheduled_flow_runs")
    is_about_runs = path.startswith(("/api/flow_runs", "/api/deployments", "/api/flows"))
    return is_about_runs and method != "GET" and not path.endswith(queries)


def create_server_app(with_dashboard: bool) -> Any:
    """Return the server's ASGI app. `prefect server start` cannot take over an open socket."""
    from prefect.server.api import background_workers
    from prefect.server.api.server import create_app

    if with_dashboard:
        # No setting reaches the worker that runs the server's services, which looks for work eight times a second.
        second = timedelta(seconds=1)
        slower = partial(
            background_workers.Worker, minimum_check_interval=second, scheduling_resolution=second
        )
        vars(background_workers)["Worker"] = slower
    return create_app(ephemeral=not with_dashboard)


def execute_flow_run(flow: Any, flow_run: Any) -> None:
    """Carry out, in this process, a run that the server has already created."""
    from prefect.flow_engine import run_flow

    run_flow(flow, flow_run=flow_run, return_type="state")


def flush_logs_and_events(timeout_seconds: float) -> None:
    """Wait for the logs and task states that Prefect sends in the background."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=timeout_seconds)
    EventsWorker.drain_all(timeout=timeout_seconds)


def flow_run_context() -> Any:
    """Return the current run's context, with `client`, `flow_run` and `parameters`, or None outside a run."""
    from prefect.context import FlowRunContext

    context = FlowRunContext.get()
    return context if context and context.flow_run else None


def parameter_schema(flow: Any) -> dict[str, Any]:
    """Return the JSON schema from which the dashboard draws a flow's form."""
    return flow.parameters.model_dump_for_openapi()


def schedule_runs_now(client: Any, deployment_id: Any) -> None:
    """Create a deployment's next runs, which the server would otherwise do some seconds later."""
    client.request("POST", "/deployments/{id}/schedule", path_params={"id": deployment_id})


def wrapped_future(future: Any) -> Any:
    """Return the concurrent or Dask future inside a Prefect future, which itself cannot be cancelled."""
    return future.wrapped_future
