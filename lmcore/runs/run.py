"""A run's identity and its folder. Importing this does not load torch."""

import re
from typing import Any

from pydantic import Field, ValidationError

from lmcore.base.errors import DamagedError, InputError
from lmcore.base.hashing import digest
from lmcore.base.hub import cached_revision
from lmcore.storage import layout, locks
from lmcore.storage.store import Store, Stored

RUN_FORMAT = 2  # from 2, embeddings may grow, and LoRA carries on with the parent's adapter
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODEL_FILES = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
WEIGHTS_NAME = re.compile(r"model(-\d+-of-(?P<files>\d+))?\.safetensors")
CHECKPOINT_NAME = re.compile(r"step-(\d{8,})\.pt")
RunSettings = dict[str, Any]  # the recipe's JSON that a run's id is a hash of


class Outcome(Stored):
    """The figures of a finished run, as run.json holds them."""

    steps: int
    parameters: int
    peak_lr: float
    epochs: dict[str, float]
    loss: float | None
    validation_loss: float | None
    best_step: int | None
    best_validation_loss: float | None


class TrainingResult(Outcome):
    """What `lmcore train --json` prints under `training`."""

    id: str
    dataset: str
    path: str
    model: str
    already_finished: bool
    resumed_from: int | None
    started_from: str | None


class RunRecord(Stored):
    """The content of run.json."""

    id: str
    dataset: str
    settings: RunSettings
    started: str = ""  # when it was last started or resumed
    started_from: str | None = None  # the run whose model it began with
    diverged: bool = False  # trying it again would end the same way, so newer data does not wait for it
    outcome: Outcome | None = None  # set once the model is saved
    weights: dict[str, int] = Field(default_factory=dict)  # the bytes of each weights file in model/
    awaits_link: bool = False  # from its start until the output's `model` points to it
    format: int = 1


def model_folder(run_id: str) -> str:
    return f"{layout.run(run_id)}/model"


def _without_revision(settings: RunSettings) -> RunSettings:
    return {key: value for key, value in settings.items() if key != "revision"}


def _without_init_from(settings: RunSettings) -> RunSettings:
    train = {key: value for key, value in settings.get("train", {}).items() if key != "init_from"}
    return _without_revision(settings) | {"train": train}


class Run:
    def __init__(self, store: Store, record: RunRecord) -> None:
        self.store = store
        self.record = record
        self.folder = layout.run(record.id)
        self.model_folder = model_folder(record.id)
        self.metrics_file = f"{self.folder}/metrics.jsonl"
        self.plot_file = f"{self.folder}/metrics.png"
        self.scratch = f"{self.folder}/.scratch"

    @classmethod
    def of(cls, store: Store, dataset: str, settings: RunSettings) -> "Run":
        """Return the run of these settings on this version, whether or not it has started."""
        id = digest(dataset, settings)[:12]
        if run := cls.load(store, id):
            return run
        if "revision" in settings:  # release 0.1.0 left it out of the id
            run = cls.load(store, digest(dataset, _without_revision(settings))[:12])
            if run and run.revision in (None, settings["revision"]) and run.has_begun:
                return run
        return cls(store, RunRecord(id=id, dataset=dataset, settings=settings, format=RUN_FORMAT))

    @classmethod
    def next_for(cls, store: Store, dataset: str, settings: RunSettings) -> "Run":
        """Return the run that `train` should do, which may be finished already."""
        run = cls._interrupted(store, settings) or cls._on_version(store, dataset, settings)
        if "revision" in settings and not run.revision and not run.finished:
            pinned = run.record.settings | {"revision": _revision_of(run, settings)}
            run.record = run.record.model_copy(update={"settings": pinned})
        return run

    @classmethod
    def _interrupted(cls, store: Store, settings: RunSettings) -> "Run | None":
        """Return an interrupted run of these settings. It comes first, on its own version and revision."""
        for run in all_runs(store):
            if not run._has_settings(settings) or not run.has_dataset or run.record.diverged:
                continue
            has_work_left = run.record.awaits_link if run.finished else bool(run.checkpoints())
            if has_work_left:
                return run
        return None

    @classmethod
    def _on_version(cls, store: Store, dataset: str, settings: RunSettings) -> "Run":
        """Return the run of these settings on this version. With `init_from`, a new run gets its parent here."""
        run = cls.of(store, dataset, settings)
        if run.has_begun or not settings.get("train", {}).get("init_from"):
            return run
        if not (latest := cls.latest(store)):
            return run
        if latest.record.dataset == dataset:
            if _without_init_from(latest.record.settings) == _without_init_from(settings):
                return latest
            # Other settings on the same data start where that run did, or each trial would build on the last.
            if not (latest := cls.load(store, latest.record.started_from or "none")):
                return run
        if latest.record.settings.get("model") != settings.get("model"):
            raise InputError(
                f"train.init_from is latest, but `model` is not what run {latest.record.id} had. "
                "Put it back, or remove init_from to start afresh."
            )
        if "revision" in settings:  # its weights come from the parent's revision, wherever the hub is now
            run = cls.of(store, dataset, settings | {"revision": _revision_of(latest, settings)})
            if run.has_begun:
                return run
        if not latest.finished:
            raise DamagedError(
                f"train.init_from is latest, but files of {latest.path('model')} are missing or cut short. "
                "Put them back, or run once with train.init_from=null to start afresh."
            )
        return cls(store, run.record.model_copy(update={"started_from": latest.record.id}))

    @classmethod
    def latest(cls, store: Store) -> "Run | None":
        """Return the run that the output's `model` points to."""
        folder = store.target(layout.LATEST_MODEL).removesuffix("/model")
        return cls.load(store, folder.removeprefix(f"{layout.RUNS}/"))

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

    @property
    def revision(self) -> str | None:
        """The commit of the hub repository that its weights began as."""
        return self.record.settings.get("revision")

    @property
    def has_model(self) -> bool:
        """Whether model/ holds all that it takes to load it."""
        names = self.store.names(self.model_folder)
        weights = [match for name in names if (match := WEIGHTS_NAME.fullmatch(name))]
        if not (MODEL_FILES.issubset(names) and weights):
            return False
        if self.record.weights:
            return self.record.weights.items() <= self.weight_sizes().items()
        return len(weights) >= int(weights[0]["files"] or 1)

    @property
    def has_dataset(self) -> bool:
        """Whether the version that it trains on is still stored."""
        return self.store.exists(layout.manifest(layout.version(self.record.dataset)))

    @property
    def has_begun(self) -> bool:
        """Whether it has work to keep, and a record that says which model that work began with."""
        return self.finished or bool(self.record.started and self.checkpoints())

    @property
    def finished(self) -> bool:
        return self.record.outcome is not None and self.has_model

    @property
    def lock(self) -> str:
        return f"run-{self.record.id}"

    @property
    def needs_its_dataset(self) -> bool:
        return not self.finished and (bool(self.checkpoints()) or locks.is_held(self.store, self.lock))

    def weight_sizes(self) -> dict[str, int]:
        folder = self.model_folder
        names = list(filter(WEIGHTS_NAME.fullmatch, self.store.names(folder)))
        if ADAPTER_WEIGHTS in self.store.names(f"{folder}/adapter"):
            names.append(f"adapter/{ADAPTER_WEIGHTS}")
        return {name: self.store.size(f"{folder}/{name}") for name in names}

    def checkpoints(self) -> list[int]:
        """Return the steps that have a checkpoint, in order."""
        names = self.store.names(f"{self.folder}/checkpoints")
        return sorted(int(match[1]) for name in names if (match := CHECKPOINT_NAME.fullmatch(name)))

    def checkpoint_name(self, step: int) -> str:
        return f"{self.folder}/checkpoints/step-{step:08d}.pt"

    def checkpoint_files(self) -> list[str]:
        return [self.checkpoint_name(step) for step in self.checkpoints()]

    def path(self, name: str) -> str:
        return self.store.path(f"{self.folder}/{name}")

    def save(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)
        content = self.record.model_dump_json(indent=2).encode()
        self.store.write(f"{self.folder}/run.json", content, durable=True, scratch=self.scratch)

    def prune_checkpoints(self, step: int, keep: int, best_step: int | None) -> None:
        """Remove all checkpoints but the best and the last `keep` up to `step`. Any later one is damaged."""
        stored = self.checkpoints()
        recent = [saved for saved in stored if saved <= step][-keep:]
        for saved in stored:
            if saved not in recent and saved != best_step:
                self.store.remove(self.checkpoint_name(saved))

    def remove_spent_checkpoints(self) -> None:
        """Remove the checkpoints that earlier runs no longer need, or nightly runs would fill the disk."""
        for run in all_runs(self.store):
            superseded = run.record.diverged and run._has_settings(self.record.settings)
            if run.record.id != self.record.id and (run.finished or superseded):
                self.store.remove_files(run.checkpoint_files())

    def make_latest(self) -> None:
        """Point the output's `model` to this run's."""
        if self.store.target(layout.LATEST_MODEL) != self.model_folder:
            self.store.point(layout.LATEST_MODEL, self.model_folder, self.scratch)
        if self.record.awaits_link:
            self.save(awaits_link=False)
        self.store.remove(self.scratch)

    def _has_settings(self, settings: RunSettings) -> bool:
        return _without_revision(self.record.settings) == _without_revision(settings)


def _revision_of(run: Run, settings: RunSettings) -> str:
    """Return the revision that a run began with. Release 0.1.0 recorded none, but left it in the cache."""
    return run.revision or cached_revision(settings["model"]["path"]) or settings["revision"]


def all_runs(store: Store) -> list[Run]:
    """Return the stored runs. One with a damaged record is left out only if it has nothing to resume."""
    runs = []
    for id in store.names(layout.RUNS):
        try:
            if run := Run.load(store, id):
                runs.append(run)
        except DamagedError:
            damaged = Run(store, RunRecord(id=id, dataset="", settings={}))
            if damaged.checkpoints() and not damaged.has_model:
                raise
    return runs
