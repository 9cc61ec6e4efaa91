"""Encoding documents with the fastest engine that gives the same ids as `tokenizers`, the reference."""

import json
import threading
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import Ragged, string_bytes, strings_of
from lmcore.base.errors import LmcoreError
from lmcore.tokenizer.bpe import byte_alphabet
from lmcore.tokenizer.chars import BYTE_TOKENS, CharTable
from lmcore.tokenizer.reference import Encode, ReferenceEngine
from lmcore.tokenizer.settings import Engine
from lmcore.tokenizer.tokenizer import Tokenizer, added_tokens

SPOT_CHECK_SHARE = 0.0005  # of the text; the reference is so slow that this adds a twentieth to the time
# An engine that gets one of these wrong is not used for that tokenizer.
PROBES = [
    "It's 12345.678, isn't it? I'LL see  two   spaces\tand\r\n\r\n  lines\n\n1 ",
    " 床前明月光，こんにちは 안녕 привет مرحبا नमस्ते ๑๒ ½ e\u0301 \U0001f469\u200d\U0001f4bb \u2581x",
    "\x00\x01\x7f\x85\xa0\u2028\ufeff def f(x):\n    return x.y['z'] // camelCaseID/path\n",
]


class DocumentEncoder:
    """Gives each document its begin token, if the model expects one, its ids, and one end-of-text."""

    def __init__(self, tokenizer: Tokenizer, engine: Engine = "auto") -> None:
        self.dtype = np.dtype(np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32)
        self._begin = np.array(tokenizer.begin_ids, self.dtype).tobytes()
        self._end = np.array([tokenizer.end_of_text], self.dtype).tobytes()
        self._reference = ReferenceEngine(tokenizer.plain).encode
        self._fast = self._fast_engine(tokenizer) if engine == "auto" else None
        self.engine = "fast" if self._fast else "reference"
        self._fallback_ranges = _fallback_ranges(tokenizer)

    def encode(self, text: pa.LargeStringArray) -> Ragged:
        offsets, ids = (self._fast or self._reference)(text)
        # Seen as bytes, wrapping every row is a string join.
        width = self.dtype.itemsize
        rows = strings_of(Ragged(offsets * width, ids.astype(self.dtype, copy=False)), pa.large_binary())
        begin, end, nothing = (pa.scalar(part, pa.large_binary()) for part in (self._begin, self._end, b""))
        offsets, joined = string_bytes(pc.binary_join_element_wise(begin, rows, end, nothing))
        return Ragged(offsets // width, joined.view(self.dtype))

    def count_fallback(self, ids: np.ndarray) -> int:
        """Count the ids that are one byte of a character for which the vocabulary has nothing better."""
        ranges = self._fallback_ranges
        if len(ranges) > 4:
            return int(np.isin(ids, np.concatenate(ranges), kind="table").sum())
        # Unsigned, so an id below a run wraps round to a large number.
        return sum(int(np.count_nonzero(ids - ids.dtype.type(span[0]) < len(span))) for span in ranges)

    def _fast_engine(self, tokenizer: Tokenizer) -> Encode | None:
        spec = tokenizer.plain_spec
        if CharTable.supports(spec):
            return CharTable(spec["model"]["vocab"]).encode
        from lmcore.tokenizer.fast import FastEngine

        added = [f"a {token} b{token}c" for token in added_tokens(tokenizer.backend)[:300]]
        try:
            encode = partial(FastEngine(spec).encode, reference=self._reference)
            return encode if self._agrees(encode, PROBES + added) else None
        except ValueError:
            return None

    def _agrees(self, engine: Encode, texts: list[str]) -> bool:
        array = pa.array(texts, pa.large_string())
        return all(map(np.array_equal, engine(array), self._reference(array)))

    def check_agreement(self, samples: list[str]) -> None:
        """Raise an error if the engines disagree on `samples`, which are from `spot_check_sample`."""
        if self._fast and not self._agrees(self._fast, samples):
            wrong = next((text for text in samples if not self._agrees(self._fast, [text])), samples[0])
            raise LmcoreError(
                f"The fast engine and tokenizers disagree on text that starts {wrong[:60]!r}. Nothing was "
                "published. Set `tokenizer.engine: reference` to use tokenizers alone, which is slower."
            )


_latest_encoder = lru_cache(maxsize=1)(DocumentEncoder)
_loading = threading.Lock()


def shared_encoder(tokenizer: Tokenizer, engine: Engine) -> DocumentEncoder:
    """Return the encoder that this process's jobs share, since making one is slow."""
    with _loading:
        return _latest_encoder(tokenizer, engine)


def spot_check_sample(text: pa.LargeStringArray) -> str:
    """Return a short stretch from the middle of a batch, on which to compare the engines."""
    utf8 = string_bytes(text).values
    return utf8[len(utf8) // 2 :][: 64 + int(len(utf8) * SPOT_CHECK_SHARE)].tobytes().decode(errors="ignore")


def _fallback_ranges(tokenizer: Tokenizer) -> list[np.ndarray]:
    """Return the ids of the byte-fallback tokens, in runs of consecutive ids."""
    spec, vocab = tokenizer.plain_spec, tokenizer.vocab
    tokens = BYTE_TOKENS if spec["model"].get("byte_fallback") else []
    if "ByteLevel" in json.dumps(spec["pre_tokenizer"]):
        tokens = byte_alphabet()[0x80:]
    ids = np.array(sorted(vocab[token] for token in tokens if token in vocab), np.int64)
    return np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1) if len(ids) else []
