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
from tasks.runtime.prefect_internals import parameter_schema

TAG = "lmcore-serve"
FLOWS = (pipeline.pipeline, pipeline.prepare, pipeline.train)


@dataclass
class ServedRecipe:
    file: Path
    name: str
    profile: str | None
    overrides: list[str]
    schedule: ScheduleSettings | None = None
    deployments: list[UUID] = field(default_factory=list)

    def refresh(self, client: SyncPrefectClient) -> bool:
        """Deploy if the schedule is new or has changed, and return whether it was. May raise InputError."""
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
                parameter_openapi_schema=parameter_schema(flow),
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
        if schedule and schedule.cron:
            return f"{self.name}: {schedule.flow} at {schedule.cron} ({schedule.timezone})"
        if schedule and schedule.interval:
            return f"{self.name}: {schedule.flow} every {timedelta(seconds=schedule.interval)}"
        return f"{self.name}: no schedule; start it from the dashboard"


def _schedules(schedule: ScheduleSettings) -> list[DeploymentScheduleCreate]:
    if schedule.cron:
        cron = CronSchedule(cron=schedule.cron, timezone=schedule.timezone)
        return [DeploymentScheduleCreate(schedule=cron)]
    if schedule.interval:
        # From a fixed midnight, so that restarting does not shift the times.
        midnight = datetime(2026, 1, 1, tzinfo=ZoneInfo(schedule.timezone))
        interval = IntervalSchedule(
            interval=timedelta(seconds=schedule.interval), anchor_date=midnight, timezone=schedule.timezone
        )
        return [DeploymentScheduleCreate(schedule=interval)]
    return []


def name_recipes(files: list[Path], profile: str | None, overrides: list[str]) -> list[ServedRecipe]:
    """Name each recipe after its file and profile, and after its folder if another file has the same name."""
    stems = [file.stem for file in files]
    recipes = []
    for file in files:
        folder = file.parent.name if stems.count(file.stem) > 1 else None
        name = "-".join(filter(None, [folder, file.stem, profile]))
        name = re.sub(r"[/%&><]", "_", name)  # which Prefect refuses in a name
        recipes.append(ServedRecipe(file, name, profile, overrides))
    if len({recipe.name for recipe in recipes}) < len(recipes):
        raise InputError("Two of these recipes have the same name in folders of the same name. Rename one.")
    return recipes


def pause_unserved(client: SyncPrefectClient, recipes: list[ServedRecipe]) -> None:
    """Pause the deployments of recipes that are no longer served, whose runs nobody would start."""
    served = {id for recipe in recipes for id in recipe.deployments}
    for deployment in client.read_deployments():
        if TAG in deployment.tags and deployment.id not in served and not deployment.paused:
            client.pause_deployment(deployment.id)
