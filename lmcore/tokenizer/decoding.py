"""From many documents' ids back to their text, and knowing for which documents that is exact."""

import json
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import Ragged, code_points, max_bytes, offsets_of, string_bytes, strings_of
from lmcore.tokenizer.bpe import byte_alphabet
from lmcore.tokenizer.chars import BYTE_TOKENS, CharTable
from lmcore.tokenizer.tokenizer import Tokenizer

SENTENCEPIECE_SPACE = "\u2581"


class DocumentDecoder:
    """Undoes DocumentEncoder by joining the bytes of each id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.spec = tokenizer, tokenizer.plain_spec

    def decode(self, ids: Ragged) -> pa.LargeBinaryArray:
        offsets, data = string_bytes(self._spellings.take(ids.values))
        ends = offsets[ids.offsets[1:] - 1]  # before end-of-text
        starts = offsets[ids.offsets[:-1] + len(self.tokenizer.begin_ids)] + self._prefix_bytes
        # Every other piece is a document, and the rest lie between them.
        bounds = np.append(np.stack([np.minimum(starts, ends), ends], 1), len(data))
        return strings_of(Ragged(bounds, data), pa.large_binary()).take(np.arange(0, len(bounds) - 1, 2))

    def is_exact(self, text: pa.LargeStringArray, ids: Ragged) -> np.ndarray:
        """Return which documents `decode` gives back to the byte. Only those that might differ are decoded."""
        exact = np.ones(len(text), bool)
        doubtful = np.arange(len(text))
        if self._keeps_every_byte:
            doubtful = np.flatnonzero(max_bytes(text) >= 0x80) if self.spec["normalizer"] else doubtful[:0]
        if len(doubtful):
            rows = pa.LargeListArray.from_arrays(*ids).take(doubtful)
            decoded = self.decode(Ragged(rows.offsets.to_numpy(), rows.values.to_numpy()))
            original = text.take(doubtful).view(pa.large_binary())
            exact[doubtful] = pc.equal(decoded, original).to_numpy(zero_copy_only=False)
        return exact

    @cached_property
    def _keeps_every_byte(self) -> bool:
        """Whether the tokenizer's steps drop, add and change nothing, but for NFC."""
        spec, model = self.spec, self.spec["model"]
        if CharTable.supports(spec):
            return True
        if (
            model["type"] != "BPE"
            or not self._is_byte_level
            or spec["normalizer"] not in (None, {"type": "NFC"})
        ):
            return False
        if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            return False
        steps = spec["pre_tokenizer"].get("pretokenizers", [spec["pre_tokenizer"]])
        return (
            all(map(_only_splits, steps))
            and model["vocab"].keys() >= set(byte_alphabet())
            and all(map(self._stands_for_itself, self._added_tokens))
        )

    def _stands_for_itself(self, token: dict[str, Any]) -> bool:
        # In a byte-level vocabulary, a letter such as é also stands for one byte.
        is_ambiguous = not token["content"].isascii() and token["content"] in self.spec["model"]["vocab"]
        return not (token["lstrip"] or token["rstrip"] or is_ambiguous)

    @cached_property
    def _added_tokens(self) -> list[dict[str, Any]]:
        return [token for token in self.spec["added_tokens"] if not token["special"]]

    @cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in json.dumps(self.spec["pre_tokenizer"])

    @cached_property
    def _spellings(self) -> pa.LargeBinaryArray:
        """The bytes of each id."""
        tokens = [""] * self.tokenizer.vocab_size
        for token, id in self.tokenizer.vocab.items():
            tokens[id] = token
        spellings = _from_byte_alphabet(tokens) if self._is_byte_level else self._from_pieces(tokens)
        for added in self._added_tokens:
            spellings[added["id"]] = added["content"].encode()
        return pa.array(spellings, pa.large_binary())

    def _from_pieces(self, tokens: list[str]) -> list[bytes]:
        steps = json.dumps([self.spec["normalizer"], self.spec["pre_tokenizer"]], ensure_ascii=False)
        space = SENTENCEPIECE_SPACE if SENTENCEPIECE_SPACE in steps else " "
        as_byte = {token: bytes([byte]) for byte, token in enumerate(BYTE_TOKENS)}
        return [as_byte.get(token) or token.replace(space, " ").encode() for token in tokens]

    @cached_property
    def _prefix_bytes(self) -> int:
        """The size of what the tokenizer puts before a text, as SentencePiece does a space."""
        ids = self.tokenizer.backend.encode("a", add_special_tokens=False).ids
        return max(0, sum(len(self._spellings[id].as_py()) for id in ids) - 1)


def _only_splits(step: dict[str, Any]) -> bool:
    if step["type"] == "ByteLevel":
        return not step["add_prefix_space"]
    return step["type"] == "Digits" or (step["type"] == "Split" and step["behavior"] != "Removed")


def _from_byte_alphabet(tokens: list[str]) -> list[bytes]:
    points = [ord(character) for character in byte_alphabet()]
    byte_of = np.zeros(max(points) + 1, np.uint8)
    byte_of[points] = np.arange(256)
    characters = code_points(np.frombuffer("".join(tokens).encode(), np.uint8))
    joined = Ragged(offsets_of(list(map(len, tokens))), byte_of.take(characters, mode="clip"))
    return strings_of(joined, pa.large_binary()).to_pylist()
