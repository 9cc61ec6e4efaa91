"""Telling each document's language, with py3langid."""

import functools
import threading
from typing import Any

import numpy as np
import pyarrow as pa

UNKNOWN = "unknown"  # too short or too mixed to tell, or not words at all
SAMPLES, SAMPLE_BYTES = 3, 400  # a page's first lines are often a menu or a notice in another language
SURE, CLOSE_LANGUAGES = 0.7, 3
# The model takes some classical Chinese for these, and some Arabic for its dialects.
COUNTS_AS = {"wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar", "nn": "no", "pcm": "en", "zxx": UNKNOWN}

_loading = threading.Lock()


@functools.cache
def _model() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def languages_of(texts: pa.LargeStringArray) -> np.ndarray:
    """Return each text's code, or UNKNOWN."""
    with _loading:
        model = _model()
    return np.array([_language(model, _sample(text.as_buffer())) for text in texts], object)


def _sample(text: pa.Buffer) -> str:
    if text.size <= SAMPLES * SAMPLE_BYTES:
        return text.to_pybytes().decode()
    starts = (text.size * (2 * number + 1) // (2 * SAMPLES) - SAMPLE_BYTES // 2 for number in range(SAMPLES))
    return " ".join(
        text[start : start + SAMPLE_BYTES].to_pybytes().decode(errors="ignore") for start in starts
    )


def _language(model: Any, text: str) -> str:
    code, confidence = model.classify(text)
    if confidence < SURE:
        # Close languages share the probability. It is enough that a few of them have most of it.
        confidence = sum(probability for _, probability in model.rank(text)[:CLOSE_LANGUAGES])
    return COUNTS_AS.get(code, code) if confidence >= SURE else UNKNOWN
