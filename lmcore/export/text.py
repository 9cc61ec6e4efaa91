"""The cleaned text itself as JSON Lines or Parquet, with each document's origin and kept fields."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import IO

import pyarrow as pa

from lmcore.base.errors import DamagedError
from lmcore.base.hashing import digest
from lmcore.dataset.catalog import NOT_CACHED, Catalog, ListedPart, read_catalog
from lmcore.dataset.dataset import Dataset
from lmcore.documents import kept_fields
from lmcore.documents.splits import split_batches
from lmcore.export.pieces import Piece
from lmcore.sources.settings import SPLITS, Split
from lmcore.storage.integrity import Integrity
from lmcore.storage.parquet import shard_writer
from lmcore.storage.store import Store

COLUMNS = pa.schema(
    [("text", pa.string()), ("source", pa.string()), ("path", pa.string()), ("line", pa.int64())]
)
# JSON allows these in a string, but str.splitlines and some other readers end a line at them.
OTHER_LINE_ENDS = ("\x85", "\u2028", "\u2029")
Batches = Callable[[], Iterator[pa.Table]]
Types = Mapping[str, kept_fields.FieldType]


def text_pieces(dataset: Dataset, format: str) -> Iterator[Piece]:
    """Yield a file for each split of each part, as the shards have."""
    store, types = dataset.output, dataset.manifest.kept_fields
    catalog = read_catalog(store, dataset.id)
    # Only a part of text has `splits`.
    parts = sorted((listed for listed in catalog.parts if listed.splits), key=lambda listed: listed.source)
    integrity = Integrity(store)
    if not all(integrity.intact(file) for listed in parts for file in (listed.part.file, *listed.text_files)):
        raise DamagedError(NOT_CACHED)
    write = _write_lines if format == "jsonl" else _write_parquet
    for split in SPLITS:
        with_rows = [listed for listed in parts if split in listed.splits]
        for number, listed in enumerate(with_rows):
            name = f"{split}-{number:05d}-of-{len(with_rows):05d}.{format}"
            batches = partial(_batches, store, catalog, listed, split)
            yield Piece([name], digest(format, listed.key, split, types), partial(write, batches, types))


def _batches(store: Store, catalog: Catalog, listed: ListedPart, split: Split) -> Iterator[pa.Table]:
    is_kept = catalog.fates(store, listed)["reason"] == 0
    for side, batch in split_batches(store, catalog.readable(listed), listed.rule, is_kept):
        if side == split:
            yield batch.append_column("source", pa.repeat(listed.source, len(batch)))


def _write_lines(batches: Batches, types: Types, file: IO[bytes]) -> None:
    for batch in batches():
        for row, kept in zip(
            batch.select(COLUMNS.names).to_pylist(), kept_fields.rows_of(batch), strict=True
        ):
            line = json.dumps(row | {name: kept.get(name) for name in types}, ensure_ascii=False)
            for end in OTHER_LINE_ENDS:
                line = line.replace(end, json.dumps(end)[1:-1])
            file.write(line.encode() + b"\n")


def _write_parquet(batches: Batches, types: Types, file: IO[bytes]) -> None:
    schema = pa.schema([*COLUMNS, *kept_fields.schema_of(types)])
    with shard_writer(file, schema) as writer:
        for batch in batches():
            columns = batch.select(COLUMNS.names).cast(COLUMNS).columns
            writer.write_table(pa.table([*columns, *kept_fields.columns_of(batch, types)], schema=schema))
