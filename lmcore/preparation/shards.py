"""Token shards: one part's documents as ids, in a Parquet file for each split."""

import functools
import threading
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import Ragged, single
from lmcore.base.hashing import digest
from lmcore.cleaning.selection import Selection
from lmcore.dataset.manifest import TokenFile, Vocabulary
from lmcore.dataset.token_parquet import Rows, Run, TokenParquet
from lmcore.dataset.vocabulary import tokenizer_of
from lmcore.sources.settings import Split
from lmcore.storage.store import Store, Stored
from lmcore.tokenizer.encoder import DocumentEncoder, tripwire_sample
from lmcore.tokenizer.settings import Engine

SHARD_VERSION = 2  # raise it when the same documents would give another shard
ROW_GROUP_TOKENS = 1 << 18
_loading_encoder = threading.Lock()


class Shard(Stored):
    key: str
    source: str
    kept: int
    files: list[TokenFile]


@dataclass(frozen=True)
class ShardJob:
    store: Store
    selection: Selection
    vocabulary: Vocabulary
    engine: Engine

    @property
    def key(self) -> str:
        return digest(SHARD_VERSION, self.selection.key, self.vocabulary.fingerprint)

    @property
    def record_name(self) -> str:
        return f"cache/tokens/{self.key}.json"

    @property
    def size(self) -> int:
        return self.selection.part.text_bytes

    @property
    def label(self) -> str:
        return self.selection.label


def write_shard(job: ShardJob) -> Shard:
    with _loading_encoder:
        encoder = _encoder(tokenizer_of(job.store, job.vocabulary), job.engine)
    source = job.selection.source
    kept = job.selection.kept(job.store)
    writers: dict[Split, _TokenWriter] = {}
    samples = []
    with ExitStack() as stack:
        for split, batch in job.selection.batches(job.store, kept):
            if split not in writers:
                name = f"cache/tokens/{job.key}-{split}.parquet"
                writers[split] = _TokenWriter(job.store, name, source, encoder.dtype, stack)
            ids = encoder.encode(text := single(batch["text"]))
            samples.append(tripwire_sample(text))
            writers[split].add(ids, batch, encoder.count_fallback(ids.values))
        encoder.check_agreement(samples)
        for writer in writers.values():
            writer.finish()
    files = [writer.describe(split) for split, writer in sorted(writers.items())]
    shard = Shard(key=job.key, source=source, kept=int(kept.sum()), files=files)
    job.store.save_record(job.record_name, shard)
    return shard


_encoder = functools.lru_cache(maxsize=1)(DocumentEncoder)


class _TokenWriter:
    """Gathers documents into row groups of about ROW_GROUP_TOKENS."""

    def __init__(self, store: Store, name: str, source: str, dtype: np.dtype, stack: ExitStack) -> None:
        self.store, self.name, self.source = store, name, source
        self.parquet = TokenParquet(stack.enter_context(store.create(name, durable=True)), dtype)
        self.waiting: list[Run] = []
        self.waiting_tokens = self.rows = self.text_bytes = self.fallback_tokens = 0
        self.row_groups: list[int] = []
        self.lengths = np.zeros(32, np.int64)

    def add(self, ids: Ragged, documents: pa.Table, fallback_tokens: int) -> None:
        rows = Rows.of(ids, self.source, documents)
        self.rows += len(documents)
        self.lengths += np.bincount(np.log2(np.diff(ids.offsets)).astype(np.int64), minlength=32)
        self.text_bytes += int(documents["text_bytes"].to_numpy().sum())
        self.fallback_tokens += fallback_tokens
        start = 0
        while start < len(documents):
            full_at = ids.offsets[start] + ROW_GROUP_TOKENS - self.waiting_tokens
            end = min(len(documents), int(np.searchsorted(ids.offsets, full_at)))
            self.waiting.append(Run(rows, start, end))
            self.waiting_tokens += int(ids.offsets[end] - ids.offsets[start])
            if self.waiting_tokens >= ROW_GROUP_TOKENS:
                self._flush()
            start = end

    def finish(self) -> None:
        self._flush()
        self.parquet.finish()

    def _flush(self) -> None:
        waiting, self.waiting = self.waiting, []
        if waiting:
            self.parquet.write_group(waiting)
            self.row_groups.append(self.waiting_tokens)
            self.waiting_tokens = 0

    def describe(self, split: Split) -> TokenFile:
        return TokenFile(
            **self.store.describe(self.name).model_dump(),
            source=self.source,
            split=split,
            rows=self.rows,
            text_bytes=self.text_bytes,
            fallback_tokens=self.fallback_tokens,
            lengths=np.trim_zeros(self.lengths, "b").tolist(),
            row_groups=self.row_groups,
            tokens=sum(self.row_groups),
        )
