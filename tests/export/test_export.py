"""Each export is read back as its own trainer reads it."""

import pickle
import struct

import numpy as np
import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.export.writing import export_once

from support import prepare, sentences, write_jsonl, write_recipe


def make(folder, unused_ids=0):
    """With `unused_ids`, every id of the text is at least that large."""
    (folder / "vocab.txt").write_text("".join(f"unused{n}\n" for n in range(unused_ids)) + "D\n")
    write_jsonl(folder / "a/1.jsonl", sentences(60))
    write_jsonl(folder / "b/1.jsonl", sentences(30, start=100))
    sources = {"a": {"path": "a", "weight": 1}, "b/ b": {"path": "b", "weight": 3}}
    tokenizer = {"type": "char", "path": "vocab.txt"}
    prepare(write_recipe(folder, sources=sources, tokenizer=tokenizer, split={"validation": 0.2}))
    return Dataset.open(folder / "out")


def documents(dataset, split, source=None):
    return [row["input_ids"].tolist() for row in dataset.rows(split, source)]


def read_megatron(prefix):
    with open(f"{prefix}.idx", "rb") as index:
        assert index.read(9) == b"MMIDIDX\x00\x00"
        version, code, sequences, boundaries = struct.unpack("<QBQQ", index.read(25))
        lengths = np.fromfile(index, np.int32, sequences)
        pointers = np.fromfile(index, np.int64, sequences)
        assert np.fromfile(index, np.int64, boundaries).tolist() == list(range(sequences + 1))
        assert (version, index.read()) == (1, b"")
    dtype = {8: np.uint16, 4: np.int32}[code]
    rows = zip(lengths, pointers, strict=True)
    return dtype, [
        np.fromfile(f"{prefix}.bin", dtype, length, offset=pointer).tolist() for length, pointer in rows
    ]


def test_nanogpt(tmp_path):
    dataset = make(tmp_path, 40_000)
    export_once(dataset, tmp_path / "bin", "bin")
    for name, split in (("train.bin", "train"), ("val.bin", "validation")):
        ids = np.memmap(tmp_path / "bin" / name, np.uint16, "r")
        assert ids.tolist() == [id for document in documents(dataset, split) for id in document]
    meta = pickle.loads((tmp_path / "bin/meta.pkl").read_bytes())
    assert (meta["vocab_size"], meta["itos"][meta["stoi"]["D"]]) == (dataset.tokenizer.vocab_size, "D")


def test_nanogpt_refuses_ids_that_would_wrap(tmp_path):
    with pytest.raises(InputError, match="16-bit"):
        export_once(make(tmp_path, 65_536), tmp_path / "bin", "bin")
    assert not (tmp_path / "bin").exists()


@pytest.mark.parametrize(("unused_ids", "dtype"), [(0, np.uint16), (70_000, np.int32)])
def test_megatron_with_its_blend(tmp_path, unused_ids, dtype):
    dataset = make(tmp_path, unused_ids)
    export_once(dataset, tmp_path / "blend", "megatron")
    for name, split in (("blend-validation.txt", "validation"), ("blend.txt", "train")):
        blend = (tmp_path / "blend" / name).read_text().split()
        expected = [(dtype, documents(dataset, split, source)) for source in ("a", "b/ b")]
        assert list(map(read_megatron, blend[1::2])) == expected
    assert list(map(float, blend[::2])) == [0.25, 0.75]


def test_tfrecord(tmp_path):
    import tensorflow as tf

    dataset = make(tmp_path, 70_000)
    export_once(dataset, tmp_path / "records", "tfrecord")
    records = tf.data.TFRecordDataset(sorted(map(str, tmp_path.glob("records/train-*.tfrecord"))))
    features = {"input_ids": tf.io.RaggedFeature(tf.int64)}
    found = [tf.io.parse_single_example(record, features)["input_ids"].numpy().tolist() for record in records]
    assert found == documents(dataset, "train")


def test_an_export_replaces_only_its_own_files(tmp_path):
    dataset = make(tmp_path)
    for taken in ("a", "out"):
        with pytest.raises(InputError, match="Choose a new or empty folder"):
            export_once(dataset, tmp_path / taken, "bin")
    export_once(dataset, tmp_path / "to", "megatron")
    (tmp_path / "to/notes.txt").write_text("mine")
    export_once(dataset, tmp_path / "to", "bin")
    assert sorted(path.name for path in tmp_path.glob("to/[!.]*")) == [
        "meta.pkl",
        "notes.txt",
        "train.bin",
        "val.bin",
    ]
