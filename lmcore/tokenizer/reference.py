"""Bulk encoding with `tokenizers`, which is slow but defines the right ids."""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import tokenizers

from lmcore.base import stopping
from lmcore.base.arrays import Ragged, offsets_of

PIECE_CHARS = 1 << 18  # tokenizers needs over 100 bytes of memory for each character of one text
CONTEXT_CHARS = 256
WORD_END = re.compile(r"(?<=\w)[ \n，。]")

Encode = Callable[[pa.LargeStringArray], Ragged]  # an engine: from documents to their ids


class ReferenceEngine:
    def __init__(self, plain: tokenizers.Tokenizer) -> None:
        self.plain = plain

    def encode(self, text: pa.LargeStringArray) -> Ragged:
        rows: list[list[np.ndarray]] = [[] for _ in range(len(text))]
        pending: list[tuple[int, str]] = []
        chars = 0

        def flush() -> None:
            stopping.check()
            for (row, _), ids in zip(pending, self._ids([piece for _, piece in pending]), strict=True):
                rows[row].append(np.array(ids, np.uint32))
            pending.clear()

        for row, document in enumerate(text.to_pylist()):
            for piece in self._pieces(document):
                pending.append((row, piece))
                chars += len(piece)
                if chars >= 2 * PIECE_CHARS:
                    chars = 0
                    flush()
        flush()
        values = np.concatenate([np.zeros(0, np.uint32), *itertools.chain.from_iterable(rows)])
        return Ragged(offsets_of([sum(map(len, pieces)) for pieces in rows]), values)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.plain.encode_batch_fast(texts, add_special_tokens=False)]

    def _pieces(self, document: str) -> Iterator[str]:
        """Cut a long document at the ends of words, where that changes no id."""
        start, search_from = 0, PIECE_CHARS
        while search_from < len(document) - CONTEXT_CHARS:
            matches = WORD_END.finditer(document, search_from, search_from + PIECE_CHARS)
            word_ends = (match.start() for match in itertools.islice(matches, 20))
            cut = next((end for end in word_ends if self._can_cut(document, end)), 0)
            if cut:
                yield document[start:cut]
                start = cut
            search_from = (cut or search_from) + PIECE_CHARS
        yield document[start:]

    def _can_cut(self, document: str, cut: int) -> bool:
        left, right = document[cut - CONTEXT_CHARS : cut], document[cut : cut + CONTEXT_CHARS]
        joined = self.plain.encode(left + right, add_special_tokens=False)
        left_ids, right_ids = self._ids([left, right])
        # Models never look across the words that text is first split into, so such a boundary is safe.
        words, count = joined.word_ids, len(left_ids)
        between_words = 0 < count < len(words) and words[count - 1] != words[count]
        return between_words and joined.ids == left_ids + right_ids
