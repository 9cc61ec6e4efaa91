"""A cached part together with all that decides which of its rows are kept, and in which split."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import single
from lmcore.base.hashing import digest
from lmcore.cleaning.merging import Drops
from lmcore.documents.loading import Part
from lmcore.documents.splits import SplitRule, split_batches
from lmcore.sources.settings import Split
from lmcore.storage.store import Store


@dataclass(frozen=True)
class Selection:
    source: str
    label: str
    part: Part
    rule: SplitRule
    drops: Drops
    rows_file: str  # which has the dropped rows

    @cached_property
    def key(self) -> str:
        return digest(self.source, self.part.content, self.drops.digest, asdict(self.rule))

    @property
    def text_bytes(self) -> int:
        """Roughly, how much training text it has."""
        kept = self.part.rows - sum(self.drops.counts.values())
        return (
            0 if self.rule.everything == "validation" else -(-self.part.text_bytes * kept // self.part.rows)
        )

    def kept(self, store: Store) -> np.ndarray:
        kept = np.ones(self.part.rows, bool)
        if self.drops.counts:
            with store.open(self.rows_file) as file:
                file.seek(4 * self.drops.start)
                kept[np.frombuffer(file.read(4 * sum(self.drops.counts.values())), "<i4")] = False
        return kept

    def batches(self, store: Store, kept: np.ndarray) -> Iterator[tuple[Split, pa.Table]]:
        return split_batches(store, self.part, self.rule, kept)

    def training_texts(self, store: Store) -> Iterator[pa.LargeStringArray]:
        for split, batch in self.batches(store, self.kept(store)) if self.text_bytes else ():
            if split == "train":
                yield single(batch["text"])
