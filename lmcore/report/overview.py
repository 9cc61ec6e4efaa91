"""An output as its pages show it. Each fact is read when a template first asks for it."""

import functools
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

from lmcore.base.errors import DamagedError
from lmcore.dataset import versions
from lmcore.dataset.dropped import drop_reasons
from lmcore.dataset.manifest import Health, Manifest, health_of, read_manifest
from lmcore.dataset.summary import DatasetSummary, summarize
from lmcore.report import journal
from lmcore.report.charts import Chart
from lmcore.report.curves import history_charts, run_charts
from lmcore.report.journal import Entry
from lmcore.report.preview import Preview
from lmcore.report.samples import Samples, read_samples
from lmcore.report.searches import ShownSearch, read_searches
from lmcore.report.trouble import ended_runs, find_trouble
from lmcore.runs import promotions
from lmcore.runs.records import Scored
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
    # How many documents have that many tokens or more, and under twice as many.
    lengths: list[tuple[int, int]]
    masked: list[tuple[str, int]]  # by kind, the commonest first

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

    @cached_property
    def searches(self) -> list[ShownSearch]:
        return read_searches(self.run)

    @property
    def scores(self) -> Scored:
        evaluation = self.run.record.evaluation
        return evaluation.after if evaluation else Scored()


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
        return next(iter(ended_runs(self.entries)), None)

    @cached_property
    def trouble(self) -> Entry | None:
        return find_trouble(self.entries)

    @cached_property
    def charts(self) -> list[Chart]:
        return history_charts(self.entries)

    @cached_property
    def version(self) -> Version | None:
        """The current version, or None if there has been none. Raises DamagedError if it is lost or damaged."""
        id = versions.current_id(self.store)
        if id and versions.has_version(self.store, id):
            return _read_version(self.store.root, id)
        if id or any(entry.dataset for entry in self.entries):
            raise DamagedError(
                f"{self.store.path(layout.CURRENT)} is missing. `lmcore prepare` makes it again."
            )
        return None

    @property
    def has_earlier_version(self) -> bool:
        return len(set(versions.history(self.store)) - set(self.store.names(layout.REJECTED))) > 1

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
        """Return a stored run. The id may come from a request, so it must be a name in runs/."""
        run = Run.load(self.store, id) if id in self.store.names(layout.RUNS) else None
        return self.described(run) if run else None

    def described(self, run: Run) -> TrainingRun:
        return TrainingRun(run, *status_of(run, self.switches))


@functools.lru_cache(maxsize=64)
def _read_version(root: str, id: str) -> Version:
    """A version never changes, and a large manifest takes seconds to parse."""
    manifest = read_manifest(open_store(root), layout.version(id))
    dropped = drop_reasons(manifest).most_common()
    masked = sum((Counter(entry.masked) for _, entry, _ in manifest.by_source()), Counter()).most_common()
    return Version(summarize(manifest), _sources(manifest), dropped, _lengths(manifest), masked)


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
    lengths = [file.lengths for file in manifest.tokens] + [file.lengths for file in manifest.chats]
    lengths += [file.lengths for file in manifest.pairs]
    counts = [sum(column) for column in zip_longest(*lengths, fillvalue=0)]
    first = next((power for power, count in enumerate(counts) if count), len(counts))
    return [(1 << power, counts[power]) for power in range(first, len(counts))]
