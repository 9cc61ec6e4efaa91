"""MinHash signatures of 128 bytes, and the exact similarity that they estimate."""

import tempfile
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import pyarrow as pa

from lmcore.base import stopping
from lmcore.base.arrays import Ragged, as_array, offsets_of
from lmcore.base.hashing import digest
from lmcore.cleaning.shingles import odd_multipliers, shingles, word_hashes
from lmcore.documents.parts import PartJob, read_part
from lmcore.storage.jobs import JobResult
from lmcore.storage.store import Store, StoredFile

SIGNATURE_VERSION = 2  # raise it when the same documents would give other signatures

SHINGLE_WORDS = 3
HASHES = 128
MULTIPLIERS = odd_multipliers(HASHES).astype(np.uint32)
SHINGLES_PER_CHUNK = 1 << 16  # within the processor's cache, since each is visited 128 times


def shingles_of(text: pa.LargeStringArray) -> Ragged:
    return shingles(word_hashes(text), SHINGLE_WORDS, whole_if_shorter=True)


def signatures(text: pa.LargeStringArray, text_hashes: np.ndarray) -> np.ndarray:
    """Return (documents, 128) uint8. One byte of each minimum tells two of them apart 255 times in 256."""
    offsets, values = shingles_of(text)
    wordless = np.flatnonzero(np.diff(offsets) == 0)  # these are like nothing but their own copies
    values = np.insert(values, offsets[wordless], text_hashes[wordless]).astype(np.uint32)
    starts = offsets[:-1] + np.searchsorted(wordless, np.arange(len(text)))
    minima = np.full((HASHES, len(text)), np.iinfo(np.uint32).max, np.uint32)
    for start in range(0, len(values), SHINGLES_PER_CHUNK):
        chunk = values[start : start + SHINGLES_PER_CHUNK]
        rows = slice(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, start + len(chunk)))
        chunk_starts = np.maximum(starts[rows] - start, 0)
        for row, multiplier in zip(minima, MULTIPLIERS, strict=True):
            np.minimum(row[rows], np.minimum.reduceat(chunk * multiplier, chunk_starts), out=row[rows])
    return np.ascontiguousarray((minima * np.uint32(0x9E3779B1) >> 24).astype(np.uint8).T)


def jaccard(batches: Iterable[pa.LargeStringArray], pairs: np.ndarray) -> np.ndarray:
    """Return the similarity of each of `pairs`, which number the documents of all `batches` from 0.

    Their shingles go to a temporary file, so that each text is read once and memory stays flat.
    """
    with tempfile.TemporaryFile() as file:
        counts = []
        for text in batches:
            offsets, hashes = shingles_of(text)
            for start, end in pairwise(offsets.tolist()):
                distinct = np.unique(hashes[start:end])
                counts.append(len(distinct))
                file.write(distinct.data)
        starts = offsets_of(counts)

        def read(document: int) -> np.ndarray:
            file.seek(8 * int(starts[document]))
            return np.frombuffer(file.read(8 * counts[document]), np.uint64)

        similarities = np.zeros(len(pairs))
        for index, (first, second) in enumerate(pairs):
            stopping.check()
            shared = len(np.intersect1d(read(first), read(second), assume_unique=True))
            similarities[index] = shared / max(1, counts[first] + counts[second] - shared)
        return similarities


class Signatures(JobResult):
    file: StoredFile


class MinHashJob(PartJob[Signatures]):
    name, folder, result_type = "minhash", "clean", Signatures

    @property
    def key(self) -> str:
        return digest("signatures", SIGNATURE_VERSION, self.part.content)

    def run(self, store: Store) -> Signatures:
        with store.create(self.file(".pack")) as file:
            for batch in read_part(store, self.part, ["text", "text_hash"]):
                file.write(signatures(as_array(batch["text"]), batch["text_hash"].to_numpy()).data)
        return Signatures(file=store.describe(self.file(".pack")))
