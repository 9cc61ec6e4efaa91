"""Rules for source code, after those of The Stack (Kocetkov et al., 2022) and StarCoder (Li et al., 2023)."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import as_array
from lmcore.cleaning.english import as_numpy, first_reason, flatten_lists, per_document
from lmcore.sources.kinds import CODE_SUFFIXES, suffix_of

MAX_LINE_CHARS, MAX_MEAN_LINE_CHARS = 1000, 100
MIN_ALPHANUMERIC_SHARE = 0.25
MAX_DATA_SHARE = 0.5
MIN_SYMBOL_SHARE, SAMPLE_CHARS = 0.03, 4000
GENERATED = (  # in its first ten lines
    r"(?i)^(.*\n){0,9}(.*(@generated|generated.*do not (edit|modify)|do not (edit|modify).*generated"
    r"|this (file|code|module) (is|was|has been) (auto-?|automatically )generated)|\W*(auto-?|automatically )generated)"
)
# Base64, or a long list of numbers.
DATA = r"[A-Za-z0-9+/=]{64,}|(?:(?:0x[0-9a-fA-F]+|-?[\d.]+)(?:,\s*|\s+)){16,}|(?:\\x[0-9a-fA-F]{2}){16,}"


def is_code(documents: pa.Table) -> np.ndarray:
    """Tell a file by its suffix, and a record by how many of its characters are code's punctuation."""
    paths = as_array(documents["path"]).dictionary_encode()
    by_suffix = np.array([suffix_of(path) in CODE_SUFFIXES for path in paths.dictionary.to_pylist()])[
        paths.indices
    ]
    starts = pc.utf8_slice_codeunits(as_array(documents["text"]), 0, SAMPLE_CHARS)
    symbols = as_numpy(pc.count_substring_regex(starts, r"[{}();=_<>\[\]]"))
    by_symbols = (symbols > MIN_SYMBOL_SHARE * as_numpy(pc.utf8_length(starts))) & (symbols > 2)
    return np.where(documents["is_file"].to_numpy(), by_suffix, by_symbols)


def judge(text: pa.LargeStringArray) -> np.ndarray:
    """Return each file's reason to be dropped, or ""."""
    chars = as_numpy(pc.utf8_length(text))

    def share(pattern: str) -> np.ndarray:
        return 1 - as_numpy(pc.utf8_length(pc.replace_substring_regex(text, pattern, ""))) / chars

    offsets, lines = flatten_lists(pc.split_pattern(text, "\n"))
    has_a_long_line = per_document(as_numpy(pc.utf8_length(lines)) > MAX_LINE_CHARS, offsets) > 0
    return first_reason(
        {
            "code_generated": as_numpy(pc.match_substring_regex(text, GENERATED)),
            "code_data": share(DATA) > MAX_DATA_SHARE,
            "code_long_lines": has_a_long_line | (chars > MAX_MEAN_LINE_CHARS * np.diff(offsets)),
            "code_few_letters": 1 - share(r"[^\pL\pN]+") < MIN_ALPHANUMERIC_SHARE,
        }
    )
