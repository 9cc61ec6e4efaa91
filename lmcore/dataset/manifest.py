"""manifest.json: all that a version holds. docs/formats.md describes it for other tools."""

import json
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import xxhash
from pydantic import Field, PlainSerializer, PlainValidator, ValidationError

from lmcore.base.errors import DamagedError, InputError
from lmcore.base.hashing import digest
from lmcore.documents.kept_fields import FieldType
from lmcore.sources.settings import Split
from lmcore.storage import layout
from lmcore.storage.store import Store, Stored, StoredFile
from lmcore.vision.settings import VISION

FORMAT_VERSION = 1
# A list in JSON, but packed in memory: a large dataset has millions of these numbers.
PackedInts = Annotated[
    Sequence[int], PlainValidator(lambda numbers: array("I", numbers)), PlainSerializer(list)
]


class Vocabulary(Stored):
    type: str
    fingerprint: str  # of what decides ids
    size: int
    end_of_text: int
    origin: str  # a hash of the settings that it came from
    built_from_bytes: int | None  # None for one that was given
    files: dict[str, str]  # name: checksum

    @property
    def key(self) -> str:
        return digest(self.files)

    @property
    def folder(self) -> str:
        """Where the output keeps a copy, which outlives the versions that use it."""
        return layout.vocabulary(self.key)


class Health(Stored):
    """How well a vocabulary suits the text."""

    bytes_per_token: float
    byte_fallback_share: float


class ShardFile(StoredFile):
    split: Split
    rows: int
    tokens: int


class TokenFile(ShardFile):
    source: str
    text_bytes: int
    fallback_tokens: int
    lengths: PackedInts  # item n counts the rows of 2**n tokens or more, and fewer than twice that
    row_groups: PackedInts  # tokens in each


class RowFile(ShardFile):
    """A shard whose rows are read one at a time, in any order."""

    rows_a_group: int  # rows in each row group

    @property
    def group_count(self) -> int:
        return -(-self.rows // self.rows_a_group)


class SampleFile(RowFile):
    answered: int  # rows that have an answer to train on


class PairFile(RowFile):
    source: str
    text_bytes: int
    lengths: PackedInts  # as a TokenFile's, of each pair's longest text


class ChatFile(SampleFile):
    source: str
    answer_tokens: int
    answer_bytes: int
    longest: int  # sample, in tokens
    lengths: PackedInts  # as a TokenFile's


class SourceEntry(Stored):
    kind: str = "text"
    read: int
    kept: int
    dropped: dict[str, int]
    files: int
    unchecked: dict[str, int] = Field(default_factory=dict)  # kept, though a filter could not judge them
    rewritten: int = 0  # kept, with text that a filter changed
    masked: dict[str, int] = Field(default_factory=dict)  # values in all that was read, by kind
    # Documents, kept or not, if the recipe lists languages.
    languages: dict[str, int] = Field(default_factory=dict)
    cut: int = 0  # conversations that were kept, but ended early to fit
    members: int = 0  # the files in its archives, and the sheets of its workbooks
    weight: float | None = None
    split: Split | None = None


class VisionEntry(SourceEntry):
    columns: list[str]
    settings: dict[str, Any]


class Manifest(Stored):
    format_version: int = FORMAT_VERSION
    id: str
    settings: dict[str, Any]
    vocabulary: Vocabulary
    first_health: Health | None  # when this vocabulary was first published
    sources: dict[str, SourceEntry]
    tokens: list[TokenFile]
    vision: VisionEntry | None
    samples: list[SampleFile]
    media: list[StoredFile]
    other_files: list[StoredFile]
    evaluate: dict[str, str] = Field(default_factory=dict)  # each fixed set's path among other_files
    chats: list[ChatFile] = Field(default_factory=list)
    chat_template: str | None = None  # that they were rendered with
    pairs: list[PairFile] = Field(default_factory=list)
    kept_fields: dict[str, FieldType] = Field(default_factory=dict)  # the shards' further columns
    locations: dict[str, str] = Field(default_factory=dict)  # on object storage: where each path really is

    @property
    def is_from_first_release(self) -> bool:
        """Whether release 0.1.0 wrote it. That release recorded no settings for the sources."""
        return "sources" not in self.settings

    @property
    def files(self) -> list[StoredFile]:
        """Every file of the version but the manifest."""
        return [*self.tokens, *self.chats, *self.pairs, *self.samples, *self.media, *self.other_files]

    def token_files(self, split: Split | None = None, source: str | None = None) -> list[TokenFile]:
        return [file for file in self.tokens if split in (None, file.split) and source in (None, file.source)]

    def token_count(self, split: Split | None = None, source: str | None = None) -> int:
        return sum(file.tokens for file in self.token_files(split, source))

    def sample_files(self, split: Split | None = None) -> list[SampleFile]:
        return [file for file in self.samples if split in (None, file.split)]

    def chat_files(self, split: Split | None = None, source: str | None = None) -> list[ChatFile]:
        return [file for file in self.chats if split in (None, file.split) and source in (None, file.source)]

    def pair_files(self, split: Split | None = None, source: str | None = None) -> list[PairFile]:
        return [file for file in self.pairs if split in (None, file.split) and source in (None, file.source)]

    def source_files(self, split: Split | None = None, source: str | None = None) -> list[ShardFile]:
        """Return the shards of the recipe's `sources`, of whichever kind."""
        return [
            *self.token_files(split, source),
            *self.chat_files(split, source),
            *self.pair_files(split, source),
        ]

    @property
    def has_pairs_with_media(self) -> bool:
        return bool(self.pairs and self.media)

    @property
    def chat_sources(self) -> list[str]:
        return [name for name, entry in self.sources.items() if entry.kind == "chat"]

    @property
    def longest_chat(self) -> int:
        return max((file.longest for file in self.chats), default=0)

    def shards(self, split: Split) -> list[ShardFile]:
        return [*self.source_files(split), *self.sample_files(split)]

    def by_source(self) -> list[tuple[str, SourceEntry, Sequence[ShardFile]]]:
        """Return the name, counts and shards of each source. The vision samples are the last source."""
        sources: list[tuple[str, SourceEntry, Sequence[ShardFile]]] = [
            (name, entry, self.source_files(source=name)) for name, entry in self.sources.items()
        ]
        if self.vision:
            sources.append((VISION, self.vision, self.samples))
        return sources

    @property
    def input_files(self) -> int:
        return sum(entry.files for entry in (*self.sources.values(), self.vision) if entry)


def health_of(files: list[TokenFile]) -> Health | None:
    tokens = sum(file.tokens - file.rows for file in files)  # end-of-text stands for no text
    if not tokens:
        return None
    return Health(
        bytes_per_token=round(sum(file.text_bytes for file in files) / tokens, 4),
        byte_fallback_share=round(sum(file.fallback_tokens for file in files) / tokens, 6),
    )


_last_read: dict[str, Manifest] = {}


def read_manifest(store: Store, folder: str) -> Manifest:
    """Read a version's manifest, or raise FileNotFoundError. The last one is remembered, since parsing is slow."""
    name = layout.manifest(folder)
    content = store.read(name)
    if known := _last_read.get(key := xxhash.xxh3_128_hexdigest(content)):
        return known
    try:
        parsed = json.loads(content, object_hook=_pack_shard)
        if (version := parsed["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{store.path(name)} has format version {version}, but this lmcore reads up to version "
                f"{FORMAT_VERSION}. Upgrade lmcore to use it."
            )
        manifest = Manifest.model_validate(parsed)
    except (json.JSONDecodeError, UnicodeDecodeError, ValidationError, KeyError, TypeError, OverflowError):
        raise DamagedError(f"{store.path(name)} is damaged. `lmcore prepare` writes it again.") from None
    _last_read.clear()
    _last_read[key] = manifest
    return manifest


def _pack_shard(entry: dict[str, Any]) -> Any:
    """Make each shard a record as it is parsed, so that all their numbers are never Python objects at once."""
    with suppress(ValidationError):  # which may be a newer format's, and is reported later if not
        return TokenFile.model_validate(entry) if "row_groups" in entry else entry
    return entry
