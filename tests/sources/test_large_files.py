"""Large files and records: bounded memory, stated limits and spans."""

import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sample_files import chunked, columnar, items, jsonl, prepare_file

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.sources import fingerprints
from lmcore.sources.listing import list_files
from lmcore.sources.readers import read_records, streams
from lmcore.sources.readers.compression import zstd
from lmcore.sources.readers.records import BATCH_BYTES, Broken, Record, Request


def test_long_text_is_cut_at_line_ends(tmp_path):
    line = "x" * 999 + "\n"
    (tmp_path / "a.txt").write_text(line * 10_000)
    found = [(number, len(text)) for number, text in items(tmp_path / "a.txt", Request())]
    assert found == [(1, 4_194_000), (4195, 4_194_000), (8389, 1_612_000)]


@pytest.mark.parametrize(
    ("name", "start", "record", "end"),
    [
        ("a.jsonl", "", '{"text": "%s"}\n', ""),
        ("a.json", "[", '"%s",', '""]'),
        ("a.csv", "text\n", "%s\n", ""),
        ("a.txt", "", "%s\n", ""),
    ],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, start, record, end):
    (tmp_path / name).write_text(start + record % ("x" * 10_000) * 8000 + end)
    tracemalloc.start()
    size = sum(len(text) for _, text in items(tmp_path / name, Request()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size >= 80_000_000 > 2 * peak


def test_a_record_of_64_million_characters(tmp_path):
    summary = prepare_file(
        tmp_path, "a.jsonl", '{"text": "' + "word " * 12_800_000 + '"}\n', "split.validation=0"
    )
    assert summary["tokens"]["train"] == 64_000_001


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.csv", 'text\n"')]
)
def test_a_record_over_the_limit_is_refused_without_reading_it_all(tmp_path, name, start):
    four_gib = zstd.compress(start.encode()) + zstd.compress(b"x" * (16 << 20)) * 256
    with pytest.raises(InputError, match="256 MiB"):
        prepare_file(tmp_path, name + ".zst", four_gib + b"this would be an error if it were reached")


def test_a_line_over_the_limit_can_be_skipped(monkeypatch):
    monkeypatch.setattr(streams, "MAX_RECORD_BYTES", 10)
    blocks = list(streams.line_blocks(chunked(b"a\nb\n" + b"x" * 30 + b"\nc\n", 3)))
    assert [block[:1] if isinstance(block, Broken) else block for block in blocks] == [
        (1, b"a\nb\n"),
        (3,),
        (4, b"c\n"),
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_large_file_is_read_in_spans_that_keep_their_line_numbers(tmp_path, monkeypatch, name):
    rows = [{"text": f"{n} " + bytes(range(n % 50, 256)).hex() * 40} for n in range(1, 101)]
    monkeypatch.setattr("lmcore.sources.units.GROUP_LENGTHS", ())
    monkeypatch.setattr(fingerprints, "SPAN_BYTES", 20_000 if name == "a.parquet" else 300_000)
    prepare_file(
        tmp_path,
        name,
        jsonl(rows) if name == "a.jsonl" else columnar(pq.ParquetWriter, rows),
        "split.validation=0",
    )
    dataset = Dataset.open(tmp_path / "out")
    assert len(dataset.manifest.tokens) > 4
    assert [row["line"] for row in dataset.rows()] == list(range(1, 101))
    assert list(dataset.documents()) == [row["text"] for row in rows]


def write_arrow(table, path, **options):
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)


REPEATING = {
    "parquet": lambda table, path: pq.write_table(table, path, compression="zstd", store_schema=False),
    "categorical parquet": pq.write_table,
    "arrow": write_arrow,
}


@pytest.mark.parametrize("kind", REPEATING)
def test_rows_that_repeat_are_read_in_batches_of_bounded_bytes(tmp_path, kind):
    text = pa.DictionaryArray.from_arrays(pa.array([0] * 200), pa.array(["x" * 1_000_000]))
    REPEATING[kind](pa.table({"text": text}), str(tmp_path / "a"))
    before, most, rows = pa.total_allocated_bytes(), 0, 0
    tracemalloc.start()
    for item in read_records(list_files([str(tmp_path)]).files[0], Request()):
        most = max(most, pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0])
        rows += 1 if isinstance(item, Record) else len(item.text)
    tracemalloc.stop()
    assert rows == 200
    assert most < 10 * BATCH_BYTES
