"""The stage that reads the recipe's `evaluate` sets. A version keeps a copy of each, as it was when published."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmcore.base.hashing import digest
from lmcore.documents.items import ITEMS_VERSION, read_items, to_json_lines
from lmcore.preparation.build import Build
from lmcore.preparation.files import Files, evaluation_input
from lmcore.sources.files import InputFile
from lmcore.sources.settings import EvaluationSet
from lmcore.sources.units import READER_VERSION
from lmcore.storage.jobs import CachedJob, JobResult
from lmcore.storage.store import Store, StoredFile


class LoadedSet(JobResult):
    file: StoredFile  # of its items, as JSON Lines


@dataclass(frozen=True)
class SetJob(CachedJob[LoadedSet]):
    name, folder, result_type = "load evaluation sets", "evaluate", LoadedSet

    set_name: str
    inputs: Sequence[InputFile]
    checksums: Sequence[str]
    settings: EvaluationSet

    @property
    def key(self) -> str:
        names = [file.choices for file in self.inputs]
        settings = self.settings.model_dump(exclude={"path", "exclude"})
        return digest(READER_VERSION, ITEMS_VERSION, names, self.checksums, settings)

    @property
    def label(self) -> str:
        return self.set_name

    @property
    def size(self) -> int:
        return sum(file.size for file in self.inputs)

    def run(self, store: Store) -> LoadedSet:
        name = self.file(".jsonl")
        store.write(name, to_json_lines(read_items(self.set_name, self.inputs, self.settings)))
        return LoadedSet(file=store.describe(name))

    def preview(self, store: Store) -> LoadedSet:
        # No cached verdict was made with this checksum, so every part counts as still to be filtered.
        return LoadedSet(file=StoredFile(path="", bytes=0, checksum=self.key))


def load_evaluation_sets(build: Build, files: Files) -> dict[str, StoredFile]:
    jobs = []
    for name, settings in sorted(build.recipe.evaluate.items()):
        key = evaluation_input(name)
        checksums = [fingerprint.checksum for fingerprint in files.fingerprints[key].values()]
        jobs.append(SetJob(name, files.listings[key].files, checksums, settings))
    results = build.cache.results(jobs)
    return {job.set_name: results[job.key].file for job in jobs}
