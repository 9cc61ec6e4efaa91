"""MinHash signatures of 128 bytes, and finding the similar ones among millions."""

import math
import tempfile
from collections.abc import Callable, Iterable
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
COLUMNS = HASHES // 8  # as uint64, each a band of 8 hashes
MULTIPLIERS = odd_multipliers(HASHES).astype(np.uint32)
SHINGLES_PER_CHUNK = 1 << 16  # within the processor's cache, since each is visited 128 times
PAIRS_PER_CHUNK = 1 << 15
NARROW_BANDS_BELOW = 0.8  # bands of 8 would miss too many pairs under this similarity
MAX_ROUNDS = 16
# Among many texts that are a little alike, some look very alike by chance. So an estimate is trusted only if it
# is this many standard errors over the threshold, and the texts themselves decide the rest.
SURE_MARGIN = 3.5

Measure = Callable[[np.ndarray], np.ndarray]  # from (pairs, 2) rows of the table to their exact similarities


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


def find_near_copies(
    table: np.ndarray, candidates: np.ndarray, similarity: float, measure: Measure
) -> np.ndarray:
    """Return for each row of `table` the earlier, kept candidate that it is a near copy of, or -1.

    `table` is the signatures as (documents, COLUMNS) uint64. Only a kept document can be an original, so a
    chain of small edits cannot remove two texts that are unlike.
    """
    originals = np.full(len(table), -1, candidates.dtype)
    for _ in range(MAX_ROUNDS):
        earliest = _earliest_similar(table, candidates, similarity, measure)
        matched = np.flatnonzero(earliest < len(table)).astype(candidates.dtype)
        certain = earliest[earliest[matched]] == len(table)
        originals[matched[certain]] = earliest[matched[certain]]
        if certain.all():
            break
        # The rest resemble one that may itself go, so they are compared again with all that are left of their kind.
        candidates = np.union1d(matched[~certain], earliest[matched[certain]])
    return originals


def _earliest_similar(
    table: np.ndarray, candidates: np.ndarray, similarity: float, measure: Measure
) -> np.ndarray:
    """Return for each row the earliest similar candidate before it, or len(table) if there is none."""
    earliest = np.full(len(table), len(table), candidates.dtype)
    min_agreeing = HASHES * (similarity + (1 - similarity) / 256)
    sure_agreeing = min_agreeing + SURE_MARGIN * math.sqrt(HASHES * similarity * (1 - similarity))
    unsure_pairs = np.zeros(0, np.int64)  # each pair as one number
    bands = table.view(np.uint32) if similarity < NARROW_BANDS_BELOW else table
    as_bytes = table.view(np.uint8)
    for band in range(bands.shape[1]):
        keys = bands[candidates, band]
        order = candidates[np.argsort(keys, kind="stable")]
        keys.sort()
        opens_bucket = np.concatenate([[True], keys[1:] != keys[:-1]])
        del keys
        bucket_starts = np.arange(len(order), dtype=order.dtype)
        bucket_starts[~opens_bucket] = 0
        np.maximum.accumulate(bucket_starts, out=bucket_starts)
        new_unsure = [unsure_pairs]
        for start in range(0, len(order), PAIRS_PER_CHUNK):
            stopping.check()
            positions = start + np.flatnonzero(~opens_bucket[start : start + PAIRS_PER_CHUNK])
            # A row is compared only with its bucket's first and its neighbour, so a huge bucket takes linear time.
            for others in (order[bucket_starts[positions]], order[positions - 1]):
                rows = order[positions]
                new = others < earliest[rows]
                rows, others = rows[new], others[new]
                agreeing = (as_bytes[rows] == as_bytes[others]).sum(1)
                similar = agreeing > sure_agreeing
                unsure = (agreeing >= min_agreeing) & ~similar
                earliest[rows[similar]] = others[similar]
                new_unsure.append(rows[unsure].astype(np.int64) * len(table) + others[unsure])
        unsure_pairs = np.unique(np.concatenate(new_unsure))
        del order, opens_bucket, bucket_starts

    pairs = np.stack(np.divmod(unsure_pairs, len(table)), axis=1)
    pairs = pairs[pairs[:, 1] < earliest[pairs[:, 0]]]
    if len(pairs):
        rows, others = pairs[measure(pairs) >= similarity].T
        np.minimum.at(earliest, rows, others)
    return earliest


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
