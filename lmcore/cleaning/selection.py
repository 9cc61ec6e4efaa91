"""A cached part, together with all that decides which of its rows are kept, and in which split."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import as_array
from lmcore.base.hashing import digest
from lmcore.chat.messages import Chat
from lmcore.chat.turns import texts_of
from lmcore.cleaning.candidates import Drops
from lmcore.documents.parts import Part, read_column
from lmcore.documents.samples import read_turns
from lmcore.documents.splits import SplitRule, split_batches
from lmcore.sources.settings import Split
from lmcore.sources.units import Unit
from lmcore.storage.store import Store, StoredFile
from lmcore.vision.geometry import timestamp
from lmcore.vision.media import StoredMedia


@dataclass(frozen=True)
class Selection:
    """What the stages after cleaning read. `batches` gives its rows."""

    unit: Unit
    part: Part
    loaded: StoredFile  # the same rows before the filters
    rule: SplitRule
    drops: Drops
    rows_file: str | None  # which lists the dropped rows. With none, only the empty ones are dropped
    media: Sequence[StoredMedia | str] = ()  # for each of the part's `media`: its pixels, or why it has none

    @cached_property
    def key(self) -> str:
        """A hash of its rows and their splits, for the keys of the jobs that read them."""
        return digest(self.source, self.part.content, self.drops.digest, self.rule, self.media)

    @property
    def source(self) -> str:
        return self.unit.source

    @property
    def rows(self) -> int:
        return self.part.rows - sum(self.drops.counts.values())

    @property
    def text_bytes(self) -> int:
        """Roughly how much training text it has."""
        if self.rule.fixed_split == "validation":
            return 0
        return -(-self.part.text_bytes * self.rows // self.part.rows)

    def is_kept(self, store: Store) -> np.ndarray:
        """Return which of the part's rows are kept."""
        if not self.rows_file:
            return ~read_column(store, self.part, "empty")
        kept = np.ones(self.part.rows, bool)
        if self.drops.counts:
            with store.open(self.rows_file) as file:
                file.seek(4 * self.drops.start)
                kept[np.frombuffer(file.read(4 * sum(self.drops.counts.values())), "<i4")] = False
        return kept

    def batches(self, store: Store) -> Iterator[tuple[Split, pa.Table]]:
        """Yield the kept rows, in tables of one split each. Their columns are in `documents.parts.SCHEMA`."""
        return split_batches(store, self.part, self.rule, self.is_kept(store))

    def media_of(self, batch: pa.Table) -> Iterator[list[StoredMedia | str]]:
        """Yield what each sample of a batch shows."""
        for media_set in batch["media_set"].to_pylist():
            yield [self.media[index] for index in self.part.media_sets[media_set]]

    def training_texts(self, store: Store) -> Iterator[pa.LargeStringArray]:
        """Yield the text that a vocabulary should be built from."""
        if not self.text_bytes:
            return
        for split, batch in self.batches(store):
            if split == "train" and self.part.has_chats:
                yield _chat_texts(batch)
            elif split == "train" and self.part.has_pairs:
                items = (item for pair in batch["pair"].to_pylist() for item in json.loads(pair))
                yield pa.array([text for text, _ in items], pa.large_string())
            elif split == "train":
                yield self._sample_texts(batch) if self.part.has_samples else as_array(batch["text"])

    def _sample_texts(self, batch: pa.Table) -> pa.LargeStringArray:
        texts = []
        for turns, media in zip(read_turns(batch), self.media_of(batch), strict=True):
            shapes = [item.shape for item in media if isinstance(item, StoredMedia)]
            if len(shapes) == len(media):
                texts += [f"{turn.role}\n" for turn in turns] + list(texts_of(turns))
                texts += [timestamp(time) for shape in shapes for time in shape.times[:4]]
        return pa.array(texts, pa.large_string())


def _chat_texts(batch: pa.Table) -> pa.LargeStringArray:
    """Return conversations as the vocabulary's own template shows them, near enough."""
    texts = []
    for chat in map(Chat.from_json, batch["conversation"].to_pylist()):
        systems = (message["content"] for message in chat.messages if message["role"] == "system")
        roles = (f"{message['role']}\n" for message in chat.messages)
        texts += [chat.text, *systems, *roles, *(json.dumps(tool, ensure_ascii=False) for tool in chat.tools)]
    return pa.array(texts, pa.large_string())
