"""A flow run of Prefect's as an entry of the journal."""

from prefect.client.schemas.objects import FlowRun

from lmcore.base.redaction import redact
from lmcore.report.journal import Entry

UNDER_WAY = {"SCHEDULED": "waiting", "PENDING": "waiting", "RUNNING": "running", "CANCELLING": "running"}


def entry_of(run: FlowRun, flow: str, name: str | None = None) -> Entry:
    """Return the entry that a run begins with. It also stands for one that never reached its output."""
    assert run.state
    started_by = "command"
    if run.deployment_id:
        started_by = "schedule" if run.auto_scheduled else "dashboard"
    fields: dict[str, object] = {
        "id": str(run.id),
        "command": flow,
        "name": name,
        "overrides": list(map(redact, run.parameters.get("overrides") or run.parameters.get("values") or [])),
        "started_by": started_by,
        "state": UNDER_WAY.get(run.state.type.value, run.state.type.value.lower()),
    }
    if run.state.is_final():
        ended = run.state.timestamp
        fields |= {"started": run.start_time or ended, "ended": ended, "message": run.state.message or ""}
    return Entry.model_validate(fields)
