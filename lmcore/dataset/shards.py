"""Token shards: one part's documents as ids, in a Parquet file for each split."""

import functools
import threading
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmcore.arrays import Ragged, single
from lmcore.dataset.manifest import TokenFile, Vocabulary
from lmcore.dataset.store import Store, Stored
from lmcore.documents.selection import Selection
from lmcore.documents.settings import Split
from lmcore.hashing import digest
from lmcore.tokenizer.encoder import DocumentEncoder
from lmcore.tokenizer.settings import Engine
from lmcore.tokenizer.vocabulary import tokenizer_of

SHARD_VERSION = 1  # raise it when the same documents would give another shard
ROW_GROUP_TOKENS = 1 << 18
ORIGIN_COLUMNS = ["path", "line", "text_hash", "text_bytes"]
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
    with ExitStack() as stack:
        for split, batch in job.selection.batches(job.store, kept):
            if split not in writers:
                name = f"cache/tokens/{job.key}-{split}.parquet"
                writers[split] = _TokenWriter(job.store, name, source, encoder.dtype, stack)
            ids = encoder.encode(single(batch["text"]))
            writers[split].add(ids, batch, encoder.count_fallback(ids.values))
    files = [writer.describe(split) for split, writer in sorted(writers.items())]
    shard = Shard(key=job.key, source=source, kept=int(kept.sum()), files=files)
    job.store.save_record(job.record_name, shard)
    return shard


_encoder = functools.lru_cache(maxsize=1)(DocumentEncoder)


class _TokenWriter:
    """Gathers documents into row groups of about ROW_GROUP_TOKENS."""

    def __init__(self, store: Store, name: str, source: str, dtype: np.dtype, stack: ExitStack) -> None:
        self.store, self.name, self.source = store, name, source
        self.schema = pa.schema(
            [
                ("input_ids", pa.list_(pa.from_numpy_dtype(dtype))),
                ("source", pa.string()),
                ("path", pa.string()),
                ("line", pa.int64()),
                ("text_hash", pa.uint64()),
                ("text_bytes", pa.int64()),
            ]
        )
        self.writer = stack.enter_context(
            pq.ParquetWriter(
                stack.enter_context(store.create(name, durable=True)),
                self.schema,
                compression="zstd",
                compression_level=1,
                use_dictionary=["source", "path"],
                use_byte_stream_split=["input_ids.list.element"],
                write_statistics=False,
                write_page_checksum=True,
            )
        )
        stack.callback(self._flush)
        self.waiting: list[pa.Table] = []
        self.waiting_tokens = self.rows = self.text_bytes = self.fallback_tokens = 0
        self.row_groups: list[int] = []
        self.lengths = np.zeros(32, np.int64)

    def add(self, ids: Ragged, documents: pa.Table, fallback_tokens: int) -> None:
        lists = pa.ListArray.from_arrays(pa.array(ids.offsets, pa.int32()), ids.values)
        origin = documents.select(ORIGIN_COLUMNS).columns
        table = pa.table([lists, pa.repeat(self.source, len(lists)), *origin], schema=self.schema)
        self.rows += len(table)
        self.lengths += np.bincount(np.log2(np.diff(ids.offsets)).astype(np.int64), minlength=32)
        self.text_bytes += int(documents["text_bytes"].to_numpy().sum())
        self.fallback_tokens += fallback_tokens
        start = 0
        while start < len(table):
            full_at = ids.offsets[start] + ROW_GROUP_TOKENS - self.waiting_tokens
            end = min(len(table), int(np.searchsorted(ids.offsets, full_at)))
            self.waiting.append(table.slice(start, end - start))
            self.waiting_tokens += int(ids.offsets[end] - ids.offsets[start])
            if self.waiting_tokens >= ROW_GROUP_TOKENS:
                self._flush()
            start = end

    def _flush(self) -> None:
        waiting, self.waiting = self.waiting, []
        if waiting:
            table = pa.concat_tables(waiting)
            self.writer.write_table(table, row_group_size=len(table))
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
