"""Hashes of a text's runs of words, without letter case or punctuation.

In scripts written without spaces, each character counts as a word.
"""

import functools
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import Ragged, code_points, offsets_of, string_bytes

SEPARATOR, IN_WORD, WHOLE_WORD = 0, 1, 2  # the kinds of character
# Thai and Lao, Tibetan and Myanmar, Khmer, kana, Han.
WITHOUT_SPACES = [
    (0xE00, 0x109F),
    (0x1780, 0x17FF),
    (0x3040, 0x30FF),
    (0x3400, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x3FFFF),
]
LAST_CLASSIFIED = 0x40000  # beyond this there are no letters
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # the usual odd multiplier of 64-bit hashes


def mix(values: np.ndarray) -> np.ndarray:
    """Spread each of the 64 bits over all of them, with SplitMix64's finalizer."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def odd_multipliers(count: int) -> np.ndarray:
    return mix(np.arange(1, count + 1, dtype=np.uint64) * GOLDEN_RATIO) | np.uint64(1)


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """Return two tables by code point: its kind, and a hash of it in lower case."""
    points = np.arange(LAST_CLASSIFIED + 1, dtype="<u4")
    points[0xD800:0xE000] = 0
    characters = pa.array(list(points.tobytes().decode("utf-32-le")), pa.large_string())
    is_letter = pc.match_substring_regex(characters, r"[\pL\pN\pM]")
    kinds = is_letter.to_numpy(zero_copy_only=False).astype(np.uint8)
    for first, last in WITHOUT_SPACES:
        script = kinds[first : last + 1]
        script[script == IN_WORD] = WHOLE_WORD
    lower = code_points(string_bytes(pc.utf8_lower(characters)).values)
    return kinds, mix(lower.astype(np.uint64) + GOLDEN_RATIO)


def word_hashes(text: pa.LargeStringArray) -> Ragged:
    kind_of, hash_of = _tables()
    points = code_points(string_bytes(text).values)
    if points.dtype != np.uint8:
        points = np.minimum(points, LAST_CLASSIFIED)
    bounds = offsets_of(pc.utf8_length(text).to_numpy())
    kinds = kind_of[points]
    continues = np.zeros(len(points) + 1, bool)
    continues[1:-1] = (kinds[1:] == IN_WORD) & (kinds[:-1] == IN_WORD)
    continues[bounds] = False
    in_word = kinds != SEPARATOR
    starts = np.flatnonzero(in_word & ~continues[:-1])
    if not len(starts):
        return Ragged(np.zeros(len(bounds), np.int64), np.zeros(0, np.uint64))
    # The sum over a word's characters, each weighted by its place. The weights are random, because with
    # regular ones, such as 1, 3, 5 and 7, the words 1221 and 2112 would have the same sum.
    letters = hash_of[points[in_word]]
    firsts = np.flatnonzero(~continues[:-1][in_word])
    positions = np.arange(len(letters), dtype=np.uint32)
    positions -= np.repeat(firsts.astype(np.uint32), np.diff(firsts, append=len(letters)))
    letters *= odd_multipliers(int(positions.max()) + 1)[positions]
    return Ragged(np.searchsorted(starts, bounds), mix(np.add.reduceat(letters, firsts)))


def shingles(words: Ragged, size: int, whole_if_shorter: bool = False) -> Ragged:
    """Return a hash for each run of `size` words within a document."""
    return next(shingles_of_sizes(words, [size], whole_if_shorter))


def shingles_of_sizes(
    words: Ragged, sizes: Collection[int], whole_if_shorter: bool = False
) -> Iterator[Ragged]:
    """Yield `shingles` for each size, smallest first. Each builds on the one before."""
    offsets, values = words
    counts = np.diff(offsets)
    words_left = np.repeat(offsets[1:], counts) - np.arange(len(values))  # to the document's end
    hashes = values
    for size in range(1, max(sizes) + 1):
        if size > 1:
            following = np.zeros_like(values)
            following[: 1 - size] = values[size - 1 :]
            following[words_left < size] = 0
            hashes = hashes * GOLDEN_RATIO + following
        if size in sizes:
            keep = words_left >= size
            if whole_if_shorter:
                keep[offsets[:-1][counts > 0]] = True
            yield Ragged(offsets_of(keep)[offsets], mix(hashes[keep]))
