"""The dashboard's artifacts. Failing to show something never fails a run."""

import json
import re
from contextlib import suppress
from pathlib import Path
from uuid import UUID

import httpx
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate

from lmcore.report.sections import Section
from tasks.runtime.prefect_internals import flow_run_context


class Artifact:
    """A table, image or progress bar of the current run. It is created when first shown, then updated."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._id: UUID | None = None

    def show(self, section: Section) -> None:
        if section.image:
            self._upload("image", section.image, section.title)
        else:
            self._upload("table", json.dumps(section.rows), section.title)

    def show_progress(self, share: float, title: str) -> None:
        """Show a progress bar. `title` is read as Markdown, so it must not hold users' text."""
        self._upload("progress", round(100.0 * share, 1), title)

    def _upload(self, type: str, data: str | float, description: str) -> None:
        if not (context := flow_run_context()):
            return
        with suppress(httpx.HTTPError):
            if self._id:
                context.client.update_artifact(self._id, ArtifactUpdate(data=data, description=description))
                return
            # With the recipe in the key, the dashboard keeps each table's history apart from other recipes'.
            parameters = context.parameters or {}
            name = f"{Path(parameters.get('recipe', '')).stem} {parameters.get('profile') or ''} {self.key}"
            key = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")
            artifact = ArtifactCreate(
                key=key, type=type, data=data, description=description, flow_run_id=context.flow_run.id
            )
            self._id = context.client.create_artifact(artifact).id
