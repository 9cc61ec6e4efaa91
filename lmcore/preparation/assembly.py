"""Putting a build's results together as a version's manifest."""

import shutil
from collections.abc import Sequence
from typing import Any, TypeVar

from lmcore.base.hashing import digest
from lmcore.dataset import versions
from lmcore.dataset.dropped import BAD_RECORDS, DROPPED
from lmcore.dataset.manifest import Manifest, Vocabulary, health_of
from lmcore.preparation.changes import dataset_settings
from lmcore.preparation.samples import SampleShard
from lmcore.preparation.shards import Shard
from lmcore.preparation.text import TextStages
from lmcore.preparation.vision import VisionStages
from lmcore.recipe import Recipe
from lmcore.storage.store import Store, StoredFile

VOCABULARY_KEYS = {"type", "vocab_size", "sample_bytes", "seed", "end_of_text"}

F = TypeVar("F", bound=StoredFile)


def assemble(
    text: TextStages, vision: VisionStages, vocabulary: Vocabulary, previous: Manifest | None
) -> tuple[Manifest, dict[str, str]]:
    """The new version, and where in the cache each of its files is."""
    store, recipe = text.store, text.recipe
    cached: dict[str, str] = {}

    def place(file: F, path: str) -> F:
        cached[path] = file.path
        return file.model_copy(update={"path": path})

    def place_all(shards: Sequence[Shard | SampleShard], folder: str) -> list[Any]:
        return [
            place(file, f"{folder}/{file.split}/{number:06d}-{shard.key[:12]}.parquet")
            for number, shard in enumerate(shards)
            for file in shard.files
        ]

    other = [
        place(store.describe(f"{vocabulary.folder}/{name}"), f"vocab/{name}") for name in vocabulary.files
    ]
    if set_aside := text.set_aside() + vision.set_aside():
        other.append(place(_join(store, set_aside, f"cache/{BAD_RECORDS}"), BAD_RECORDS))
    if (merged := text.cleaning.merged) and merged.examples.bytes:
        other.append(place(merged.examples, DROPPED))

    tokens = place_all(text.ordered_shards(), "tokens")
    first_health = health_of(tokens)
    if previous and previous.vocabulary.fingerprint == vocabulary.fingerprint:
        first_health = previous.first_health
    manifest = Manifest(
        id="",
        settings=dataset_settings(recipe)
        | {"tokenizer": recipe.tokenizer.model_dump(include=VOCABULARY_KEYS)},
        vocabulary=vocabulary,
        first_health=first_health,
        sources={name: text.account(name) for name in sorted(recipe.sources)},
        tokens=tokens,
        vision=vision.account(),
        samples=place_all(vision.ordered_shards(), "vision"),
        media=[place(file, path) for path, file in vision.media_shards().items()],
        other_files=other,
    )
    keys = [shard.key for shards in (text.ordered_shards(), vision.ordered_shards()) for shard in shards]
    id = _version_id(recipe, manifest, keys)
    update: dict[str, Any] = {"id": id}
    if stored := versions.manifest_if_whole(store, f"versions/{id}"):
        # A published version never changes, so it keeps its account of how it was first made.
        update |= {
            "settings": stored.settings,
            "vocabulary": stored.vocabulary,
            "first_health": stored.first_health,
        }
    return manifest.model_copy(update=update), cached


def _version_id(recipe: Recipe, manifest: Manifest, shard_keys: list[str]) -> str:
    """Hash all that the version holds, and the rules by which it was cleaned and split.

    Shards count by their keys, since Parquet's bytes depend on the writer. How files are read and how the vocabulary
    was made count through their results. Defaults are left out, so that a release with a new key keeps every id.
    """
    settings = dataset_settings(recipe, exclude_defaults=True)
    counts = manifest.model_dump(mode="json", include={"sources", "vision"}, exclude_defaults=True)
    return digest(
        settings.get("clean") or None,
        settings.get("split") or None,
        counts,
        shard_keys,
        [file.path for file in manifest.media],
        {file.path: file.checksum for file in manifest.other_files},
    )[:16]


def _join(store: Store, files: Sequence[StoredFile], name: str) -> StoredFile:
    with store.create(name) as joined:
        for file in files:
            with store.open(file.path) as part:
                shutil.copyfileobj(part, joined)
    return store.describe(name)
