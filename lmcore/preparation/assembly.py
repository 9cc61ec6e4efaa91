"""Putting the stages' results together as a version's manifest."""

import shutil
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from lmcore.base.hashing import digest
from lmcore.cleaning.reasons import TOO_LONG
from lmcore.dataset import versions
from lmcore.dataset.manifest import Manifest, SourceEntry, VisionEntry, Vocabulary, health_of
from lmcore.preparation.build import Build
from lmcore.preparation.changes import dataset_settings
from lmcore.preparation.chats import chat_template
from lmcore.preparation.selecting import Kept
from lmcore.preparation.shards import Encoded
from lmcore.preparation.tables import columns_of
from lmcore.recipe import Recipe
from lmcore.storage import layout
from lmcore.storage.store import Store, StoredFile
from lmcore.vision.settings import VISION

VOCABULARY_KEYS = {"type", "vocab_size", "sample_bytes", "seed", "end_of_text"}

F = TypeVar("F", bound=StoredFile)


def assemble(
    build: Build, kept: Kept, vocabulary: Vocabulary, shards: Sequence[Encoded], samples: Sequence[Encoded]
) -> tuple[Manifest, dict[str, str]]:
    """Return the new version's manifest, and where the cache has each of its files."""
    store, recipe, previous = build.store, build.recipe, build.previous
    cached: dict[str, str] = {}

    def place(file: F, path: str) -> F:
        cached[path] = file.path
        return file.model_copy(update={"path": path})

    other_files = [
        place(store.describe(f"{vocabulary.folder}/{name}"), f"{layout.VOCAB}/{name}")
        for name in vocabulary.files
    ]
    set_aside = [loaded.set_aside for _, loaded in kept.documents.units] + [
        shard.set_aside for *_, shard in (*shards, *samples)
    ]
    masked = [loaded.masked for _, loaded in kept.documents.units]
    too_long = [shard.examples for *_, shard in shards if shard.examples]
    for lists, joined, name in (
        ([bad.file for bad in set_aside if bad and bad.file], layout.JOINED_BAD_RECORDS, layout.BAD_RECORDS),
        ([masks.file for masks in masked if masks.file], layout.JOINED_MASKS, layout.MASKS),
        ([kept.merged.examples, *too_long] if too_long else [], layout.JOINED_DROPPED, layout.DROPPED),
    ):
        if lists:
            other_files.append(place(_join(store, lists, joined), name))
        elif store.exists(joined):  # it may quote a record that has since been deleted
            store.remove(joined)
    if kept.merged.examples.bytes and not too_long:
        other_files.append(place(kept.merged.examples, layout.DROPPED))
    evaluation_sets = {}
    for name, file in kept.filtered.evaluation_sets.items():
        other_files.append(place(file, layout.evaluation_set(digest(name))))
        evaluation_sets[name] = other_files[-1].path
    token_files = [
        place(file, layout.shard("tokens", file.split, number, key))
        for number, (key, _, shard) in enumerate(shards)
        for file in shard.tokens
    ]
    chat_files = [
        place(file, layout.shard("chat", file.split, number, key))
        for number, (key, _, shard) in enumerate(shards)
        for file in shard.chats
    ]
    pair_files = [
        place(file, layout.shard("pairs", file.split, number, key))
        for number, (key, _, shard) in enumerate(shards)
        for file in shard.pairs
    ]
    sample_files = [
        place(file, layout.shard("vision", file.split, number, key))
        for number, (key, _, shard) in enumerate(samples)
        for file in shard.samples
    ]
    vision = None
    if recipe.vision:
        columns, settings = columns_of(kept.documents.of(VISION)), recipe.vision.for_encoder()
        vision = VisionEntry(
            **dict(_count(recipe, VISION, kept, samples)), columns=columns, settings=settings
        )
    revisions = {
        path: url
        for listing in kept.documents.files.listings.values()
        for path, url in listing.pinned.items()
    }
    first_health = health_of(token_files)
    if previous and previous.vocabulary.fingerprint == vocabulary.fingerprint:
        first_health = previous.first_health
    manifest = Manifest(
        id="",
        settings=dataset_settings(recipe)
        | {"tokenizer": recipe.tokenizer.model_dump(include=VOCABULARY_KEYS)}
        | ({"revisions": revisions} if revisions else {}),
        vocabulary=vocabulary,
        first_health=first_health,
        sources={name: _count(recipe, name, kept, shards) for name in sorted(recipe.sources)},
        tokens=token_files,
        vision=vision,
        samples=sample_files,
        chats=chat_files,
        pairs=pair_files,
        chat_template=chat_template(recipe, store, vocabulary),
        media=[place(file, path) for path, file in kept.media.shards.items()],
        other_files=other_files,
        evaluate=evaluation_sets,
        kept_fields=kept.documents.kept_fields,
    )
    id = _version_id(recipe, manifest, [encoded.key for encoded in (*shards, *samples)])
    update: dict[str, object] = {"id": id}
    if stored := versions.intact_manifest(store, layout.version(id)):
        # A published version never changes, so it keeps its account of how it was first made.
        update |= {
            "settings": stored.settings,
            "vocabulary": stored.vocabulary,
            "first_health": stored.first_health,
        }
    return manifest.model_copy(update=update), cached


def _count(recipe: Recipe, name: str, kept: Kept, shards: Sequence[Encoded]) -> SourceEntry:
    """Count a source's records. Each count comes from another stage, so a loss between stages would show."""
    source, units = recipe.all_sources[name], kept.documents.of(name)
    unreadable = sum(unit.set_aside.count for unit in units)
    dropped = Counter(bad_record=unreadable)
    rows = rewritten = cut = 0
    for _, selection, shard in shards:
        if selection.source == name:
            dropped.update(selection.drops.counts)
            dropped["bad_record"] += shard.set_aside.count if shard.set_aside else 0
            dropped[TOO_LONG] += len(shard.too_long_rows)
            cut += shard.cut
            rows += shard.kept
            rewritten += selection.drops.rewritten
    unchecked, languages = Counter[str](), Counter[str]()
    for item in kept.filtered.parts:
        if item.filtered and item.unit.source == name:
            unchecked.update(item.filtered.unchecked)
            languages.update(item.filtered.languages)
    media_files = len(kept.media.files.get(name, ()))
    return SourceEntry(
        kind=getattr(source, "kind", "text"),
        cut=cut,
        read=unreadable + sum(part.rows for unit in units for part in unit.parts),
        kept=rows,
        dropped=dict(sorted((+dropped).items())),
        unchecked=unchecked,
        rewritten=rewritten,
        masked=sum((Counter(unit.masked.counts) for unit in units), Counter()),
        languages=dict(sorted(languages.items())),
        members=sum(unit.members for unit in units),
        files=len(kept.documents.files.fingerprints[name]) + media_files,
        weight=source.weight,
        split=source.split,
    )


def _version_id(recipe: Recipe, manifest: Manifest, shard_keys: list[str]) -> str:
    """Hash all that the version holds, and the rules by which it was cleaned and split.

    Shards count by their keys, since Parquet's bytes depend on the writer. How files are read and how the vocabulary
    was made count through their results. Defaults are left out, so that a release with a new key keeps every id.
    """
    settings = dataset_settings(recipe, exclude_defaults=True)
    counts = manifest.model_dump(
        mode="json", include={"sources", "vision", "chat_template"}, exclude_defaults=True
    )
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
