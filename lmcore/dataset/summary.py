"""A version's counts, as --json prints them under `dataset`."""

from collections import Counter
from collections.abc import Iterable

from pydantic import Field

from lmcore.dataset.manifest import Health, Manifest, SourceEntry, health_of
from lmcore.sources.settings import SPLITS, Split
from lmcore.storage.store import Stored


class DocumentCounts(Stored):
    read: int
    kept: int
    dropped: dict[str, int]
    rewritten: int = Field(0, exclude_if=lambda count: not count)
    cut: int = Field(0, exclude_if=lambda count: not count)
    masked: dict[str, int] = Field({}, exclude_if=lambda counts: not counts)
    languages: dict[str, int] = Field({}, exclude_if=lambda counts: not counts)


class SourceSummary(SourceEntry):
    tokens: dict[Split, int]


class SampleCounts(Stored):
    samples: int
    train: int
    validation: int


class VisionSummary(DocumentCounts, SampleCounts):
    unchecked: dict[str, int] = Field(exclude_if=lambda counts: not counts)


class ChatSummary(SampleCounts):
    answer_tokens: int  # of the training samples


class VocabularyHealth(Stored):
    type: str
    now: Health | None
    at_first: Health | None


class DatasetSummary(Stored):
    id: str
    vocab_size: int
    end_of_text: int
    documents: DocumentCounts
    tokens: dict[Split, int]
    sources: dict[str, SourceSummary]
    vision: VisionSummary | SampleCounts  # only zeros, if the recipe has no `vision`
    chat: ChatSummary | None = Field(None, exclude_if=lambda chat: not chat)
    pairs: dict[Split, int] | None = Field(None, exclude_if=lambda pairs: not pairs)
    vocabulary: VocabularyHealth


def summarize(manifest: Manifest) -> DatasetSummary:
    def tokens(source: str | None = None) -> dict[Split, int]:
        return {split: sum(file.tokens for file in manifest.source_files(split, source)) for split in SPLITS}

    entries = manifest.sources.values()
    dropped = Counter({"empty": 0})
    for entry in entries:
        dropped.update(entry.dropped)
    train, validation = (sum(file.rows for file in manifest.sample_files(split)) for split in SPLITS)
    vision = SampleCounts(samples=train + validation, train=train, validation=validation)
    if manifest.vision:
        vision = VisionSummary.model_validate(dict(manifest.vision) | dict(vision))
    return DatasetSummary(
        id=manifest.id,
        vocab_size=manifest.vocabulary.size,
        end_of_text=manifest.vocabulary.end_of_text,
        documents=DocumentCounts(
            read=sum(entry.read for entry in entries),
            kept=sum(entry.kept for entry in entries),
            dropped=dropped,
            rewritten=sum(entry.rewritten for entry in entries),
            cut=sum(entry.cut for entry in entries),
            masked=_added(entry.masked for entry in entries),
            languages=_added(entry.languages for entry in entries),
        ),
        tokens=tokens(),
        sources={
            name: SourceSummary(**dict(entry), tokens=tokens(name))
            for name, entry in manifest.sources.items()
        },
        vision=vision,
        chat=_chats(manifest) if manifest.chats else None,
        pairs={split: sum(file.rows for file in manifest.pair_files(split)) for split in SPLITS}
        if manifest.pairs
        else None,
        vocabulary=VocabularyHealth(
            type=manifest.vocabulary.type, now=health_of(manifest.tokens), at_first=manifest.first_health
        ),
    )


def _added(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    """Return the totals, the largest first."""
    return dict(sum(map(Counter, counts), Counter[str]()).most_common())


def _chats(manifest: Manifest) -> ChatSummary:
    train, validation = (sum(file.rows for file in manifest.chat_files(split)) for split in SPLITS)
    answer_tokens = sum(file.answer_tokens for file in manifest.chat_files("train"))
    return ChatSummary(
        samples=train + validation, train=train, validation=validation, answer_tokens=answer_tokens
    )
