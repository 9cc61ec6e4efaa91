"""The dashboard's artifacts. Failing to show something never fails a run."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.context import FlowRunContext

from lmcore.report.sections import Section


class Artifact:
    """Made when it is first shown, and updated in place after that."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._id: UUID | None = None

    def show(self, section: Section) -> None:
        self._put(
            "image" if section.image else "table", section.image or json.dumps(section.rows), section.title
        )

    def show_progress(self, share: float, title: str) -> None:
        """`title` is read as Markdown, so it must not hold users' text."""
        self._put("progress", round(100.0 * share, 1), title)

    def _put(self, type: str, data: Any, description: str) -> None:
        context = FlowRunContext.get()
        if not context or not context.flow_run:
            return
        client: Any = context.client  # the synchronous one, since our flows are
        with suppress(httpx.HTTPError):
            if self._id:
                client.update_artifact(self._id, ArtifactUpdate(data=data, description=description))
                return
            # With the recipe in the key, the dashboard keeps each table's history apart from other recipes'.
            given = context.parameters or {}
            name = f"{Path(given.get('recipe', '')).stem} {given.get('profile') or ''} {self.key}"
            key = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")
            artifact = ArtifactCreate(
                key=key, type=type, data=data, description=description, flow_run_id=context.flow_run.id
            )
            self._id = client.create_artifact(artifact).id
