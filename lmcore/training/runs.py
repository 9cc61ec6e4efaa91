"""A run's identity and its folder. Importing this does not load torch."""

import os
from pathlib import Path
from typing import Any

from lmcore.dataset.store import Store, Stored
from lmcore.hashing import checksum, digest
from lmcore.recipe import Recipe

LATEST_MODEL = "model"
# These change how a run is carried out or watched, not the model that it gives.
INCIDENTAL = {"device", "eval_every", "eval_tokens"}


class Outcome(Stored):
    steps: int
    parameters: int
    peak_lr: float
    loss: float
    validation_loss: float | None


class RunRecord(Stored):
    """run.json"""

    id: str
    dataset: str
    settings: dict[str, Any]
    outcome: Outcome | None = None  # set once the model is saved


def shaping_settings(recipe: Recipe) -> dict[str, Any]:
    """Only what differs from the defaults, so that a release with a new key keeps every run's id."""
    sections = recipe.model_dump(
        mode="json", include={"model", "optimizer", "scheduler", "train"}, exclude_defaults=True
    )
    train = {key: value for key, value in sections.get("train", {}).items() if key not in INCIDENTAL}
    sections["train"] = train
    if recipe.model.path and os.path.isdir(recipe.model.path):
        sections["model"]["path"] = _content(Path(recipe.model.path))
    return {name: section for name, section in sections.items() if section}


def _content(folder: Path) -> str:
    sums = []
    for path in sorted(
        path for pattern in ("config.json", "*.safetensors", "*.bin") for path in folder.glob(pattern)
    ):
        with path.open("rb") as file:
            sums.append(checksum(file))
    return digest(sums)


class Run:
    def __init__(self, store: Store, record: RunRecord) -> None:
        self.store, self.record = store, record
        self.folder = f"runs/{record.id}"
        self.scratch = f"{self.folder}/.scratch"

    @classmethod
    def of(cls, store: Store, dataset: str, settings: dict[str, Any]) -> "Run":
        """The run of these settings on this version, whether or not it has started."""
        id = digest(dataset, settings)[:12]
        return cls.load(store, id) or cls(store, RunRecord(id=id, dataset=dataset, settings=settings))

    @classmethod
    def load(cls, store: Store, id: str) -> "Run | None":
        try:
            return cls(store, RunRecord.model_validate_json(store.read(f"runs/{id}/run.json")))
        except (OSError, ValueError):
            return None

    @property
    def finished(self) -> bool:
        return self.record.outcome is not None and self.store.exists(f"{self.folder}/model/config.json")

    def path(self, name: str) -> str:
        return self.store.path(f"{self.folder}/{name}")

    def save(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)
        content = self.record.model_dump_json(indent=2).encode()
        self.store.write(f"{self.folder}/run.json", content, durable=True, scratch=self.scratch)

    def make_latest(self) -> None:
        if self.store.target(LATEST_MODEL) != f"{self.folder}/model":
            self.store.point(LATEST_MODEL, f"{self.folder}/model", self.scratch)
        self.store.remove(self.scratch)
