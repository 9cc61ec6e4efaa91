"""The exact similarity of pairs of documents, for those that their signatures leave in doubt."""

import tempfile
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import pyarrow as pa

from lmcore.base import stopping
from lmcore.base.arrays import offsets_of
from lmcore.cleaning.minhash import shingles_of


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
