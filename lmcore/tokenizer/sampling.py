"""A seeded sample of every source's training text, limited in size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import string_bytes
from lmcore.storage.store import Store

MIN_SHARE = 0.1  # of an equal share, so that a small source still gets tokens of its own
MIN_PARTS = 64  # at least this many of a source's parts are drawn from; a huge corpus is not read whole


class TrainingText(Protocol):
    """The training documents of one part of a source."""

    @property
    def source(self) -> str: ...
    @property
    def text_bytes(self) -> int: ...
    def training_texts(self, store: Store) -> Iterator[pa.LargeStringArray]: ...


def sample_text(
    store: Store, sources: Mapping[str, Sequence[TrainingText]], limit_bytes: int, seed: int
) -> Iterator[bytes]:
    """Yield about `limit_bytes` of documents. Each source gets a floor, and the rest is shared by size."""
    sizes = [sum(part.text_bytes for part in parts) for parts in sources.values()]
    floors = np.minimum(sizes, MIN_SHARE * limit_bytes / len(sizes))
    rest = np.array(sizes) - floors
    quotas = floors + rest * min(1, (limit_bytes - floors.sum()) / max(1, rest.sum()))
    for parts, quota in zip(sources.values(), quotas, strict=True):
        rng = np.random.default_rng(seed)
        chosen: list[TrainingText] = []
        size = 0
        for index in rng.permutation(len(parts)):
            if len(chosen) < MIN_PARTS or size < quota:
                chosen.append(parts[index])
                size += parts[index].text_bytes
        for part in chosen:
            for batch in part.training_texts(store):
                yield from _sample_batch(batch, quota / max(1, size), rng)


def _sample_batch(batch: pa.LargeStringArray, share: float, rng: np.random.Generator) -> Iterator[bytes]:
    offsets, utf8 = string_bytes(batch)
    bytes_left = round(len(utf8) * share)
    for row in rng.permutation(len(batch)):
        if bytes_left <= 0:
            break
        document = utf8[offsets[row] : offsets[row + 1]]
        text = document[:bytes_left].tobytes()
        yield text.decode(errors="ignore").encode() if len(document) > bytes_left else text
        bytes_left -= len(document)
