"""A cached part together with all that decides which of its rows are kept, and in which split."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa

from lmcore.arrays import single
from lmcore.dataset.store import Store
from lmcore.documents.loading import Part, read_column
from lmcore.documents.settings import Split
from lmcore.documents.splits import SplitRule, split_batches
from lmcore.hashing import digest


@dataclass(frozen=True)
class Selection:
    source: str
    label: str
    part: Part
    rule: SplitRule

    @property
    def key(self) -> str:
        return digest(self.source, self.part.content, asdict(self.rule))

    def kept(self, store: Store) -> tuple[np.ndarray, dict[str, int]]:
        """Which rows are kept, and how many of the others are dropped for each reason."""
        empty = read_column(store, self.part, "empty")
        return ~empty, {"empty": int(empty.sum())}

    def batches(self, store: Store, kept: np.ndarray) -> Iterator[tuple[Split, pa.Table]]:
        return split_batches(store, self.part, self.rule, kept)

    @property
    def text_bytes(self) -> int:
        """Roughly, how much training text it has."""
        return 0 if self.rule.everything == "validation" else self.part.text_bytes

    def training_texts(self, store: Store) -> Iterator[pa.LargeStringArray]:
        for split, batch in self.batches(store, self.kept(store)[0]) if self.text_bytes else ():
            if split == "train":
                yield single(batch["text"])
