"""The text of a part that does not store it, decoded from its shards. Its input files may be gone by then."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import as_array, list_values, offsets_of
from lmcore.base.errors import REBUILD_HINT, DamagedError, InputError
from lmcore.dataset.manifest import Vocabulary
from lmcore.dataset.vocabulary import tokenizer_of
from lmcore.dataset.windows import open_shard, read_group
from lmcore.documents.parts import Part, StoredGroup, TextSource, read_part, text_hashes
from lmcore.storage.parquet import shard_writer
from lmcore.storage.store import Store, StoredFile
from lmcore.tokenizer.decoding import DocumentDecoder

REMAINDER_SUFFIX = "-text.parquet"
REMAINDER_COLUMNS = ["path", "line", "text_hash", "text"]
DECODERS_KEPT = 4  # since the monitor turns from one output to another

_decoders: dict[str, DocumentDecoder] = {}


def decoder_of(store: Store, vocabulary: Vocabulary) -> DocumentDecoder:
    if not (decoder := _decoders.get(vocabulary.key)):
        try:
            decoder = DocumentDecoder(tokenizer_of(store, vocabulary))
        except InputError:
            raise DamagedError(f"{store.path(vocabulary.folder)} is damaged. {REBUILD_HINT}") from None
        if len(_decoders) >= DECODERS_KEPT:
            _decoders.clear()
        _decoders[vocabulary.key] = decoder
    return decoder


def write_remainder(store: Store, name: str, part: Part, decodable: np.ndarray) -> StoredFile | None:
    """Store the texts that a part's shards cannot give back: those dropped, cut, or changed by the tokenizer.

    `decodable` has the hashes of the others. Return None if there is nothing to store.
    """
    tables = []
    for batch in read_part(store, part, [*REMAINDER_COLUMNS, "empty"]):
        is_empty = batch["empty"].to_numpy()  # and so in the part itself
        if (rows := ~(is_empty | np.isin(batch["text_hash"].to_numpy(), decodable))).any():
            tables.append(batch.select(REMAINDER_COLUMNS).filter(rows))
    if not tables:
        return None
    with store.create(name) as file, shard_writer(file, tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    return store.describe(name)


class _Index(NamedTuple):
    """The rows of several files, numbered through them all, and sorted by their texts' hashes."""

    hashes: np.ndarray
    rows: np.ndarray
    groups: list[tuple[str, int]]  # each row group's file and number
    group_starts: np.ndarray


@dataclass(frozen=True)
class ShardText(TextSource):
    vocabulary: Vocabulary
    files: Sequence[str]  # the remainder first, since a shard may have a changed form of the same text

    def texts(self, store: Store, groups: Iterator[StoredGroup]) -> Iterator[pa.LargeStringArray]:
        index = self._index(store)
        for _, table in groups:
            text = as_array(table["text"])
            is_missing = pc.is_null(text)
            hashes = as_array(table["text_hash"]).filter(is_missing).to_numpy()
            yield (
                pc.replace_with_mask(text, is_missing, self._look_up(store, index, hashes))
                if len(hashes)
                else text
            )

    def _index(self, store: Store) -> _Index:
        hashes, groups, sizes = [np.zeros(0, np.uint64)], [], []
        for path in self.files:
            with open_shard(store, path) as file:
                hashes.append(file.read(["text_hash"], use_threads=False)["text_hash"].to_numpy())
                groups += [(path, group) for group in range(file.num_row_groups)]
                sizes += [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        distinct, first_rows = np.unique(np.concatenate(hashes), return_index=True)
        return _Index(distinct, first_rows, groups, offsets_of(sizes))

    def _look_up(self, store: Store, index: _Index, hashes: np.ndarray) -> pa.LargeStringArray:
        damaged = DamagedError(f"The shards in {store.root} do not hold the text that was read for them.")
        if not len(index.hashes):
            raise damaged
        places = np.searchsorted(index.hashes, hashes).clip(max=len(index.hashes) - 1)
        rows, order = np.unique(index.rows[places], return_inverse=True)
        bounds = np.searchsorted(rows, index.group_starts)
        pieces = [
            self._read(store, *index.groups[n], rows[bounds[n] : bounds[n + 1]] - index.group_starts[n])
            for n in np.flatnonzero(np.diff(bounds))
        ]
        text = pa.concat_arrays(pieces).take(order)
        if not np.array_equal(text_hashes(text), hashes):
            raise damaged
        return text

    def _read(self, store: Store, path: str, group: int, rows: np.ndarray) -> pa.LargeStringArray:
        if path.endswith(REMAINDER_SUFFIX):
            return as_array(read_group(store, path, group, ["text"])["text"].take(rows))
        ids = list_values(read_group(store, path, group, ["input_ids"])["input_ids"].take(rows))
        return decoder_of(store, self.vocabulary).decode(ids).view(pa.large_string())
