"""The character vocabulary: a BPE with no merges, whose unknown characters fall back to bytes."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers

from lmcore.base.arrays import Ragged, code_points, offsets_of, string_bytes
from lmcore.tokenizer.settings import END_OF_TEXT, MIN_VOCAB_SIZE, RESERVED_TOKENS
from lmcore.tokenizer.tokenizer import Tokenizer

NUM_CODE_POINTS = 0x110000
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
CHARS_PER_COUNT = 1 << 22  # bincount widens its input to 8 bytes each


def build_char_tokenizer(batches: Iterable[pa.LargeStringArray], vocab_size: int | None) -> Tokenizer:
    """Build a vocabulary of characters, the most frequent first. Ties go to the lower code point."""
    counts = np.zeros(NUM_CODE_POINTS, np.int64)
    for text in batches:
        points = code_points(string_bytes(text).values)
        for start in range(0, len(points), CHARS_PER_COUNT):
            chunk_counts = np.bincount(points[start : start + CHARS_PER_COUNT])
            counts[: len(chunk_counts)] += chunk_counts
    ranked = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    if vocab_size:
        ranked = ranked[: vocab_size - MIN_VOCAB_SIZE]
    return char_tokenizer([chr(point) for point in ranked])


def char_tokenizer(tokens: Sequence[str]) -> Tokenizer:
    """Return a tokenizer that numbers `tokens` in order, then the reserved and byte tokens that they lack."""
    vocab = {token: i for i, token in enumerate(dict.fromkeys([*tokens, *RESERVED_TOKENS, *BYTE_TOKENS]))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(list(RESERVED_TOKENS))
    return Tokenizer(backend, END_OF_TEXT)


class CharTable:
    """Encodes by looking up each character, ten times as fast as a BPE engine does."""

    def __init__(self, vocab: dict[str, int]) -> None:
        self.by_point = np.full(NUM_CODE_POINTS, -1, np.int32)
        for token, index in vocab.items():
            if len(token) == 1:
                self.by_point[ord(token)] = index
        self.by_byte = np.array([vocab[token] for token in BYTE_TOKENS], np.int32)

    @staticmethod
    def supports(spec: dict[str, Any]) -> bool:
        """Return whether this tokenizer.json does no more than look up characters."""
        model = spec["model"]
        bpe_options = ("merges", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")
        return (
            bool(model["type"] == "BPE" and model["byte_fallback"])
            and not any([spec["normalizer"], spec["pre_tokenizer"], *(model[key] for key in bpe_options)])
            and all(token["special"] for token in spec["added_tokens"])
            and all(token in model["vocab"] for token in BYTE_TOKENS)
        )

    def encode(self, text: pa.LargeStringArray) -> Ragged:
        byte_offsets, utf8 = string_bytes(text)
        ids = self.by_point[code_points(utf8)]
        if ids.min(initial=0) >= 0:
            return Ragged(offsets_of(pc.utf8_length(text).to_numpy()), ids)
        # A known character keeps one id, at its first byte. An unknown one keeps an id at every byte.
        is_first_byte = (utf8 & 0xC0) != 0x80
        char_ids = ids[np.cumsum(is_first_byte, dtype=np.int32) - 1]
        keep = is_first_byte | (char_ids < 0)
        values = np.where(char_ids < 0, self.by_byte[utf8], char_ids)[keep]
        kept_before = np.concatenate([np.zeros(1, np.int32), np.cumsum(keep, dtype=np.int32)])
        return Ragged(kept_before[byte_offsets].astype(np.int64), values)
