"""The stage that picks the documents and pictures that report.html shows of a version."""

import base64
import io
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import TypeVar

import numpy as np
from PIL import Image
from pydantic import Field

from lmcore.base.errors import InputError
from lmcore.dataset.catalog import MediaPlace
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.dropped import drop_reasons
from lmcore.dataset.marked import MarkedSample, marked_samples
from lmcore.dataset.windows import open_shard
from lmcore.preparation.build import Build
from lmcore.preparation.publishing import Published
from lmcore.report.browsing import Browser, Document, Query
from lmcore.storage import layout
from lmcore.storage.jobs import Job
from lmcore.storage.store import Store, Stored
from lmcore.vision.media import visual_at

KEPT_DOCUMENTS = 8
DROPPED_DOCUMENTS = 2  # for each reason
MAX_REASONS = 12  # the commonest
MAX_PICTURES = 24
THUMBNAIL_PIXELS = 320

T = TypeVar("T")


class Preview(Stored):
    kept: list[Document]
    dropped: list[Document]
    pictures: list[tuple[MediaPlace, str]]  # as data: URLs
    chats: list[MarkedSample] = Field(default_factory=list)  # one of each chat source


def preview_dataset(build: Build, dataset: Published) -> None:
    if not build.store.load_record(layout.preview(dataset.id), Preview) and not dataset.rejected:
        build.cache.run([PreviewJob(dataset.id)])


@dataclass(frozen=True)
class PreviewJob(Job[None]):
    name = "preview"

    version: str

    def run(self, store: Store) -> None:
        dataset = Dataset.open(store.root, self.version)
        browser = Browser(store, dataset)
        sources = [name for name, entry, _ in dataset.manifest.by_source() if entry.kept]
        sources = sources[: KEPT_DOCUMENTS - 1] + sources[KEPT_DOCUMENTS - 1 :][-1:]  # pictures come last
        of_each = [browser.page(Query(source=name), 0, KEPT_DOCUMENTS).documents for name in sources]
        kept = take_in_turn(of_each, KEPT_DOCUMENTS)
        dropped = [
            document
            for reason, _ in drop_reasons(dataset.manifest).most_common(MAX_REASONS)
            for document in browser.page(Query(reason=reason), 0, DROPPED_DOCUMENTS).documents
        ]
        places = list(dict.fromkeys(place for document in kept + dropped for place in document.media))
        pictures = [(place, as_data_url(thumbnail(dataset, place))) for place in places[:MAX_PICTURES]]
        chats = [one for name in dataset.manifest.chat_sources for one in marked_samples(dataset, name, 1)]
        store.save_record(
            layout.preview(self.version),
            Preview(kept=kept, dropped=dropped, pictures=pictures, chats=chats[:KEPT_DOCUMENTS]),
        )


def take_in_turn(streams: Iterable[Iterable[T]], count: int) -> list[T]:
    """Return `count` items, taking one from each stream in turn."""
    return list(islice((item for items in zip_longest(*streams) for item in items if item), count))


def thumbnail(dataset: Dataset, place: MediaPlace) -> bytes:
    """Return a JPEG of a picture as the model gets it, or of four frames of a clip."""
    missing = InputError("This version has no such picture.")
    if not any(file.path == place.file for file in dataset.manifest.media):
        raise missing
    with open_shard(dataset.store, place.file) as file:
        groups = file.metadata
        if (
            place.row_group >= groups.num_row_groups
            or place.row >= groups.row_group(place.row_group).num_rows
        ):
            raise missing
        return jpeg_of(visual_at(file.read_row_group(place.row_group, use_threads=False), place.row).pixels)


def as_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def jpeg_of(frames: np.ndarray) -> bytes:
    pixels = frames[0]
    if len(frames) > 1:
        shown = frames[np.linspace(0, len(frames) - 1, 4).round().astype(int)]
        pixels = np.vstack([np.hstack(shown[:2]), np.hstack(shown[2:])])
    picture = Image.fromarray(pixels)
    picture.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()
