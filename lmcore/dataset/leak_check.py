"""Checking that a version trains on nothing that it holds out, across its sources and kinds."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow.compute as pc

from lmcore.base.arrays import open_parquet
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.hashes import read_columns
from lmcore.dataset.manifest import Manifest, SampleFile, ShardFile
from lmcore.documents.splits import CUT_HASH
from lmcore.storage.store import Store
from lmcore.vision.media import pixel_hash, visual_at

DOCUMENT_HASHES = ("text_hash", "split_hash")

Shards = Sequence[ShardFile]
Location = tuple[str, int, int]  # of a stored picture or clip: file, row group and row
Identity = int | str  # a hash of its pixels, or the checksum of its file


def check_splits(dataset: Dataset) -> Iterator[str]:
    """Yield a problem for each training file that has a held-out text, picture or clip."""
    manifest = dataset.manifest
    yield from _find_shared_media(dataset.store, manifest)
    texts: Shards = manifest.source_files()
    documents = _held_out_hashes(dataset, texts, DOCUMENT_HASHES)
    answers = _held_out_hashes(dataset, manifest.samples, ["answer_hashes"])
    samples = _held_out_hashes(dataset, manifest.samples, ["media_hash"])
    yield from _find_leaks(np.union1d(documents, answers), dataset, texts, DOCUMENT_HASHES)
    # Two pictures may well have one answer, so answers are compared with documents alone.
    held_out = np.union1d(documents, samples)
    yield from _find_leaks(held_out, dataset, manifest.samples, ["answer_hashes", "media_hash"])


def _held_out_hashes(dataset: Dataset, files: Shards, columns: Sequence[str]) -> np.ndarray:
    arrays = [np.zeros(0, np.uint64)]
    for file in files:
        if file.split == "validation":
            arrays += [hashes for _, hashes in _read_hashes(dataset, file, columns)]
    return np.concatenate(arrays)


def _find_leaks(
    held_out: np.ndarray, dataset: Dataset, files: Shards, columns: Sequence[str]
) -> Iterator[str]:
    """Yield a problem for each training file with a hash that is in `held_out`, which is sorted."""
    for file in files:
        if file.split == "train" and len(held_out):
            shared = set()
            for rows, hashes in _read_hashes(dataset, file, columns):
                nearest = held_out[np.searchsorted(held_out, hashes).clip(max=len(held_out) - 1)]
                shared.update(rows[nearest == hashes].tolist())
            if shared:
                yield f"{file.path}: {len(shared):,} of its rows are in the validation split too"


def _read_hashes(
    dataset: Dataset, file: ShardFile, columns: Sequence[str]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows and hashes of each column that the file has. An older release wrote fewer."""
    table = read_columns(dataset.store, file, columns)
    if "split_hash" in table.column_names:  # the pieces of a document that a tail split cut are not compared
        table = table.filter(table["split_hash"].to_numpy() != CUT_HASH)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name == "answer_hashes":
            yield pc.list_parent_indices(column).to_numpy(), pc.list_flatten(column).to_numpy()
        else:
            yield np.arange(len(column)), column.to_numpy()


def _find_shared_media(store: Store, manifest: Manifest) -> Iterator[str]:
    """Name each training file that shows a picture or clip of the validation split, by reading the pixels."""
    if not (manifest.sample_files("train") and manifest.sample_files("validation")):
        return
    identities = dict(chain.from_iterable(_identities(store, file.path) for file in manifest.media))
    held_out: dict[Identity, str] = {}  # by identity, a sample that shows it
    for file in manifest.sample_files("validation"):
        for origin, shown in _sample_media(store, file, identities):
            held_out.update(dict.fromkeys(shown, origin))
    for file in manifest.sample_files("train"):
        count, example = 0, ""
        for origin, shown in _sample_media(store, file, identities):
            if others := [held_out[identity] for identity in shown if identity in held_out]:
                count += 1
                example = example or f"{origin} and {others[0]}"
        if count:
            yield (
                f"{file.path}: {count:,} of its samples show a picture or clip that is in the validation "
                f"split too, such as {example}"
            )


def _identities(store: Store, path: str) -> Iterator[tuple[Location, list[Identity]]]:
    """Yield both identities of each picture or clip, since one clip may be stored at several sizes."""
    with store.open(path) as stream:
        parquet = open_parquet(stream)
        for number in range(parquet.num_row_groups):
            group = parquet.read_row_group(number, use_threads=False)
            for row, checksum in enumerate(group["checksum"].to_pylist()):
                yield (path, number, row), [pixel_hash(visual_at(group, row)), checksum]


def _sample_media(
    store: Store, file: SampleFile, identities: dict[Location, list[Identity]]
) -> Iterator[tuple[str, list[Identity]]]:
    """Yield where each sample came from, and the identities of its pictures and clips."""
    with store.open(file.path) as stream:
        rows = open_parquet(stream).read(["path", "line", "media"], use_threads=False).to_pylist()
    for row in rows:
        shown = []
        for media in row["media"]:
            shown += identities.get((media["file"], media["row_group"], media["row"]), [])
        yield f"{row['path']}, line {row['line']}", shown
