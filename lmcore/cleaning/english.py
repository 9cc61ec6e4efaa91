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
LAST_LATIN = 0x2FF
MAX_NON_LATIN_SHARE = 0.2


class Words(NamedTuple):
    offsets: np.ndarray  # where each document starts in `ids`
    ids: np.ndarray  # one for each word, equal for equal words
    spellings: pa.Array  # by id


def as_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def per_document(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Sum `values` over each document."""
    sums = np.zeros(len(offsets) - 1, np.int64)
    if len(filled := np.flatnonzero(np.diff(offsets))):
        sums[filled] = np.add.reduceat(values, offsets[filled], dtype=np.int64)
    return sums


def flatten_lists(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    offsets = as_numpy(lists.offsets).astype(np.int64)
    return offsets - offsets[0], lists.flatten()


def may_be_english(text: pa.LargeStringArray) -> np.ndarray:
    """Return for each document whether at most a fifth of its characters are in another script than Latin."""
    points = code_points(string_bytes(text).values)
    if points.dtype == np.uint8:
        return np.ones(len(text), bool)
    vietnamese_or_symbol = (points >= 0x1E00) & (points < 0x2E80)
    emoji = (points >= 0x1F000) & (points < 0x20000)
    non_latin = (points > LAST_LATIN) & ~(vietnamese_or_symbol | emoji)
    lengths = as_numpy(pc.utf8_length(text))
    return per_document(non_latin, offsets_of(lengths)) <= MAX_NON_LATIN_SHARE * lengths


def split_words(text: pa.LargeStringArray) -> Words:
    """Split documents into words. Arrow splits at spaces, and the slow pattern sees each distinct chunk once."""
    offsets, chunks = flatten_lists(pc.utf8_split_whitespace(text))
    distinct = chunks.dictionary_encode()
    spellings = distinct.dictionary.to_pylist()
    parts = [[chunk] if chunk.isalpha() else TOKEN.findall(chunk) for chunk in spellings]
    tokens = pa.array(itertools.chain.from_iterable(parts), pa.large_string()).dictionary_encode()
    chunk_words = Ragged(offsets_of([len(part) for part in parts]), as_numpy(tokens.indices))
    chunk_ids = as_numpy(distinct.indices)
    counts = np.diff(chunk_words.offsets)[chunk_ids]
    ends = offsets_of(counts)
    ids = chunk_words.values[
        np.repeat(chunk_words.offsets[chunk_ids] - ends[:-1], counts) + np.arange(ends[-1])
    ]
    return Words(ends[offsets], ids, tokens.dictionary)


def first_reason(failures: dict[str, np.ndarray]) -> np.ndarray:
    """Return for each document the name of the first rule that it fails, or ""."""
    return np.select(list(failures.values()), list(failures), "").astype(object)
