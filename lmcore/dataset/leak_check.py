"""Checking that a version trains on nothing that it holds out, across its sources and kinds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from lmcore.base.arrays import open_parquet
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import Manifest, SampleFile, TokenFile
from lmcore.dataset.windows import reporting_damage
from lmcore.documents.splits import CUT_HASH
from lmcore.storage.store import Store
from lmcore.vision.media import pixel_hash, visual_at

OF_DOCUMENTS = ("text_hash", "split_hash")

Shards = Sequence[TokenFile | SampleFile]


def check_splits(dataset: Dataset) -> Iterator[str]:
    """Yield a problem for each training file that has a held-out text, picture or clip."""
    manifest = dataset.manifest
    yield from shared_media(dataset.store, manifest)
    documents = _held_out(dataset, manifest.tokens, OF_DOCUMENTS)
    answers = _held_out(dataset, manifest.samples, ["answer_hashes"])
    samples = _held_out(dataset, manifest.samples, ["media_hash"])
    yield from _look_for(np.union1d(documents, answers), dataset, manifest.tokens, OF_DOCUMENTS)
    # Two pictures may well have one answer, so answers are compared with documents alone.
    yield from _look_for(
        np.union1d(documents, samples), dataset, manifest.samples, ["answer_hashes", "media_hash"]
    )


def _held_out(dataset: Dataset, files: Shards, columns: Sequence[str]) -> np.ndarray:
    found = [np.zeros(0, np.uint64)]
    for file in files:
        if file.split == "validation":
            found += [hashes for _, hashes in _hashes(dataset, file.path, columns)]
    return np.concatenate(found)


def _look_for(held: np.ndarray, dataset: Dataset, files: Shards, columns: Sequence[str]) -> Iterator[str]:
    """`held` is sorted."""
    for file in files:
        if file.split == "train" and len(held):
            shared = set()
            for rows, hashes in _hashes(dataset, file.path, columns):
                nearest = held[np.searchsorted(held, hashes).clip(max=len(held) - 1)]
                shared.update(rows[nearest == hashes].tolist())
            if shared:
                yield f"{file.path}: {len(shared):,} of its rows are in the validation split too"


def _hashes(dataset: Dataset, path: str, columns: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows and hashes of each column that the file has. An older release wrote fewer."""
    with reporting_damage(dataset.store, path), dataset.store.open(path) as stream:
        parquet = open_parquet(stream)
        table = parquet.read(
            [name for name in columns if name in parquet.schema_arrow.names], use_threads=False
        )
    if "split_hash" in table.column_names:  # the pieces of a document that a tail split cut are not compared
        table = table.filter(table["split_hash"].to_numpy() != CUT_HASH)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name == "answer_hashes":
            yield pc.list_parent_indices(column).to_numpy(), pc.list_flatten(column).to_numpy()
        else:
            yield np.arange(len(column)), column.to_numpy()


class _Place(NamedTuple):
    """Where a version stores a picture or clip, as a sample's `media` gives it."""

    file: str
    row_group: int
    row: int


def shared_media(store: Store, manifest: Manifest) -> Iterator[str]:
    """Name each training file that shows a picture or clip of the validation split, by reading the pixels."""
    if not (manifest.sample_files("train") and manifest.sample_files("validation")):
        return
    identities = {
        place: identity for file in manifest.media for place, identity in _identities(store, file.path)
    }
    held: dict[int | str, str] = {}
    for file in manifest.sample_files("validation"):
        for origin, places in _samples(store, file):
            for place in places:
                held.update(dict.fromkeys(identities.get(place, ()), origin))
    for file in manifest.sample_files("train"):
        count, example = 0, ""
        for origin, places in _samples(store, file):
            others = [held[one] for place in places for one in identities.get(place, ()) if one in held]
            if others:
                count += 1
                example = example or f"{origin} and {others[0]}"
        if count:
            yield (
                f"{file.path}: {count:,} of its samples show a picture or clip that is in the validation "
                f"split too, such as {example}"
            )


def _identities(store: Store, path: str) -> Iterator[tuple[_Place, tuple[int, str]]]:
    """A hash of the pixels, and the file's checksum, since one clip may be stored at several sizes."""
    with store.open(path) as stream:
        parquet = open_parquet(stream)
        for number in range(parquet.num_row_groups):
            group = parquet.read_row_group(number, use_threads=False)
            for row, checksum in enumerate(group["checksum"].to_pylist()):
                yield _Place(path, number, row), (pixel_hash(visual_at(group, row)), checksum)


def _samples(store: Store, file: SampleFile) -> Iterator[tuple[str, list[_Place]]]:
    with store.open(file.path) as stream:
        rows = open_parquet(stream).read(["path", "line", "media"], use_threads=False).to_pylist()
    for row in rows:
        yield f"{row['path']}, line {row['line']}", [_Place(**place) for place in row["media"]]
