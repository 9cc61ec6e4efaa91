"""A served recipe's deployments: one for each flow, of which one may have the schedule."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from uuid import UUID

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.exceptions import ObjectNotFound

from flows import pipeline
from flows.schedules import schedules_of
from lmcore.base.errors import InputError
from lmcore.recipe import Recipe, load_recipe
from lmcore.report.journal import Entry
from lmcore.report.words import duration
from lmcore.storage.store import stamp_of
from tasks.runtime.prefect_internals import parameter_schema, schedule_runs_now

TAG = "lmcore-serve"
UNSERVED_TAG = "lmcore-unserved"  # on a deployment that we paused, and the user did not
SLUG_PREFIX = "from-recipe-"  # of our schedules. Any other was added in the dashboard
VERSION = "2"  # of a deployment whose own schedules have that slug
VERBS = {"pipeline": "prepares and trains", "prepare": "prepares", "train": "trains"}
FLOWS = (pipeline.pipeline, pipeline.prepare, pipeline.train)


@dataclass
class ServedRecipe:
    file: Path
    name: str
    profile: str | None
    overrides: list[str]
    settings: Recipe  # as they were when last right
    deployments: dict[str, UUID] = field(default_factory=dict)  # by flow
    problem: str | None = None  # what is wrong with the recipe now
    due: list[UUID] = field(default_factory=list)  # runs that wait for their turn
    paused: set[UUID] = field(default_factory=set)
    next_run: datetime | None = None
    is_schedule_paused: bool = False
    failure: Entry | None = None  # its last run, if that failed before it reached the output

    def refresh(self, client: SyncPrefectClient) -> bool:
        """Deploy if the schedule is new or has changed, and return whether it was. May raise InputError."""
        settings = load_recipe(self.file, self.profile, self.overrides)
        is_changed = not self.deployments or settings.schedule != self.settings.schedule
        if is_changed:
            self.deployments = {flow.name: self._deploy(client, flow, settings) for flow in FLOWS}
        self.settings = settings
        return is_changed

    def stamp(self) -> str | None:
        """Return a mark that changes when the recipe's file does."""
        with suppress(OSError):
            return stamp_of(self.file.stat())
        return None

    @property
    def flow(self) -> str:
        """The one that its schedule runs."""
        return self.settings.schedule.flow if self.settings.schedule else "pipeline"

    def has_paused_schedule(self, client: SyncPrefectClient) -> bool:
        schedule = self.settings.schedule
        if not (schedule and (schedule.cron or schedule.interval)):
            return False
        deployment = client.read_deployment(self.deployments[self.flow])
        return deployment.paused or not any(one.active for one in deployment.schedules)

    def describe(self) -> str:
        schedule = self.settings.schedule
        if not (schedule and (schedule.cron or schedule.interval)):
            return "no schedule in the recipe"
        if schedule.interval:
            when = f"every {duration(schedule.interval)}"
        elif daily := re.fullmatch(r"(\d+) (\d+) \* \* \*", schedule.cron or ""):
            when = f"every day at {int(daily[2]):02}:{int(daily[1]):02} ({schedule.timezone})"
        else:
            when = f"at {schedule.cron} ({schedule.timezone})"
        return f"{VERBS[self.flow]} {when}"

    def _deploy(self, client: SyncPrefectClient, flow: Flow, settings: Recipe) -> UUID:
        """Create or replace a deployment. What was done to it in the dashboard stays."""
        is_scheduled = settings.schedule and settings.schedule.flow == flow.name
        schedules = [
            DeploymentScheduleCreate(schedule=schedule, slug=f"{SLUG_PREFIX}{number}")
            for number, schedule in enumerate(schedules_of(settings), 1)
            if is_scheduled
        ]
        paused = False
        with suppress(ObjectNotFound):
            old = client.read_deployment_by_name(f"{flow.name}/{self.name}")
            if old.version == VERSION:
                paused = old.paused and UNSERVED_TAG not in old.tags
                schedules += [
                    DeploymentScheduleCreate(
                        schedule=added.schedule,
                        active=added.active,
                        parameters=added.parameters,
                        slug=added.slug,
                    )
                    for added in old.schedules
                    if not (added.slug or "").startswith(SLUG_PREFIX)
                ]
        id = client.create_deployment(
            flow_id=client.create_flow(flow),
            name=self.name,
            version=VERSION,
            description=flow.description,
            schedules=schedules,
            parameters={"recipe": str(self.file), "profile": self.profile, "overrides": self.overrides},
            parameter_openapi_schema=parameter_schema(flow),
            enforce_parameter_schema=True,
            entrypoint=f"flows.pipeline.{flow.name}",
            tags=[TAG],
            paused=paused,
        )
        if schedules and not paused:
            schedule_runs_now(client, id)
        return id


def name_recipes(settings: list[Recipe], profile: str | None, overrides: list[str]) -> list[ServedRecipe]:
    """Name each recipe after its file and profile, and after its folder if another file has the same name."""
    stems = [recipe.file.stem for recipe in settings]
    recipes = []
    for recipe in settings:
        folder = recipe.file.parent.name if stems.count(recipe.file.stem) > 1 else None
        name = "-".join(filter(None, [folder, recipe.file.stem, profile]))
        name = re.sub(r"[/%&><]", "_", name)  # which Prefect refuses in a name
        recipes.append(ServedRecipe(recipe.file, name, profile, overrides, recipe))
    if len({recipe.name for recipe in recipes}) < len(recipes):
        raise InputError("Two of these recipes have the same name in folders of the same name. Rename one.")
    return recipes


def pause_unserved(client: SyncPrefectClient, recipes: list[ServedRecipe]) -> None:
    """Pause the deployments of recipes that are no longer served, whose runs nobody would start."""
    served = {id for recipe in recipes for id in recipe.deployments.values()}
    for deployment in client.read_deployments():
        if TAG in deployment.tags and deployment.id not in served and not deployment.paused:
            client.update_deployment(deployment.id, DeploymentUpdate(tags=[TAG, UNSERVED_TAG]))
            client.pause_deployment(deployment.id)
