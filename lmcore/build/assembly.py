"""Putting a build's results together as a version's manifest."""

import shutil
from collections.abc import Sequence
from typing import Any, TypeVar

from lmcore.build.text import TextStages
from lmcore.build.vision import VisionStages
from lmcore.dataset.dropped import BAD_RECORDS, DROPPED
from lmcore.dataset.manifest import Manifest, Vocabulary, health_of
from lmcore.dataset.shards import Shard
from lmcore.dataset.store import Store, StoredFile
from lmcore.hashing import digest
from lmcore.vision.samples import SampleShard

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

    shards, sample_shards = text.ordered_shards(), vision.ordered_shards()
    tokens = place_all(shards, "tokens")
    keys = [shard.key for shard in shards] + [shard.key for shard in sample_shards]
    weights = {name: source.weight for name, source in recipe.sources.items() if source.weight is not None}
    first_health = health_of(tokens)
    if previous and previous.vocabulary.fingerprint == vocabulary.fingerprint:
        first_health = previous.first_health
    manifest = Manifest(
        id=digest(vocabulary.fingerprint, keys, weights)[:16],
        settings={"split": recipe.split.model_dump()},
        vocabulary=vocabulary,
        first_health=first_health,
        sources={name: text.account(name) for name in sorted(recipe.sources)},
        tokens=tokens,
        vision=vision.account(),
        samples=place_all(sample_shards, "vision"),
        media=[place(file, path) for path, file in vision.media_shards().items()],
        other_files=other,
    )
    return manifest, cached


def _join(store: Store, files: Sequence[StoredFile], name: str) -> StoredFile:
    with store.create(name) as joined:
        for file in files:
            with store.open(file.path) as part:
                shutil.copyfileobj(part, joined)
    return store.describe(name)
