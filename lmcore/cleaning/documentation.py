"""Rules for documentation in any language. Unlike Gopher's and C4's, they keep lists, tables and code."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.cleaning.english import as_numpy, first_reason

MIN_BODY_BYTES = 60  # of letters and digits. Counting bytes asks fewer characters of Chinese
MAX_NOTICE_BYTES = 150
MAX_LINK_SHARE = 0.8
MAX_GARBLED_SHARE = 0.05
# Front matter, headings and comments.
NOT_BODY = r"\A---\n(?s:.*?)\n---\n|(?m:^#{1,6} .*$)|(?m:^.+\n(===+|---+)$)|<!--(?s:.*?)-->"
LINK = r"!?\[[^\]\n]*\]\([^)\n]*\)|(?m:^\[[^\]\n]*\]: .*$)|https?://\S+"
NOTICE = (
    r"(?i)\b(page|document|content|section|file) (has (been )?moved|(was )?not found|is under construction)"
    r"|\bredirecting\b|\b404 not found\b|\blorem ipsum\b|\bcoming soon\b"
)
# What a wrong encoding or a PDF's missing table of characters leaves.
GARBLED = r"[\x{FFFD}\x{E000}-\x{F8FF}\x00-\x08\x{80}-\x{9F}]|\(cid:\d+\)|[ÃÂ][\x{80}-\x{BF}]|â€."


def judge(text: pa.LargeStringArray) -> np.ndarray:
    """Return each document's reason to be dropped, or ""."""

    def without(texts: pa.Array, pattern: str) -> pa.Array:
        return pc.replace_substring_regex(texts, pattern, "")

    def size(texts: pa.Array) -> np.ndarray:
        return as_numpy(pc.binary_length(without(texts, r"[^\pL\pM\pN]+")))

    body = without(text, NOT_BODY)
    body_size = size(body)
    readable = as_numpy(pc.utf8_length(without(text, GARBLED))) / as_numpy(pc.utf8_length(text))
    return first_reason(
        {
            "docs_garbled": 1 - readable > MAX_GARBLED_SHARE,
            "docs_notice": (body_size < MAX_NOTICE_BYTES) & as_numpy(pc.match_substring_regex(text, NOTICE)),
            "docs_stub": body_size < MIN_BODY_BYTES,
            "docs_links": size(without(body, LINK)) < (1 - MAX_LINK_SHARE) * body_size,
        }
    )
