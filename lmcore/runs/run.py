"""A run's folder. Importing this does not load torch."""

import re
from collections.abc import Container
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from lmcore.base.errors import DamagedError, InputError, quoted_names
from lmcore.dataset.versions import has_version
from lmcore.runs.records import BEST, LAST, RunRecord
from lmcore.runs.settings import TrainSettings
from lmcore.storage import layout, locks
from lmcore.storage.store import Store

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODEL_FILES = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
WEIGHTS_NAME = re.compile(r"model(-\d+-of-(?P<files>\d+))?\.safetensors")
CHECKPOINT_NAME = re.compile(r"step-(\d{8,})(?P<part>\.part-\d+-of-\d+)?\.pt")
MIN_ID_START = 6  # characters that may stand for an id


def now() -> str:
    """Return the time as records hold it, which sorts as text."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def model_folder(run_id: str, folder: str = LAST) -> str:
    return f"{layout.run(run_id)}/{folder}"


class Run:
    def __init__(self, store: Store, record: RunRecord) -> None:
        self.store = store
        self.record = record
        self.folder = layout.run(record.id)
        self.model_folder = model_folder(record.id)
        self.metrics_file = f"{self.folder}/metrics.jsonl"
        self.plot_file = f"{self.folder}/metrics.png"
        self.samples_file = f"{self.folder}/samples.json"
        self.scratch = f"{self.folder}/.scratch"

    @classmethod
    def load(cls, store: Store, id: str) -> "Run | None":
        """Return the stored run, or None if it has no record. A record that cannot be read is an error."""
        try:
            content = store.read(f"{layout.run(id)}/run.json")
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            return cls(store, RunRecord.model_validate_json(content))
        except ValidationError:
            folder = store.path(layout.run(id))
            raise DamagedError(
                f"{folder}/run.json is damaged. Put it back from a backup, or move {folder} "
                "out of the output to go on without that run."
            ) from None

    def reloaded(self) -> "Run":
        """Return the run as it is stored now, which another process may have changed."""
        return Run.load(self.store, self.record.id) or self

    @property
    def label(self) -> str:
        """What to call it in a message."""
        return f"{self.record.name} ({self.record.id})" if self.record.name else self.record.id

    @property
    def created(self) -> str:
        return self.record.created or self.record.started  # release 0.1.0 recorded only the second

    @property
    def revision(self) -> str | None:
        """The commit of the hub repository that its weights began as."""
        return self.record.settings.get("revision")

    @property
    def train_settings(self) -> TrainSettings:
        """Those that decide which samples each step takes. The others may have had other values."""
        given, derived = (one.get("train", {}) for one in (self.record.settings, self.record.derived))
        return TrainSettings(**derived | given | {"minutes": None})

    @property
    def start_folder(self) -> str | None:
        """The folder of the earlier run's model that it begins with, if there is one."""
        if parent := self.record.started_from:
            return model_folder(parent, self.record.parent_folder)
        return None

    @property
    def has_start(self) -> bool:
        """Whether the earlier run's model that it begins with, if any, is still there."""
        if not self.record.started_from:
            return True
        parent = Run.load(self.store, self.record.started_from)
        return parent is not None and parent.has_model(self.record.parent_folder)

    @property
    def best_folder(self) -> str:
        """Which of its folders has the model of its best validated step."""
        return BEST if self.has_model(BEST) else LAST

    @property
    def scored_folder(self) -> str:
        """Which of its folders was scored, or else would be by default."""
        evaluation = self.record.evaluation
        return evaluation.folder if evaluation and self.has_model(evaluation.folder) else self.best_folder

    def has_model(self, folder: str = LAST) -> bool:
        """Return whether one of its folders holds all that it takes to load a model."""
        names = self.store.names(model_folder(self.record.id, folder))
        if self.record.freed or not MODEL_FILES.issubset(names):
            return False
        if self.record.weights:  # which have the same sizes at every step
            return self.record.weights.items() <= self.weight_sizes(folder).items()
        weights = [match for name in names if (match := WEIGHTS_NAME.fullmatch(name))]
        return bool(weights) and len(weights) >= int(weights[0]["files"] or 1)

    @property
    def has_dataset(self) -> bool:
        """Whether the version that it trains on is still stored."""
        return has_version(self.store, self.record.dataset)

    @property
    def has_begun(self) -> bool:
        """Whether it has work to keep, and a record that says which model that work began with."""
        return self.finished or self.record.freed or bool(self.record.started and self.checkpoints())

    @property
    def finished(self) -> bool:
        return self.record.outcome is not None and self.has_model()

    @property
    def lock(self) -> str:
        return f"run-{self.record.id}"

    @property
    def is_running(self) -> bool:
        return locks.is_held(self.store, self.lock)

    @property
    def needs_its_dataset(self) -> bool:
        if self.record.freed:
            return False
        if self.finished:
            return self.record.awaits_decision
        return bool(self.checkpoints()) or self.is_running

    def weight_sizes(self, folder: str = LAST) -> dict[str, int]:
        folder = model_folder(self.record.id, folder)
        names = list(filter(WEIGHTS_NAME.fullmatch, self.store.names(folder)))
        if ADAPTER_WEIGHTS in self.store.names(f"{folder}/adapter"):
            names.append(f"adapter/{ADAPTER_WEIGHTS}")
        return {name: self.store.size(f"{folder}/{name}") for name in names}

    def checkpoints(self) -> list[int]:
        """Return the steps that have a checkpoint, in order."""
        return sorted(int(match[1]) for match in self._checkpoint_matches() if not match["part"])

    def checkpoint_name(self, step: int) -> str:
        return f"{self.folder}/checkpoints/step-{step:08d}.pt"

    def checkpoint_part_name(self, step: int, rank: int, parts: int) -> str:
        return f"{self.folder}/checkpoints/step-{step:08d}.part-{rank + 1}-of-{parts}.pt"

    def checkpoint_files(self, except_steps: Container[int | None] = ()) -> list[str]:
        """Return the names of the checkpoints' files, with the parts last, so that they can be removed in order."""
        matches = sorted(self._checkpoint_matches(), key=lambda match: bool(match["part"]))
        return [
            f"{self.folder}/checkpoints/{match[0]}" for match in matches if int(match[1]) not in except_steps
        ]

    def _checkpoint_matches(self) -> list[re.Match[str]]:
        names = self.store.names(f"{self.folder}/checkpoints")
        return [match for name in names if (match := CHECKPOINT_NAME.fullmatch(name))]

    def path(self, name: str) -> str:
        return self.store.path(f"{self.folder}/{name}")

    def write(self, name: str, content: bytes) -> None:
        """Write a file in its folder. The run's lock need not be held."""
        self.store.write(f"{self.folder}/{name}", content, durable=True, scratch=layout.LOCKS)

    def save(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)
        self.write("run.json", self.record.model_dump_json(indent=2).encode())

    def prune_checkpoints(self, step: int, keep: int, best_step: int | None) -> None:
        """Remove all checkpoints but the best and the last `keep` up to `step`. Any later one is damaged."""
        recent = [saved for saved in self.checkpoints() if saved <= step][-keep:]
        for name in self.checkpoint_files(except_steps={*recent, best_step}):
            self.store.remove(name)


def all_runs(store: Store) -> list[Run]:
    """Return the stored runs, oldest first. One with a damaged record is left out only if it has nothing to resume."""
    runs = []
    for id in store.names(layout.RUNS):
        try:
            if run := Run.load(store, id):
                runs.append(run)
        except DamagedError:
            damaged = Run(store, RunRecord(id=id, dataset="", settings={}))
            if damaged.checkpoints() and not damaged.has_model():
                raise
    return sorted(runs, key=lambda run: run.created)


def find_run(runs: list[Run], wanted: str) -> Run:
    """Return the run with this name or id. The start of an id will do."""
    if not runs:
        raise InputError("There is no run in this output. Train with `lmcore run RECIPE`.")
    matches = [run for run in runs if wanted in (run.record.id, run.record.name)]
    matches = matches or [run for run in runs if starts(run.record.id, wanted)]
    if not matches:
        raise InputError(f"There is no run {wanted!r}. `lmcore runs` lists them.")
    if len(matches) > 1:
        ids = quoted_names(run.record.id for run in matches)
        raise InputError(f"Several runs go by {wanted!r}. Give the id of one: {ids}.")
    return matches[0]


def starts(id: str, wanted: str) -> bool:
    return len(wanted) >= MIN_ID_START and id.startswith(wanted)
