"""lmcore's own Parquet writer, judged by two readers that share no code with it or with each other."""

import io
from itertools import pairwise

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmcore.base.arrays import Ragged, offsets_of, open_parquet
from lmcore.dataset.token_parquet import Rows, Run, TokenParquet


def table_of(lengths, paths, dtype):
    random = np.random.default_rng(len(lengths))
    ids = random.integers(0, np.iinfo(dtype).max, sum(lengths), dtype, endpoint=True)
    return pa.table(
        {
            "input_ids": pa.ListArray.from_arrays(offsets_of(lengths).astype(np.int32), ids),
            "source": ["诗 'a'"] * len(lengths),
            "path": [paths[row % len(paths)] for row in range(len(lengths))],
            "line": random.integers(1, 2**62, len(lengths)),
            "text_hash": random.integers(0, 2**64, len(lengths), np.uint64),
            "text_bytes": lengths,
            "split_hash": random.integers(0, 2**64, len(lengths), np.uint64),
        }
    )


def write(table, rows_a_batch, rows_a_group):
    """Groups cut across batches, as they do in a shard."""
    file = io.BytesIO()
    writer = TokenParquet(file, np.dtype(table["input_ids"].type.value_type.to_pandas_dtype()))
    cuts = sorted({*range(0, len(table), rows_a_batch), *range(0, len(table), rows_a_group), len(table)})
    runs = []
    for start, end in pairwise(cuts):
        first = start - start % rows_a_batch
        batch = table.slice(first, rows_a_batch)
        lists = batch["input_ids"].chunk(0)
        ids = Ragged(offsets_of(lists.value_lengths()), lists.flatten().to_numpy())
        rows = Rows.of(ids, "诗 'a'", batch.drop_columns(["input_ids", "source"]))
        runs.append(Run(rows, start - first, end - first))
        if end % rows_a_group == 0 or end == len(table):
            writer.write_group(runs)
            runs = []
    writer.finish()
    return file.getvalue()


@settings(max_examples=60)
@given(
    lengths=st.lists(
        st.integers(1, 20) | st.sampled_from([63, 64, 65, 1024, 20_000]), min_size=1, max_size=70
    ),
    paths=st.lists(st.text(max_size=300), min_size=1, max_size=3),
    dtype=st.sampled_from([np.uint16, np.uint32]),
    rows_a_batch=st.integers(1, 80),
    rows_a_group=st.integers(1, 80),
)
def test_any_rows_come_back(tmp_path_factory, lengths, paths, dtype, rows_a_batch, rows_a_group):
    table, path = table_of(lengths, paths, dtype), tmp_path_factory.getbasetemp() / "shard.parquet"
    path.write_bytes(write(table, rows_a_batch, rows_a_group))
    assert pq.read_table(path, page_checksum_verification=True).equals(table)
    assert pq.read_metadata(path).num_row_groups == -(-len(table) // rows_a_group)
    with duckdb.connect() as connection:
        found = connection.execute("select * from read_parquet(?)", [str(path)]).fetchall()
    assert found == [tuple(row.values()) for row in table.to_pylist()]


def test_its_schema_is_that_of_arrows_own_writer_so_shards_of_both_mix():
    table, theirs = table_of([3, 4], ["a"], np.uint16), io.BytesIO()
    pq.write_table(table, theirs)
    assert pq.ParquetFile(io.BytesIO(write(table, 2, 2))).schema.equals(pq.ParquetFile(theirs).schema)


def test_a_flipped_bit_fails_its_pages_checksum():
    content = bytearray(write(table_of([5000], ["a"], np.uint16), 1, 1))
    content[2000] ^= 1
    with pytest.raises(OSError, match="CRC"):
        open_parquet(io.BytesIO(content)).read()
