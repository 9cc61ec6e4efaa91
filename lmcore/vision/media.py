"""Media shards: each picture and clip decoded once, and stored as uint8 pixels."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lmcore.base import stopping
from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.chat.names import public_name
from lmcore.chat.turns import Kind
from lmcore.sources.files import InputFile
from lmcore.sources.readers.records import SKIP_HINT
from lmcore.storage import layout
from lmcore.storage.jobs import CachedJob, JobResult
from lmcore.storage.parquet import shard_writer
from lmcore.storage.store import Store, StoredFile
from lmcore.vision.decoding import Decoded
from lmcore.vision.geometry import MediaError, Shape, Visual
from lmcore.vision.pictures import load_picture
from lmcore.vision.settings import EncoderSettings

MEDIA_VERSION = 3  # raise it when the same files would give another shard
ROW_GROUP_BYTES = 1 << 20  # small, because training reads them in any order
SCHEMA = pa.schema(
    [
        ("checksum", pa.string()),
        ("kind", pa.string()),
        ("height", pa.int32()),
        ("width", pa.int32()),
        ("times", pa.list_(pa.float64())),
        ("pixels", pa.large_binary()),
    ]
)


@dataclass(frozen=True)
class MediaItem:
    """A picture or clip to decode."""

    kind: Kind
    checksum: str
    max_tokens: int
    name: str
    named_at: str  # for messages
    file: InputFile | None
    packed: tuple[str, int, int] | None  # or else where the cache has it: name, offset, size

    @property
    def size(self) -> int:
        if self.packed:
            return self.packed[2]
        return self.file.size if self.file else 0

    @property
    def identity(self) -> tuple[Kind, str, int]:
        """What copies share, so that they are decoded once."""
        return self.kind, self.checksum, self.max_tokens

    def open(self, store: Store) -> IO[bytes]:
        if self.file:
            return self.file.open()
        assert self.packed
        with store.open(self.packed[0]) as pack:
            pack.seek(self.packed[1])
            return io.BytesIO(pack.read(self.packed[2]))


class StoredMedia(NamedTuple):
    """A decoded picture or clip, and where a version has it."""

    file: str
    row_group: int
    row: int  # within that group
    shape: Shape
    source_hash: int  # of the pixels before resizing
    pixel_hash: int  # and after
    file_hash: int  # one file may be read both as a picture and as a clip


class MediaShard(JobResult):
    file: StoredFile
    items: list[StoredMedia | str]  # or why it cannot be used


@dataclass(frozen=True)
class MediaJob(CachedJob[MediaShard]):
    name, folder, result_type = "decode media", "media", MediaShard

    items: Sequence[MediaItem]
    settings: EncoderSettings
    skip_bad_records: bool

    @cached_property
    def key(self) -> str:
        shaping = {"size", "max_pixels"}
        if any(item.kind == "video" for item in self.items):
            shaping |= {"fps", "groups", "timestamps", "max_length"}
        items = [item.identity for item in self.items]
        settings = self.settings.model_dump(include=shaping)
        if self.settings.for_embedding:
            settings["for_embedding"] = True
        return digest(MEDIA_VERSION, items, settings)

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    @property
    def label(self) -> str:
        more = len(self.items) - 1
        return public_name(self.items[0].name) + (f" and {more:,} more" if more else "")

    def can_reuse(self, result: MediaShard) -> bool:
        return self.skip_bad_records or not any(isinstance(item, str) for item in result.items)

    def run(self, store: Store) -> MediaShard:
        name, version_path = self.file(".parquet"), layout.media_shard(self.key)
        results: list[StoredMedia | str] = []
        rows: list[dict[str, object]] = []
        group = size = 0
        with store.create(name, durable=True) as file, shard_writer(file, SCHEMA) as writer:
            for item in self.items:
                stopping.check()
                try:
                    visual, source_hash = _decode(store, item, self.settings)
                except MediaError as error:
                    if not self.skip_bad_records:
                        raise InputError(f"{item.named_at}: {error}{SKIP_HINT}.") from None
                    results.append(str(error))
                else:
                    shape, pixels = visual
                    hashes = source_hash, pixel_hash(visual), int(item.checksum[:16], 16)
                    results.append(StoredMedia(version_path, group, len(rows), shape, *hashes))
                    rows.append({"checksum": item.checksum, **shape._asdict(), "pixels": pixels.tobytes()})
                    size += pixels.nbytes
                if rows and (size >= ROW_GROUP_BYTES or item is self.items[-1]):
                    writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
                    rows, group, size = [], group + 1, 0
        return MediaShard(file=store.describe(name), items=results)


def decode(file: IO[bytes], kind: Kind, settings: EncoderSettings, max_tokens: int) -> Decoded:
    if kind == "image":
        return load_picture(file, settings)
    from lmcore.vision.videos import load_clip  # FFmpeg is slow to load

    return load_clip(file, settings, max_tokens)


def _decode(store: Store, item: MediaItem, settings: EncoderSettings) -> Decoded:
    try:
        with item.open(store) as file:
            return decode(file, item.kind, settings, item.max_tokens)
    finally:
        if item.file:
            item.file.check_unchanged()


def pixel_hash(visual: Visual) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(visual.pixels).data, seed=visual.shape.width)


def visual_at(group: pa.Table, row: int) -> Visual:
    (found,) = group.drop_columns("pixels").slice(row, 1).to_pylist()
    shape = Shape(found["kind"], found["height"], found["width"], tuple(found["times"]))
    pixels = np.frombuffer(group["pixels"][row].as_buffer(), np.uint8)
    return Visual(shape, pixels.reshape(-1, shape.height, shape.width, 3))
