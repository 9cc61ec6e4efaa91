"""An output as its pages show it. Each fact is read when a template first asks for it."""

import functools
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

from lmcore.dataset import versions
from lmcore.dataset.manifest import Health, Manifest, health_of, read_manifest
from lmcore.dataset.summary import DatasetSummary, summarize
from lmcore.preparation.guard import is_accepted
from lmcore.report import journal
from lmcore.report.charts import Chart
from lmcore.report.curves import history_charts, run_charts
from lmcore.report.journal import Entry
from lmcore.report.preview import Preview
from lmcore.report.samples import Samples, read_samples
from lmcore.runs import promotions
from lmcore.runs.results import status_of
from lmcore.runs.run import Run
from lmcore.storage import layout
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store


class SourceRow(NamedTuple):
    name: str
    files: int
    read: int
    kept: int
    train_tokens: int
    validation_tokens: int
    health: Health | None


@dataclass(frozen=True)
class Version:
    summary: DatasetSummary
    sources: list[SourceRow]
    dropped: list[tuple[str, int]]  # by reason, the commonest first
    lengths: list[
        tuple[int, int]
    ]  # how many documents have that many tokens or more, and under twice as many

    @property
    def id(self) -> str:
        return self.summary.id

    @property
    def read(self) -> int:
        return sum(source.read for source in self.sources)

    @property
    def kept(self) -> int:
        return sum(source.kept for source in self.sources)

    @property
    def tokens(self) -> int:
        return sum(source.train_tokens + source.validation_tokens for source in self.sources)


@dataclass(frozen=True)
class TrainingRun:
    run: Run
    state: str
    reason: str

    @cached_property
    def charts(self) -> list[Chart]:
        return run_charts(self.run)

    @cached_property
    def samples(self) -> Samples:
        return read_samples(self.run)

    @property
    def bits_per_byte(self) -> float | None:
        evaluation = self.run.record.evaluation
        return evaluation.after.bits_per_byte if evaluation else None


class Overview:
    def __init__(self, store: Store, depth: int = 400) -> None:
        """`depth` is how many of the newest entries to read."""
        self.store, self.depth = store, depth

    @cached_property
    def entry_files(self) -> list[str]:
        return journal.files(self.store)

    @cached_property
    def entries(self) -> list[Entry]:
        return journal.read(self.store, self.entry_files[: self.depth])

    @cached_property
    def running(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.state == "running"]

    @cached_property
    def last(self) -> Entry | None:
        """The run that ended last."""
        return next(iter(self._ended_runs), None)

    @cached_property
    def trouble(self) -> Entry | None:
        """The run that needs a person. Cancelling settles nothing, and only publishing settles the data."""
        runs = [entry for entry in self._ended_runs if entry.state != "cancelled"]
        about_data = [
            entry
            for entry in runs
            if entry.dataset or (entry.command in ("pipeline", "prepare") and entry.state != "completed")
        ]
        candidates = runs[:1] + [entry for entry in about_data[:1] if not entry.dataset]
        return next(filter(self._is_unsettled, candidates), None)

    @cached_property
    def _ended_runs(self) -> list[Entry]:
        runs = [entry for entry in self.entries if entry.ended and not entry.is_switch]
        # A run that was tried again counts as its last try.
        latest = {entry.id: entry for entry in reversed(self.entries)}
        return sorted((run for run in runs if latest[run.id] is run), key=attrgetter("ended"), reverse=True)

    def _is_unsettled(self, entry: Entry) -> bool:
        if entry.state == "not promoted":
            return not any(switch.run in entry.runs for switch in self.switches)
        if entry.held:
            return entry.held.after == versions.current_id(self.store) and not is_accepted(
                self.store, entry.held
            )
        return entry.state in ("failed", "crashed") or (entry.state == "paused" and not self.running)

    @cached_property
    def charts(self) -> list[Chart]:
        return history_charts(self.entries)

    @cached_property
    def version(self) -> Version | None:
        """The current version, or None if there is none. Raises DamagedError if its manifest is."""
        id = versions.current_id(self.store)
        return _read_version(self.store.root, id) if id and versions.has_version(self.store, id) else None

    @cached_property
    def preview(self) -> Preview | None:
        return self.store.load_record(layout.preview(self.version.id), Preview) if self.version else None

    @cached_property
    def switches(self) -> list[promotions.Switch]:
        return promotions.history(self.store)

    @cached_property
    def model(self) -> TrainingRun | None:
        model = promotions.current(self.store)
        return self.described(model.run) if model else None

    def training_run(self, id: str) -> TrainingRun | None:
        run = Run.load(self.store, id)
        return self.described(run) if run else None

    def described(self, run: Run) -> TrainingRun:
        return TrainingRun(run, *status_of(run, self.switches))


@functools.lru_cache(maxsize=64)
def _read_version(root: str, id: str) -> Version:
    """A version never changes, and a large manifest takes seconds to parse."""
    manifest = read_manifest(open_store(root), layout.version(id))
    dropped = sum((Counter(entry.dropped) for _, entry, _ in manifest.by_source()), Counter[str]())
    return Version(summarize(manifest), _sources(manifest), dropped.most_common(), _lengths(manifest))


def _sources(manifest: Manifest) -> list[SourceRow]:
    return [
        SourceRow(
            name,
            entry.files,
            entry.read,
            entry.kept,
            sum(file.tokens for file in files if file.split == "train"),
            sum(file.tokens for file in files if file.split == "validation"),
            health_of(manifest.token_files(source=name)),
        )
        for name, entry, files in manifest.by_source()
    ]


def _lengths(manifest: Manifest) -> list[tuple[int, int]]:
    counts = [sum(column) for column in zip_longest(*(file.lengths for file in manifest.tokens), fillvalue=0)]
    first = next((power for power, count in enumerate(counts) if count), len(counts))
    return [(1 << power, counts[power]) for power in range(first, len(counts))]
