"""English text as the Gopher and C4 rules see it: words, lines, and sums over each document."""

import itertools
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import Ragged, code_points, offsets_of, string_bytes

ABBREVIATIONS = "Mr|Mrs|Ms|Dr|St|Prof|Inc|Co|Corp|Ltd|Jr|Rev|Sen|Rep|Gen|Gov|vs|Jan|Feb|Aug|Sept|Oct|Nov|Dec"
CLITIC = r"['’](?:[sSmd]|re|ve|ll)\b"
# The rules' thresholds were set on words split from their punctuation, so that is done here too.
TOKEN = re.compile(
    rf"""(?:https?://|www\.)\S*[\w/] | \w[\w.+-]{{0,64}}@[\w.-]*\w | (?:[A-Za-z]\.){{2,}}+(?!\w)
    | (?:{ABBREVIATIONS}|[A-Z])\.(?![\w.]) | \w{{1,8}}(?=n['’]t\b) | n['’]t\b | {CLITIC}
    | \d+(?:[.,:/]\d+)+\w* | \w+(?:(?!{CLITIC})(?:[&'’]|\.(?=[a-z\d]))\w+)* | \.{{2,}} | -{{2,}} | \S""",
    re.VERBOSE,
)
LAST_LATIN, MOST_OTHER_SCRIPT = 0x2FF, 0.2


class Words(NamedTuple):
    offsets: np.ndarray  # of each document
    ids: np.ndarray
    spellings: pa.Array  # by id


def as_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def per_document(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    sums, filled = np.zeros(len(offsets) - 1, np.int64), np.flatnonzero(np.diff(offsets))
    if len(filled):
        sums[filled] = np.add.reduceat(values, offsets[filled], dtype=np.int64)
    return sums


def pieces(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    offsets = as_numpy(lists.offsets).astype(np.int64)
    return offsets - offsets[0], lists.flatten()


def may_be_english(text: pa.LargeStringArray) -> np.ndarray:
    """False where over a fifth of the characters are in another script than Latin."""
    points = code_points(string_bytes(text).values)
    if points.dtype == np.uint8:
        return np.ones(len(text), bool)
    # Between these are Vietnamese, punctuation and symbols; past them, emoji.
    other = (
        (points > LAST_LATIN)
        & ((points < 0x1E00) | (points >= 0x2E80))
        & ((points < 0x1F000) | (points >= 0x20000))
    )
    lengths = as_numpy(pc.utf8_length(text))
    return per_document(other, offsets_of(lengths)) <= MOST_OTHER_SCRIPT * lengths


def split_words(text: pa.LargeStringArray) -> Words:
    """Arrow splits at spaces, and only each distinct piece is then split further."""
    offsets, chunks = pieces(pc.utf8_split_whitespace(text))
    distinct = chunks.dictionary_encode()
    parts = [
        [chunk] if chunk.isalpha() else TOKEN.findall(chunk) for chunk in distinct.dictionary.to_pylist()
    ]
    tokens = pa.array(itertools.chain.from_iterable(parts), pa.large_string()).dictionary_encode()
    within = Ragged(offsets_of([len(part) for part in parts]), as_numpy(tokens.indices))
    which = as_numpy(distinct.indices)
    counts = np.diff(within.offsets)[which]
    ends = offsets_of(counts)
    ids = within.values[np.repeat(within.offsets[which] - ends[:-1], counts) + np.arange(ends[-1])]
    return Words(ends[offsets], ids, tokens.dictionary)


def first_reason(tests: dict[str, np.ndarray]) -> np.ndarray:
    """For each document, the name of the first test that it fails, or ""."""
    return np.select(list(tests.values()), list(tests), "").astype(object)
