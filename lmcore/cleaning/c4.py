"""The rules of C4 (Raffel et al., 2020, arXiv:1910.10683, section 2.2), without its list of bad words."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import offsets_of
from lmcore.cleaning.english import ABBREVIATIONS, as_numpy, first_reason, flatten_lists, per_document

CITATION = r"\[(\d*|edit|citation needed)\]"
SENTENCE_BREAK = r"([^.]\.|[?!])\pP*([\s\pZ]+\pP*[^\s\pP]|\p{Lu}\p{Ll})"
POLICY = "terms of use|privacy policy|cookie policy|uses? cookies|use of cookies"
MIN_WORDS_PER_LINE = 3
MAX_WORD_CHARS = 1000
MIN_SENTENCES = 5


def clean(text: pa.LargeStringArray) -> tuple[np.ndarray, pa.LargeStringArray]:
    """Return each document's reason to be dropped, or "", and its text with only the lines that read as prose."""
    offsets, lines = flatten_lists(pc.split_pattern_regex(text, r"[\n\r\v\f\x{85}\x{2028}\x{2029}]"))
    lines = pc.utf8_trim_whitespace(lines)
    word_offsets, words = flatten_lists(pc.utf8_split_whitespace(lines))
    overlong = per_document(as_numpy(pc.utf8_length(words)) > MAX_WORD_CHARS, word_offsets) > 0
    lines = pc.replace_substring_regex(lines, CITATION, "")

    def has(pattern: str) -> np.ndarray:
        return as_numpy(pc.match_substring_regex(lines, pattern, ignore_case=True))

    def count(pattern: str) -> np.ndarray:
        return as_numpy(pc.count_substring_regex(lines, pattern))

    prose = has("[.?!\"']$") & ~has(r"\.\.\.$") & (np.diff(word_offsets) >= MIN_WORDS_PER_LINE) & ~overlong
    readable = prose & ~has("javascript")
    kept = readable & ~has(POLICY)
    breaks = count(SENTENCE_BREAK) - count(rf"\b({ABBREVIATIONS}|[A-Za-z])\.\s+\S")
    sentences = np.where(kept, 1 + breaks.clip(0), 0)
    reasons = first_reason(
        {
            "c4_lorem_ipsum": per_document(prose & has("lorem ipsum"), offsets) > 0,
            "c4_curly_bracket": per_document(readable & has(r"\{"), offsets) > 0,
            "c4_few_sentences": per_document(sentences, offsets) < MIN_SENTENCES,
        }
    )
    remaining = pa.LargeListArray.from_arrays(offsets_of(kept)[offsets], lines.filter(kept))
    return reasons, pc.utf8_trim_whitespace(pc.binary_join(remaining, pa.scalar("\n", pa.large_string())))
