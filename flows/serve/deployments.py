"""A served recipe's deployments: one for each flow, of which one may have the schedule."""

import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

from flows import pipeline
from lmcore.base.errors import InputError
from lmcore.recipe import load_recipe
from lmcore.runs.schedule import ScheduleSettings

TAG = "lmcore-serve"
FLOWS = (pipeline.pipeline, pipeline.prepare, pipeline.train)


@dataclass
class Served:
    file: Path
    name: str
    profile: str | None
    overrides: list[str]
    schedule: ScheduleSettings | None = None
    deployments: list[UUID] = field(default_factory=list)

    def refresh(self, client: SyncPrefectClient) -> bool:
        """Deploy, if the schedule is new or has changed. Raises InputError for a wrong recipe."""
        schedule = load_recipe(self.file, self.profile, self.overrides).schedule
        if self.deployments and schedule == self.schedule:
            return False
        self.deployments = [
            client.create_deployment(
                flow_id=client.create_flow(flow),
                name=self.name,
                description=flow.description,
                schedules=_schedules(schedule) if schedule and schedule.flow == flow.name else [],
                parameters={"recipe": str(self.file), "profile": self.profile, "overrides": self.overrides},
                parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
                enforce_parameter_schema=True,
                entrypoint=f"flows.pipeline.{flow.name}",
                tags=[TAG],
                paused=False,
            )
            for flow in FLOWS
        ]
        self.schedule = schedule
        return True

    def describe(self) -> str:
        schedule = self.schedule
        if not schedule or not (schedule.cron or schedule.interval):
            return f"{self.name}: no schedule; start it from the dashboard"
        when = (
            f"at {schedule.cron} ({schedule.timezone})"
            if schedule.cron
            else f"every {timedelta(seconds=schedule.interval or 0)}"
        )
        return f"{self.name}: {schedule.flow} {when}"


def _schedules(schedule: ScheduleSettings) -> list[DeploymentScheduleCreate]:
    if schedule.cron:
        return [
            DeploymentScheduleCreate(schedule=CronSchedule(cron=schedule.cron, timezone=schedule.timezone))
        ]
    if schedule.interval:
        # From a fixed midnight, so that restarting does not shift the times.
        midnight = datetime(2026, 1, 1, tzinfo=ZoneInfo(schedule.timezone))
        every = IntervalSchedule(
            interval=timedelta(seconds=schedule.interval), anchor_date=midnight, timezone=schedule.timezone
        )
        return [DeploymentScheduleCreate(schedule=every)]
    return []


def name_recipes(files: list[Path], profile: str | None, overrides: list[str]) -> list[Served]:
    stems = [file.stem for file in files]

    def name(file: Path) -> str:
        parts = [file.parent.name * (stems.count(file.stem) > 1), file.stem, profile]
        return re.sub(r"[/%&><]", "_", "-".join(filter(None, parts)))  # which Prefect refuses in a name

    served = [Served(file, name(file), profile, overrides) for file in files]
    if len({one.name for one in served}) < len(served):
        raise InputError("Two of these recipes have the same name in folders of the same name. Rename one.")
    return served


def pause_others(client: SyncPrefectClient, served: list[Served]) -> None:
    """Those of recipes that were served once, whose runs nobody would pick up now."""
    ours = {id for recipe in served for id in recipe.deployments}
    for deployment in client.read_deployments():
        if TAG in deployment.tags and deployment.id not in ours and not deployment.paused:
            client.pause_deployment(deployment.id)
