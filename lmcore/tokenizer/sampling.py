"""A seeded sample of every source's training text, limited in size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import string_bytes
from lmcore.storage.store import Store

SMALLEST_SHARE = 0.1  # of an equal share, so that a small source still gets tokens of its own
PARTS_READ = 64  # at least this many of a source's parts are drawn from; a huge corpus is not read whole


class TrainingText(Protocol):
    @property
    def source(self) -> str: ...
    @property
    def text_bytes(self) -> int: ...
    def training_texts(self, store: Store) -> Iterator[pa.LargeStringArray]: ...


def sample_text(
    store: Store, sources: Mapping[str, Sequence[TrainingText]], limit_bytes: int, seed: int
) -> Iterator[bytes]:
    sizes = [sum(selection.text_bytes for selection in parts) for parts in sources.values()]
    floor = SMALLEST_SHARE * limit_bytes / len(sizes)
    floors = np.minimum(sizes, floor)
    rest = np.array(sizes) - floors
    quotas = floors + rest * min(1, (limit_bytes - floors.sum()) / max(1, rest.sum()))
    for parts, quota in zip(sources.values(), quotas, strict=True):
        random = np.random.default_rng(seed)
        chosen: list[TrainingText] = []
        size = 0
        for index in random.permutation(len(parts)):
            if len(chosen) < PARTS_READ or size < quota:
                chosen.append(parts[index])
                size += parts[index].text_bytes
        share = quota / max(1, size)
        for selection in chosen:
            for batch in selection.training_texts(store):
                offsets, utf8 = string_bytes(batch)
                allowed = round(len(utf8) * share)
                for row in random.permutation(len(batch)):
                    if allowed <= 0:
                        break
                    document = utf8[offsets[row] : offsets[row + 1]]
                    cut = len(document) > allowed
                    text = document[:allowed].tobytes()
                    yield text.decode(errors="ignore").encode() if cut else text
                    allowed -= len(document)
