"""A build hands out each stage's remaining jobs, takes their results, and publishes the version.

Whoever drives it decides where the jobs run. The order is: fingerprints, loading, vocabulary, shards.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lmcore.build.changes import LAST_INPUTS, Inputs, differences, flatten
from lmcore.build.cleaning import Cleaning
from lmcore.build.guard import check_loss
from lmcore.build.text import TextStages
from lmcore.build.vision import MEDIA, TABLES, VisionStages
from lmcore.dataset import locks, retention, versions
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.dropped import BAD_RECORDS, DROPPED
from lmcore.dataset.integrity import Integrity
from lmcore.dataset.manifest import Manifest, Vocabulary, health_of
from lmcore.dataset.object_store import ObjectStore
from lmcore.dataset.shards import Shard, ShardJob
from lmcore.dataset.store import SCRATCH, StoredFile, open_store
from lmcore.documents.files import InputFile, Listing, list_files
from lmcore.documents.fingerprints import FingerprintJob, Fingerprints
from lmcore.errors import InputError
from lmcore.export.formats import check_fits
from lmcore.export.writing import check_destination, keep_current
from lmcore.hashing import digest
from lmcore.recipe import Recipe
from lmcore.tokenizer import vocabulary as vocabularies
from lmcore.tokenizer.sampling import TrainingText
from lmcore.vision.samples import SampleJob, SampleShard, layout_for

MOST_CHANGES_LISTED = 100


def list_input(recipe: Recipe, key: str) -> Listing:
    """`key` is one of `recipe.inputs`."""
    try:
        return list_files(recipe.inputs[key].path, exclude=[recipe.output, str(recipe.file)])
    except InputError as error:
        raise InputError(f"{key}.path: {error}") from None


def list_sources(recipe: Recipe) -> dict[str, Listing]:
    return {name: list_input(recipe, f"sources.{name}") for name in sorted(recipe.sources)}


class Build:
    def __init__(self, recipe: Recipe, rebuild_vocab: bool = False) -> None:
        """Changes nothing in the output."""
        self.recipe = recipe
        self.store = open_store(recipe.output)
        self.store.check_ours()
        if recipe.export:
            check_destination(recipe.export)
        self.listings = list_sources(recipe)
        self._seen = (
            self.store.revision("dataset/manifest.json") if isinstance(self.store, ObjectStore) else None
        )
        self.previous = versions.current_manifest(self.store)
        self.fingerprints = Fingerprints(self.store)
        self.integrity = Integrity(self.store)
        evaluation = list_input(recipe, "clean.decontaminate").files if recipe.clean.decontaminate else []
        self.cleaning = Cleaning(recipe, self.store, evaluation, self.fingerprints, self.integrity)
        self.text = TextStages(self.listings, self.cleaning)
        media = list_input(recipe, "vision") if recipe.vision else Listing([], [])
        self.vision = VisionStages(recipe, self.store, media, self.fingerprints, self.integrity)
        published = self.previous.vocabulary if self.previous else None
        self.vocabulary: Vocabulary | None = (
            None if rebuild_vocab else vocabularies.find_kept(self.store, recipe.tokenizer, published)
        )

    @classmethod
    @contextmanager
    def start(cls, recipe: Recipe, rebuild_vocab: bool = False) -> Iterator["Build"]:
        """Take hold of the output. A vocabulary that is given is checked now, before any work."""
        store = open_store(recipe.output)
        store.claim()
        with locks.hold(store, locks.DATASET_LOCK, f"preparing {recipe.file}"):
            build = cls(recipe, rebuild_vocab)
            store.remove(SCRATCH)  # what a killed run left half written
            if build.vocabulary and not vocabularies.restore(store, build.vocabulary):
                if not recipe.tokenizer.path:
                    raise vocabularies.lost(store)
                build.vocabulary = None
            if recipe.tokenizer.path and not build.vocabulary:
                build.vocabulary = vocabularies.fetch(store, recipe.tokenizer)
            if recipe.vision and build.vocabulary and recipe.tokenizer.type == "pretrained":
                layout_for(store, build.vocabulary, recipe.vision)
            if recipe.export and build.vocabulary:
                check_fits(recipe.export.format, build.vocabulary.size)
            build.cleaning.check_functions()
            yield build

    def fingerprint_jobs(self) -> list[FingerprintJob]:
        jobs = self.vision.fingerprint_jobs() + self.cleaning.fingerprint_jobs()
        for name, listing in self.listings.items():
            jobs += self.fingerprints.jobs(name, listing.files, self.recipe.request_for(name))
        return jobs

    def vocabulary_jobs(self) -> list[vocabularies.VocabularyJob]:
        """None if one is kept or given."""
        texts: list[TrainingText] = [*self.text.selections, *self.vision.selections]
        if not self.vocabulary:
            return [vocabularies.VocabularyJob(self.store, self.recipe.tokenizer, texts)]
        vocabularies.check_not_outgrown(self.vocabulary, self.recipe.tokenizer, texts)
        return []

    def add_vocabulary(self, job: vocabularies.VocabularyJob, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def shard_jobs(self) -> list[ShardJob]:
        assert self.vocabulary
        return self.text.shard_jobs(self.vocabulary)

    def sample_jobs(self) -> list[SampleJob]:
        assert self.vocabulary
        return self.vision.sample_jobs(self.vocabulary)

    def vocabulary_summary(self) -> dict[str, Any]:
        assert self.vocabulary
        path = self.store.path(self.vocabulary.folder)
        return {"path": path, "vocab_size": self.vocabulary.size, "end_of_text": self.vocabulary.end_of_text}

    def publish(self, max_loss: float | None = None) -> dict[str, Any]:
        """Switch `dataset` to the new version, and return its summary."""
        manifest, cached = self._manifest()
        if max_loss is not None and versions.current_id(self.store) not in (None, manifest.id):
            check_loss(self.previous, manifest, max_loss)
        assert self.vocabulary
        store, inputs = self.store, self.inputs(self.vision.media_files)
        changes = differences(store.load_record(LAST_INPUTS, Inputs), inputs)
        keys = [self.vocabulary.key, *self.text.cache_keys(), *self.vision.cache_keys()]
        store.save_record(retention.uses_name(manifest.id), retention.Uses(keys=keys))
        if isinstance(store, ObjectStore):
            versions.publish_by_reference(store, manifest, cached, self._seen)
        else:
            versions.publish(store, manifest, cached)
        store.save_record(LAST_INPUTS, inputs)
        retention.remove(
            store, retention.find_garbage(store, self.recipe.keep_versions, vocabularies.latest_key(store))
        )
        self.integrity.save()
        processed = self.text.files_redone() + self.vision.files_redone()
        passed_over = [path for listing in self.listings.values() for path in listing.passed_over]
        return manifest.summary() | {
            "path": self.store.path(versions.CURRENT),
            "changed": not self.previous or self.previous.id != manifest.id,
            "files": {"processed": processed, "reused": manifest.input_files - processed},
            "changes": changes[:MOST_CHANGES_LISTED],
            "unused_columns": self.vision.unused_columns(),
            "passed_over": passed_over + self.vision.passed_over(),
        }

    def export(self) -> dict[str, Any] | None:
        """Bring the recipe's export up to the published version."""
        recipe = self.recipe
        return (
            keep_current(
                Dataset.open(recipe.output), recipe.export, recipe.keep_versions, versions.pins(self.store)
            )
            if recipe.export
            else None
        )

    def inputs(self, media: Sequence[InputFile]) -> Inputs:
        settings = self.recipe.model_dump(
            mode="json", include={"sources", "split", "vision", "clean", "export"}
        )
        settings = {
            key: value for key, value in flatten(settings).items() if not key.endswith((".path", ".root"))
        }
        settings["clean.filters"] = [
            one.rule or one.where or one.function for one in self.recipe.clean.filters
        ]
        files = {
            name: {file.name: self.fingerprints.of(name, file)[0] for file in listing.files}
            for name, listing in self.listings.items()
        }
        for label, name, listed in (("tables", TABLES, self.vision.text_files), ("media", MEDIA, media)):
            files[label if label not in files else f"{label} (vision)"] = {
                self.vision.short_name(file): self.fingerprints.of(name, file)[0] for file in listed
            }
        return Inputs(settings=settings, files=files)

    def _manifest(self) -> tuple[Manifest, dict[str, str]]:
        """The new version, and where in the cache each of its files is."""
        assert self.vocabulary
        cached: dict[str, str] = {}

        def place(file: Any, path: str) -> Any:
            cached[path] = file.path
            return file.model_copy(update={"path": path})

        def place_all(shards: Sequence[Shard | SampleShard], folder: str) -> list[Any]:
            return [
                place(file, f"{folder}/{file.split}/{number:06d}-{shard.key[:12]}.parquet")
                for number, shard in enumerate(shards)
                for file in shard.files
            ]

        shards, sample_shards = self.text.ordered_shards(), self.vision.ordered_shards()
        tokens = place_all(shards, "tokens")
        sources = {name: self.text.account(name) for name in sorted(self.recipe.sources)}

        other = [
            place(self.store.describe(f"{self.vocabulary.folder}/{name}"), f"vocab/{name}")
            for name in self.vocabulary.files
        ]
        loaded = [self.text.loaded[unit.key] for unit in self.text.units]
        if set_aside := [unit.broken_file for unit in loaded if unit.broken_file] + self.vision.set_aside():
            other.append(place(self._join(set_aside, f"cache/{BAD_RECORDS}"), BAD_RECORDS))
        if (merged := self.cleaning.merged) and merged.examples.bytes:
            other.append(place(merged.examples, DROPPED))

        weights = {name: source.weight for name, source in sources.items() if source.weight is not None}
        same_vocabulary = (
            self.previous and self.previous.vocabulary.fingerprint == self.vocabulary.fingerprint
        )
        manifest = Manifest(
            id=digest(
                self.vocabulary.fingerprint,
                [shard.key for shard in shards] + [s.key for s in sample_shards],
                weights,
            )[:16],
            settings={"split": self.recipe.split.model_dump()},
            vocabulary=self.vocabulary,
            first_health=self.previous.first_health
            if self.previous and same_vocabulary
            else health_of(tokens),
            sources=sources,
            tokens=tokens,
            vision=self.vision.account(),
            samples=place_all(sample_shards, "vision"),
            media=[place(file, path) for path, file in self.vision.media_shards().items()],
            other_files=other,
        )
        return manifest, cached

    def _join(self, files: Sequence[StoredFile], name: str) -> StoredFile:
        with self.store.create(name) as joined:
            for file in files:
                with self.store.open(file.path) as part:
                    shutil.copyfileobj(part, joined)
        return self.store.describe(name)
