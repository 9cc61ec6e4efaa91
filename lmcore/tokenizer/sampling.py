"""A seeded sample of every source's training text, limited in size."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lmcore.arrays import single, string_bytes
from lmcore.dataset.store import Store
from lmcore.documents.selection import Selection

SMALLEST_SHARE = 0.1  # of an equal share, so that a small source still gets tokens of its own
PARTS_READ = 64  # at least this many of a source's parts are drawn from; a huge corpus is not read whole


def sample_text(
    store: Store, sources: Mapping[str, Sequence[Selection]], limit_bytes: int, seed: int
) -> Iterator[bytes]:
    sizes = [sum(selection.part.text_bytes for selection in parts) for parts in sources.values()]
    floor = SMALLEST_SHARE * limit_bytes / len(sizes)
    floors = np.minimum(sizes, floor)
    rest = np.array(sizes) - floors
    quotas = floors + rest * min(1, (limit_bytes - floors.sum()) / max(1, rest.sum()))
    for parts, quota in zip(sources.values(), quotas, strict=True):
        random = np.random.default_rng(seed)
        chosen: list[Selection] = []
        size = 0
        for index in random.permutation(len(parts)):
            if len(chosen) < PARTS_READ or size < quota:
                chosen.append(parts[index])
                size += parts[index].part.text_bytes
        share = quota / max(1, size)
        for selection in chosen:
            for batch in selection.training_batches(store):
                offsets, utf8 = string_bytes(single(batch["text"]))
                allowed = round(len(utf8) * share)
                for row in random.permutation(len(batch)):
                    if allowed <= 0:
                        break
                    document = utf8[offsets[row] : offsets[row + 1]]
                    cut = len(document) > allowed
                    text = document[:allowed].tobytes()
                    yield text.decode(errors="ignore").encode() if cut else text
                    allowed -= len(document)
