"""The hashes by which a document or a vision sample is known again in another version."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import as_array
from lmcore.base.retrying import retrying
from lmcore.dataset.manifest import ShardFile
from lmcore.dataset.windows import open_shard
from lmcore.documents.parts import text_hashes
from lmcore.documents.splits import CUT_HASH
from lmcore.storage.store import Store

COLUMNS = ("text_hash", "split_hash", "media_hash")
NO_HASHES = np.zeros(0, np.uint64)


def hashes_of(rows: pa.Table) -> np.ndarray:
    """Return the hashes of a shard's rows, shaped (rows, 2). Two rows are copies if they share either.

    A document has one of its exact text, and one that ignores the white space around it. Other rows have one twice.
    """
    columns = [rows[name].to_numpy() for name in COLUMNS if name in rows.column_names]
    exact, loose = columns[0], columns[-1]
    return np.stack([exact, np.where(loose == CUT_HASH, exact, loose)], 1)


def read_columns(store: Store, file: ShardFile, columns: Sequence[str]) -> pa.Table:
    """Read those of the columns that a shard has."""

    def read() -> pa.Table:
        with open_shard(store, file.path) as parquet:
            present = [name for name in columns if name in parquet.schema_arrow.names]
            return parquet.read(present, use_threads=False)

    return retrying(read)


def row_hashes(store: Store, file: ShardFile) -> np.ndarray:
    return hashes_of(read_columns(store, file, COLUMNS))


def all_hashes(store: Store, files: Iterable[ShardFile]) -> np.ndarray:
    return np.concatenate([NO_HASHES, *(row_hashes(store, file).ravel() for file in files)])


def origin_hashes(rows: pa.Table) -> np.ndarray:
    """Return a hash of each row's source, path and line."""
    columns = [rows[name].cast(pa.string()) for name in ("source", "path", "line")]
    return text_hashes(as_array(pc.binary_join_element_wise(*columns, "\0").cast(pa.large_string())))


def is_among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return which rows of `hashes_of` have a hash in `known`, which is sorted."""
    if not len(known):
        return np.zeros(len(hashes), bool)
    return (known[np.searchsorted(known, hashes).clip(max=len(known) - 1)] == hashes).any(1)
