"""MinHash signatures of 128 bytes, and finding the similar ones among millions."""

import math
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from lmcore.base import stopping
from lmcore.base.arrays import Ragged
from lmcore.cleaning.shingles import ODD, mix, shingles, word_hashes

SHINGLE_WORDS = 3
HASHES = 128
COLUMNS = HASHES // 8  # as uint64, each a band of 8 hashes
MULTIPLIERS = (mix(np.arange(1, HASHES + 1, dtype=np.uint64) * ODD) | np.uint64(1)).astype(np.uint32)
SHINGLES_AT_ONCE = 1 << 16  # within the processor's cache, since each is visited 128 times
PAIRS_AT_ONCE = 1 << 15
NARROW_BANDS_BELOW = 0.8  # bands of 8 would miss too many pairs under this similarity
MOST_ROUNDS = 16
# Among many texts that are a little alike, some look very alike by chance. So an estimate is trusted only if it
# is this many standard errors over the threshold, and the texts themselves decide the rest.
SURE_MARGIN = 3.5

Measure = Callable[[np.ndarray], np.ndarray]  # from (pairs, 2) rows of the table to their exact similarities


def shingles_of(text: pa.LargeStringArray) -> Ragged:
    return shingles(word_hashes(text), SHINGLE_WORDS, whole_if_shorter=True)


def signatures(text: pa.LargeStringArray, text_hashes: np.ndarray) -> np.ndarray:
    """(documents, 128) uint8. One byte of each minimum tells two of them apart 255 times in 256."""
    offsets, values = shingles_of(text)
    wordless = np.flatnonzero(np.diff(offsets) == 0)  # these are like nothing but their own copies
    values = np.insert(values, offsets[wordless], text_hashes[wordless]).astype(np.uint32)
    starts = offsets[:-1] + np.searchsorted(wordless, np.arange(len(text)))
    minima = np.full((HASHES, len(text)), np.iinfo(np.uint32).max, np.uint32)
    for start in range(0, len(values), SHINGLES_AT_ONCE):
        chunk = values[start : start + SHINGLES_AT_ONCE]
        rows = slice(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, start + len(chunk)))
        within = np.maximum(starts[rows] - start, 0)
        for row, multiplier in zip(minima, MULTIPLIERS, strict=True):
            np.minimum(row[rows], np.minimum.reduceat(chunk * multiplier, within), out=row[rows])
    return np.ascontiguousarray((minima * np.uint32(0x9E3779B1) >> 24).astype(np.uint8).T)


def find_near_copies(
    table: np.ndarray, candidates: np.ndarray, similarity: float, measure: Measure
) -> np.ndarray:
    """For each row of `table`, the earlier candidate that it is a near copy of and that stays, or -1.

    `table` is the signatures as (documents, COLUMNS) uint64. A document goes only for one that stays, so a chain
    of small edits cannot take away two texts that are unlike.
    """
    stayed = np.full(len(table), -1, candidates.dtype)
    for _ in range(MOST_ROUNDS):
        like = _earliest_alike(table, candidates, similarity, measure)
        matched = np.flatnonzero(like < len(table)).astype(candidates.dtype)
        certain = like[like[matched]] == len(table)
        stayed[matched[certain]] = like[matched[certain]]
        if certain.all():
            break
        # The rest resemble one that may itself go, so they are compared again with all that are left of their kind.
        candidates = np.union1d(matched[~certain], like[matched[certain]])
    return stayed


def _earliest_alike(
    table: np.ndarray, candidates: np.ndarray, similarity: float, measure: Measure
) -> np.ndarray:
    """len(table) where there is none."""
    like = np.full(len(table), len(table), candidates.dtype)
    needed = HASHES * (similarity + (1 - similarity) / 256)
    sure = needed + SURE_MARGIN * math.sqrt(HASHES * similarity * (1 - similarity))
    doubtful = np.zeros(0, np.int64)  # each pair as one number
    bands = table.view(np.uint32) if similarity < NARROW_BANDS_BELOW else table
    as_bytes = table.view(np.uint8)
    for band in range(bands.shape[1]):
        keys = bands[candidates, band]
        order = candidates[np.argsort(keys, kind="stable")]
        keys.sort()
        opens = np.concatenate([[True], keys[1:] != keys[:-1]])
        del keys
        firsts = np.maximum.accumulate(np.arange(len(opens), dtype=order.dtype) * opens)
        found = [doubtful]
        for start in range(0, len(order), PAIRS_AT_ONCE):
            stopping.check()
            places = start + np.flatnonzero(~opens[start : start + PAIRS_AT_ONCE])
            # With its bucket's first and with its neighbour, which keeps a huge bucket linear.
            for others in (order[firsts[places]], order[places - 1]):
                rows = order[places]
                new = others < like[rows]
                rows, others = rows[new], others[new]
                agreeing = (as_bytes[rows] == as_bytes[others]).sum(1)
                alike, unsure = agreeing > sure, (agreeing >= needed) & (agreeing <= sure)
                like[rows[alike]] = others[alike]
                found.append(rows[unsure].astype(np.int64) * len(table) + others[unsure])
        doubtful = np.unique(np.concatenate(found))
        del order, opens, firsts

    pairs = np.stack(np.divmod(doubtful, len(table)), axis=1)
    pairs = pairs[pairs[:, 1] < like[pairs[:, 0]]]
    if len(pairs):
        rows, others = pairs[measure(pairs) >= similarity].T
        np.minimum.at(like, rows, others)
    return like
