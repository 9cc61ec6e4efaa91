"""A build hands out each stage's remaining jobs, takes their results, and publishes the version.

Whoever drives it decides where the jobs run. flows/pipeline.py has the order.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lmcore.base.errors import DamagedError
from lmcore.dataset import versions
from lmcore.dataset import vocabulary as vocabularies
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import Vocabulary
from lmcore.export.formats import check_fits
from lmcore.export.writing import check_destination, keep_current
from lmcore.preparation import retention
from lmcore.preparation.assembly import assemble
from lmcore.preparation.changes import LAST_INPUTS, Inputs, differences, dotted_settings
from lmcore.preparation.cleaning import Cleaning
from lmcore.preparation.guard import check_loss
from lmcore.preparation.listing import list_input, list_sources
from lmcore.preparation.ownership import check_owner, take_ownership
from lmcore.preparation.samples import SampleJob, layout_for
from lmcore.preparation.shards import ShardJob
from lmcore.preparation.text import TextStages
from lmcore.preparation.vision import MEDIA, TABLES, VisionStages
from lmcore.recipe import Recipe
from lmcore.sources.files import InputFile, Listing
from lmcore.sources.fingerprints import FingerprintJob, Fingerprints
from lmcore.storage import locks
from lmcore.storage.integrity import ChecksumJob, Integrity
from lmcore.storage.object_store import ObjectStore
from lmcore.storage.store import SCRATCH, open_store
from lmcore.tokenizer.sampling import TrainingText

MOST_CHANGES_LISTED = 100


class Build:
    def __init__(self, recipe: Recipe, rebuild_vocab: bool = False) -> None:
        """Changes nothing in the output."""
        self.recipe = recipe
        self.store = open_store(recipe.output)
        self.store.check_ours()
        if recipe.export:
            check_destination(recipe.export, recipe.output)
        self.listings = list_sources(recipe)
        self._seen = (
            self.store.revision("dataset/manifest.json") if isinstance(self.store, ObjectStore) else None
        )
        self.previous = versions.manifest_if_whole(self.store)
        check_owner(self.store, recipe, self.previous)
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
            if build.previous and build.previous.vocabulary != build.vocabulary:
                vocabularies.restore(store, build.previous.vocabulary)  # in case its settings come back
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

    def checksum_jobs(self) -> list[ChecksumJob]:
        return self.integrity.jobs(f"cache/{folder}" for folder in retention.RESULT_FOLDERS)

    def fingerprint_jobs(self) -> list[FingerprintJob]:
        jobs = self.vision.fingerprint_jobs() + self.cleaning.fingerprint_jobs()
        for name, listing in self.listings.items():
            jobs += self.fingerprints.jobs(name, listing.files, self.recipe.request_for(name))
        return jobs

    def vocabulary_jobs(self) -> list[vocabularies.VocabularyJob]:
        """None if one is kept or given."""
        samples = self.vision.selections_without(self.cleaning.held_out_answers)
        texts: list[TrainingText] = [*self.text.selections, *samples]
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
        return self.vision.sample_jobs(self.vocabulary, self.cleaning.held_out_answers)

    def vocabulary_summary(self) -> dict[str, Any]:
        assert self.vocabulary
        path = self.store.path(self.vocabulary.folder)
        return {"path": path, "vocab_size": self.vocabulary.size, "end_of_text": self.vocabulary.end_of_text}

    def publish(self, max_loss: float | None = None) -> dict[str, Any]:
        """Switch `dataset` to the new version, and return its summary."""
        assert self.vocabulary
        manifest, cached = assemble(self.text, self.vision, self.vocabulary, self.previous)
        if max_loss is not None and versions.current_id(self.store) not in (None, manifest.id):
            check_loss(self.previous, manifest, max_loss)
        store, inputs = self.store, self.inputs(self.vision.media_files)
        changes = differences(store.load_record(LAST_INPUTS, Inputs), inputs)
        keys = [*self.text.cache_keys(), *self.vision.cache_keys()]
        store.save_record(retention.uses_name(manifest.id), retention.Uses(keys=keys))
        take_ownership(store, self.recipe)
        if isinstance(store, ObjectStore):
            versions.publish_by_reference(store, manifest, cached, self._seen)
        else:
            versions.publish(store, manifest, cached)
        store.save_record(LAST_INPUTS, inputs)
        not_removed = None
        try:
            retention.remove(store, retention.find_garbage(store, self.recipe.keep_versions))
        except DamagedError as error:  # the new version is good all the same
            not_removed = str(error)
        self.integrity.save()
        processed = self.text.files_redone() + self.vision.files_redone()
        passed_over = [path for listing in self.listings.values() for path in listing.passed_over]
        return manifest.summary() | {
            "path": self.store.path(versions.CURRENT),
            "changed": not self.previous or self.previous.id != manifest.id,
            "files": {"processed": processed, "reused": manifest.input_files - processed},
            "changes": changes[:MOST_CHANGES_LISTED],
            "short_evaluation_items": self.cleaning.index.too_short if self.cleaning.index else 0,
            "nothing_removed_because": not_removed,
            "missing_fields": self.text.missing_fields(),
            "unused_columns": self.vision.unused_columns(),
            "passed_over": passed_over + self.vision.passed_over(),
        }

    def export(self) -> dict[str, Any] | None:
        """Bring the recipe's export up to the published version."""
        if not (settings := self.recipe.export):
            return None
        dataset = Dataset.open(self.recipe.output)
        return keep_current(
            dataset, settings, self.recipe.output, self.recipe.keep_versions, versions.pins(self.store)
        )

    def inputs(self, media: Sequence[InputFile]) -> Inputs:
        files = {
            name: {file.name: self.fingerprints.of(name, file)[0] for file in listing.files}
            for name, listing in self.listings.items()
        }
        for label, name, listed in (("tables", TABLES, self.vision.text_files), ("media", MEDIA, media)):
            files[label if label not in files else f"{label} (vision)"] = {
                self.vision.short_name(file): self.fingerprints.of(name, file)[0] for file in listed
            }
        return Inputs(settings=dotted_settings(self.recipe), files=files)
