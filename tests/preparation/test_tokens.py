"""The shards' Parquet, as other programs see it."""

import duckdb
import fastparquet
import pyarrow.parquet as pq
import pytest

from lmcore import Dataset
from lmcore.base.errors import DamagedError

from support import prepare, sentences, write_jsonl, write_recipe


@pytest.fixture
def shard(tmp_path, monkeypatch):
    monkeypatch.setattr("lmcore.preparation.token_shards.ROW_GROUP_TOKENS", 1000)
    monkeypatch.setattr("lmcore.documents.loading.BATCH_ROWS", 7)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.csv").write_text("\n".join(["text", *sentences(200)]))
    write_jsonl(tmp_path / "data/诗.jsonl", ["床前明月光"])
    prepare(write_recipe(tmp_path, split={"validation": 0}))
    (path,) = tmp_path.glob("out/dataset/tokens/train/*.parquet")
    return path


def test_every_column_is_plain_which_spark_and_duckdb_1_need(shard):
    metadata = pq.read_metadata(shard)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    encodings = {
        name for group in groups for n in range(group.num_columns) for name in group.column(n).encodings
    }
    assert encodings == {"PLAIN", "RLE"}  # the second is only for the nesting levels


def test_row_groups_end_at_the_first_document_past_their_size(shard, tmp_path):
    (file,) = Dataset.open(tmp_path / "out").manifest.tokens
    parquet = pq.ParquetFile(shard)
    groups = [parquet.read_row_group(n)["input_ids"].to_pylist() for n in range(parquet.num_row_groups)]
    assert [sum(map(len, group)) for group in groups] == list(file.row_groups)
    assert len(groups) > 5
    assert all(sum(map(len, group[:-1])) < 1000 <= sum(map(len, group)) for group in groups[:-1])


def test_duckdb_reads_what_lmcore_does(shard, tmp_path):
    with duckdb.connect() as connection:
        rows = connection.execute(
            "select input_ids, path, line from read_parquet(?)", [str(shard)]
        ).fetchall()
    ours = Dataset.open(tmp_path / "out").rows()
    assert rows == [(row["input_ids"].tolist(), row["path"], row["line"]) for row in ours]
    assert len(rows) == 201


def test_fastparquet_reads_a_document_that_spans_several_pages(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["short", "long " * 500_000, "last"])
    prepare(write_recipe(tmp_path, split={"validation": 0}))
    (shard,) = tmp_path.glob("out/dataset/tokens/train/*.parquet")
    with shard.open("rb") as file:
        theirs = fastparquet.ParquetFile(file).to_pandas()["input_ids"]
    assert list(map(list, theirs)) == [
        row["input_ids"].tolist() for row in Dataset.open(tmp_path / "out").rows()
    ]


def test_a_flipped_bit_fails_its_pages_checksum(shard, tmp_path):
    content = bytearray(shard.read_bytes())
    content[200] ^= 1
    shard.write_bytes(content)
    with pytest.raises(DamagedError, match="CRC"):
        list(Dataset.open(tmp_path / "out").rows())
