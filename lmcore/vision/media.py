"""Media shards: each picture and clip decoded once, and stored as uint8 pixels."""

import io
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from lmcore.base import stopping
from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.chat.names import shown
from lmcore.chat.turns import Kind
from lmcore.sources.files import InputFile
from lmcore.sources.readers.records import SKIP_HINT
from lmcore.storage.store import Store, Stored, StoredFile
from lmcore.vision.decoding import Decoded
from lmcore.vision.geometry import MediaError, Shape, Visual
from lmcore.vision.pictures import load_picture
from lmcore.vision.settings import EncoderSettings

MEDIA_VERSION = 2  # raise it when the same file would give other pixels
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
    kind: Kind
    checksum: str
    room: int
    name: str
    named_at: str  # for messages
    file: InputFile | None
    packed: tuple[str, int, int] | None  # or else where the cache has it: name, offset, size

    @property
    def size(self) -> int:
        return self.file.size if self.file else self.packed[2] if self.packed else 0

    def open(self, store: Store) -> IO[bytes]:
        if self.file:
            return self.file.open()
        assert self.packed
        with store.open(self.packed[0]) as pack:
            pack.seek(self.packed[1])
            return io.BytesIO(pack.read(self.packed[2]))


class Placed(Stored):
    shape: Shape
    row_group: int
    row: int  # within that group
    source_hash: int
    pixel_hash: int


class MediaShard(Stored):
    file: StoredFile
    items: list[Placed | str]  # or why it cannot be used


@dataclass(frozen=True)
class MediaJob:
    store: Store
    items: Sequence[MediaItem]
    settings: EncoderSettings
    skip_bad_records: bool

    @property
    def key(self) -> str:
        shaping = {"size", "max_pixels"}
        if any(item.kind == "video" for item in self.items):
            shaping |= {"fps", "groups", "timestamps", "max_length"}
        items = [(item.kind, item.checksum, item.room) for item in self.items]
        return digest(MEDIA_VERSION, items, self.settings.model_dump(include=shaping))

    @property
    def record_name(self) -> str:
        return f"cache/media/{self.key}.json"

    @property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    @property
    def label(self) -> str:
        return shown(self.items[0].name) + (
            f" and {len(self.items) - 1:,} more" if len(self.items) > 1 else ""
        )


def write_media(job: MediaJob) -> MediaShard:
    name = f"cache/media/{job.key}.parquet"
    placed: list[Placed | str] = []
    rows: list[dict[str, object]] = []
    groups = size = 0
    with ExitStack() as stack:
        file = stack.enter_context(job.store.create(name, durable=True))
        options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
        writer = stack.enter_context(
            pq.ParquetWriter(file, SCHEMA, compression="zstd", compression_level=1, **options)
        )
        for item in job.items:
            stopping.check()
            try:
                visual, source_hash = _decode(job, item)
            except MediaError as error:
                if not job.skip_bad_records:
                    raise InputError(f"{item.named_at}: {error}{SKIP_HINT}.") from None
                placed.append(str(error))
            else:
                shape, pixels = visual
                placed.append(
                    Placed(
                        shape=shape,
                        row_group=groups,
                        row=len(rows),
                        source_hash=source_hash,
                        pixel_hash=pixel_hash(visual),
                    )
                )
                rows.append({"checksum": item.checksum, **shape._asdict(), "pixels": pixels.tobytes()})
                size += pixels.nbytes
            if rows and (size >= ROW_GROUP_BYTES or item is job.items[-1]):
                writer.write_table(pa.Table.from_pylist(rows, SCHEMA))
                rows, groups, size = [], groups + 1, 0
    shard = MediaShard(file=job.store.describe(name), items=placed)
    job.store.save_record(job.record_name, shard)
    return shard


def _decode(job: MediaJob, item: MediaItem) -> Decoded:
    try:
        with item.open(job.store) as file:
            if item.kind == "image":
                return load_picture(file, job.settings)
            from lmcore.vision.videos import load_clip  # FFmpeg is slow to load

            return load_clip(file, job.settings, item.room)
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
