"""Bulk encoding with gigatoken, kept to the tokenizers and documents on which it equals the reference."""

import json
import string
import unicodedata
from itertools import compress
from queue import Empty, SimpleQueue
from typing import Any

import awkward as ak
import gigatoken
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers

from lmcore.base.arrays import Ragged, max_bytes, string_bytes
from lmcore.tokenizer.bpe import byte_alphabet
from lmcore.tokenizer.reference import Encode

# Letters and digits that are new in Unicode 17. gigatoken knows them and tokenizers does not, so the two
# split text around them differently.
NEWER_LETTERS = (
    r"[\x{88f}\x{c5c}\x{cdc}\x{a7ce}\x{a7cf}\x{a7d2}\x{a7d4}\x{a7f1}\x{10940}-\x{10959}\x{10ec5}-\x{10ec7}"
    r"\x{11db0}-\x{11de9}\x{16ea0}-\x{16ed3}\x{16ff2}-\x{16ff6}\x{187f8}-\x{187ff}\x{18d09}-\x{18d1e}"
    r"\x{18d80}-\x{18df2}\x{1e6c0}-\x{1e6ff}\x{2b73a}-\x{2b73f}\x{2cea2}-\x{2cead}\x{323b0}-\x{33479}]"
)

# Numerals other than 0 to 9, and characters that are too new for Arrow to tell from them.
OTHER_NUMERALS = r"[^0-9\p{L}\p{M}\p{P}\p{S}\p{Z}\p{Cc}\p{Cf}]"
SINGLE_DIGITS = {"type": "Digits", "individual_digits": True}


class FastEngine:
    """Encodes with gigatoken. Making one raises ValueError for a tokenizer that it cannot run."""

    def __init__(self, spec: dict[str, Any]) -> None:
        """`spec` is a tokenizer.json whose special tokens no text can spell."""
        normalizer = spec["normalizer"]
        self.nfc = normalizer == {"type": "NFC"}
        steps = normalizer.get("normalizers", [normalizer]) if normalizer and not self.nfc else []
        needs_tables = any(step["type"] not in ("Prepend", "Replace") for step in steps)
        if spec["model"]["type"] != "BPE" or needs_tables:
            raise ValueError("only BPE, with no normalizer that depends on Unicode tables but NFC")
        added = [token for token in spec["added_tokens"] if not token["special"]]
        self.added = [token["content"] for token in added]
        # The engines' NFC tables differ, so only the reference's is ever applied.
        changes = {
            "added_tokens": added,
            "post_processor": None,
            "normalizer": None if self.nfc else normalizer,
        }
        spec = spec | changes
        self._splits_digits = (spec["pre_tokenizer"] or {}).get("pretokenizers", [])[:-1] == [SINGLE_DIGITS]
        if self._splits_digits:
            spec = _with_digits_as_added_tokens(spec)
        spec, self._lacks_byte = _with_every_byte(spec)
        if self._lacks_byte.any() and normalizer:
            raise ValueError("a normalizer may bring in a byte that the vocabulary lacks")
        self._json = json.dumps(spec)
        # One engine shared by threads is slower than a single thread.
        self._idle: SimpleQueue[gigatoken.Tokenizer] = SimpleQueue()
        try:
            self._idle.put(gigatoken.Tokenizer.from_json(self._json))
        except Exception as error:
            raise ValueError(str(error)) from None

    def encode(self, text: pa.LargeStringArray, reference: Encode) -> Ragged:
        """Encode the documents, leaving to `reference` those on which gigatoken might differ from it."""
        highest = max_bytes(text)
        unsafe = _has_newer_letters(text, highest)
        if self._splits_digits and len(rows := np.flatnonzero(highest >= 0x80)):
            unsafe[rows] |= pc.match_substring_regex(text.take(rows), OTHER_NUMERALS).to_numpy(
                zero_copy_only=False
            )
        if self._lacks_byte.any():
            offsets, utf8 = string_bytes(text)
            unsafe[np.searchsorted(offsets, np.flatnonzero(self._lacks_byte.take(utf8)), "right") - 1] = True
        normalized = text
        if self.nfc:
            normalized, has_added_token = self._apply_nfc(text, np.flatnonzero(highest >= 0x80))
            unsafe |= has_added_token
        if not unsafe.any():
            return self._encode(normalized)
        parts = [self._encode(normalized.filter(~unsafe)), reference(text.filter(unsafe))]
        lists = [pa.LargeListArray.from_arrays(*part) for part in parts]
        original_order = np.argsort(np.argsort(unsafe, kind="stable"))
        merged = pa.concat_arrays(lists).take(original_order)
        return Ragged(merged.offsets.to_numpy(), merged.values.to_numpy())

    def _apply_nfc(self, text: pa.LargeStringArray, rows: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Normalize these rows, and also return which of the changed ones spell an added token."""
        changed, has_added_token = np.zeros((2, len(text)), bool)
        replacements = []
        for row, document in zip(rows, text.take(rows).to_pylist(), strict=True):
            # Python's tables are newer than the reference's, so what is normal here is normal there.
            if not unicodedata.is_normalized("NFC", document):
                normal = _normalize(document)
                # The reference finds added tokens before it normalizes.
                has_added_token[row] = any(token in document or token in normal for token in self.added)
                changed[row] = True
                replacements.append(normal)
        if replacements:
            text = pc.replace_with_mask(text, changed, pa.array(replacements, pa.large_string()))
        return text, has_added_token

    def _encode(self, text: pa.LargeStringArray) -> Ragged:
        offsets, utf8 = string_bytes(text)
        characters = ak.contents.NumpyArray(utf8, parameters={"__array__": "char"})
        strings = ak.contents.ListOffsetArray(
            ak.index.Index64(offsets), characters, parameters={"__array__": "string"}
        )
        try:
            engine = self._idle.get_nowait()
        except Empty:
            engine = gigatoken.Tokenizer.from_json(self._json)
        ids = engine.encode_batch(ak.Array(strings), parallel=False).layout
        self._idle.put(engine)
        return Ragged(np.asarray(ids.offsets.data), np.asarray(ids.content.data))


def _with_digits_as_added_tokens(spec: dict[str, Any]) -> dict[str, Any]:
    """gigatoken has no step that splits off digits, as SmolLM's tokenizer does. But text is split at added tokens."""
    vocab = spec["model"]["vocab"]
    if not vocab.keys() >= set(string.digits):
        raise ValueError("a digit is not in the vocabulary")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    digits = [{"id": vocab[digit], "content": digit, **flags} for digit in string.digits]
    last_step = spec["pre_tokenizer"]["pretokenizers"][-1]
    return spec | {"pre_tokenizer": last_step, "added_tokens": spec["added_tokens"] + digits}


def _with_every_byte(spec: dict[str, Any]) -> tuple[dict[str, Any], np.ndarray]:
    """gigatoken needs an id for each byte. Return a spec that has them, and a flag for each byte that had none."""
    vocab = spec["model"]["vocab"]
    lacks = np.array([token not in vocab for token in byte_alphabet()])
    if "ByteLevel" not in json.dumps(spec["pre_tokenizer"]) or not lacks.any():
        return spec, np.zeros(256, bool)
    first_free = max([*vocab.values(), *(token["id"] for token in spec["added_tokens"])]) + 1
    unused = {token: first_free + number for number, token in enumerate(compress(byte_alphabet(), lacks))}
    return spec | {"model": spec["model"] | {"vocab": vocab | unused}}, lacks


def _has_newer_letters(text: pa.LargeStringArray, highest: np.ndarray) -> np.ndarray:
    """Return which documents hold NEWER_LETTERS. The slow search skips those with none of their first bytes."""
    result = np.zeros(len(text), bool)
    if not len(rows := np.flatnonzero(highest >= 0xE0)):
        return result
    offsets, utf8 = string_bytes(text.take(rows))
    is_first_byte = (utf8 == 0xE0) | (utf8 == 0xEA) | (utf8 == 0xF0)  # most Chinese has none of these
    if len(rows := rows[np.maximum.reduceat(is_first_byte.view(np.uint8), offsets[:-1]) > 0]):
        result[rows] = pc.match_substring_regex(text.take(rows), NEWER_LETTERS).to_numpy(zero_copy_only=False)
    return result


def _normalize(document: str) -> str:
    """Apply NFC only to the lines that need it, since the reference is slow. Nothing composes with \\n."""
    nfc = tokenizers.normalizers.NFC()
    lines = document.split("\n")
    return "\n".join(
        line if unicodedata.is_normalized("NFC", line) else nfc.normalize_str(line) for line in lines
    )
