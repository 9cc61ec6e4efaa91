"""The job that turns one selection of documents into token shards."""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import Ragged, as_array
from lmcore.base.hashing import digest
from lmcore.dataset.hashes import NO_HASHES
from lmcore.dataset.manifest import TokenFile
from lmcore.dataset.shard_text import REMAINDER_SUFFIX, decoder_of, write_remainder
from lmcore.dataset.vocabulary import tokenizer_of
from lmcore.documents.kept_fields import FieldType, columns_of, schema_of
from lmcore.documents.parts import held_in_memory
from lmcore.preparation.shards import Shard, ShardJob
from lmcore.sources.settings import Split
from lmcore.storage.parquet import shard_writer
from lmcore.storage.store import Store
from lmcore.tokenizer.encoder import shared_encoder, spot_check_sample
from lmcore.tokenizer.settings import Engine

SHARD_VERSION = 3  # raise it when the same documents would give another shard
ROW_GROUP_TOKENS = 1 << 18
ORIGIN_COLUMNS = pa.schema(
    [
        ("source", pa.string()),
        ("path", pa.string()),
        ("line", pa.int64()),
        ("text_hash", pa.uint64()),
        ("text_bytes", pa.int64()),
        ("split_hash", pa.uint64()),
    ]
)


@dataclass(frozen=True)
class TokenizeJob(ShardJob):
    name, folder = "tokenize", "tokens"

    engine: Engine
    fields: Mapping[str, FieldType]  # the kept ones, of all sources

    @functools.cached_property
    def key(self) -> str:
        return digest(SHARD_VERSION, self.selection.key, self.vocabulary.fingerprint, self.fields)

    def can_reuse(self, result: Shard) -> bool:
        return self.selection.part.has_text or result.has_all_text

    def run(self, store: Store) -> Shard:
        encoder = shared_encoder(tokenizer_of(store, self.vocabulary), self.engine)
        decoder = decoder_of(store, self.vocabulary)
        part = held_in_memory(store, self.selection.part)
        writers: dict[Split, _TokenWriter] = {}
        spot_checks, decodable = [], [NO_HASHES]
        with ExitStack() as stack:
            for split, batch in replace(self.selection, part=part).batches(store):
                if split not in writers:
                    name = self.file(f"-{split}.parquet")
                    writers[split] = _TokenWriter(
                        store, name, self.selection.source, self.fields, encoder.dtype, stack
                    )
                text = as_array(batch["text"])
                ids = encoder.encode(text)
                spot_checks.append(spot_check_sample(text))
                writers[split].add(ids, batch, encoder.count_fallback(ids.values))
                if not part.has_text:
                    decodable.append(batch["text_hash"].to_numpy()[decoder.is_exact(text, ids)])
            encoder.check_agreement(spot_checks)
            for writer in writers.values():
                writer.flush()
        files = tuple(writer.describe(split) for split, writer in sorted(writers.items()))
        if part.has_text:
            return Shard(kept=self.selection.rows, tokens=files)
        remainder = write_remainder(store, self.file(REMAINDER_SUFFIX), part, np.concatenate(decodable))
        return Shard(kept=self.selection.rows, tokens=files, has_all_text=True, remainder=remainder)


class _TokenWriter:
    """Gathers documents into row groups of about ROW_GROUP_TOKENS."""

    def __init__(
        self,
        store: Store,
        name: str,
        source: str,
        fields: Mapping[str, FieldType],
        dtype: np.dtype,
        stack: ExitStack,
    ) -> None:
        self.store, self.name, self.source, self.fields = store, name, source, fields
        ids = pa.field("input_ids", pa.list_(pa.from_numpy_dtype(dtype)))
        self.schema = pa.schema([ids, *ORIGIN_COLUMNS, *schema_of(fields)])
        file = stack.enter_context(store.create(name, durable=True))
        self.parquet = stack.enter_context(shard_writer(file, self.schema))
        self.waiting: list[pa.Table] = []
        self.waiting_tokens = self.rows = self.text_bytes = self.fallback_tokens = 0
        self.row_groups: list[int] = []
        self.lengths = np.zeros(32, np.int64)

    def add(self, ids: Ragged, documents: pa.Table, fallback_tokens: int) -> None:
        self.rows += len(documents)
        self.lengths += np.bincount(np.log2(np.diff(ids.offsets)).astype(np.int64), minlength=32)
        self.text_bytes += int(documents["text_bytes"].to_numpy().sum())
        self.fallback_tokens += fallback_tokens
        lists = pa.ListArray.from_arrays(ids.offsets.astype(np.int32), ids.values)
        origins = documents.select(ORIGIN_COLUMNS.names[1:]).columns + columns_of(documents, self.fields)
        table = pa.table([lists, pa.repeat(self.source, len(documents)), *origins], schema=self.schema)
        start = 0
        while start < len(table):
            full_at = ids.offsets[start] + ROW_GROUP_TOKENS - self.waiting_tokens
            end = min(len(table), int(np.searchsorted(ids.offsets, full_at)))
            self.waiting.append(table[start:end])
            self.waiting_tokens += int(ids.offsets[end] - ids.offsets[start])
            if self.waiting_tokens >= ROW_GROUP_TOKENS:
                self.flush()
            start = end

    def flush(self) -> None:
        if self.waiting:
            self.parquet.write_table(pa.concat_tables(self.waiting))
            self.row_groups.append(self.waiting_tokens)
            self.waiting, self.waiting_tokens = [], 0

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
