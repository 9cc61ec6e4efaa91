"""Every real sample, against counts and texts that other readers give."""

import csv
import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from transformers import AutoTokenizer

from lmcore import Dataset

from support import prepare, write_recipe

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def from_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [row["内容"] for row in csv.DictReader(file)]


def from_array(path):
    return ["\n".join(poem["paragraphs"]) for poem in json.loads(path.read_bytes())]


def from_lines(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else pa.input_stream(path).read()
    return [json.loads(line)["text"] for line in data.split(b"\n") if line]


def from_docs(path):
    return [text.strip("\n") for text in re.findall(r"<doc .*?>\n(.*?)</doc>", path.read_text(), re.DOTALL)]


def from_parquet(path):
    return pq.read_table(path)["text"].to_pylist()


def from_tfrecord(path):
    import tensorflow as tf

    examples = map(tf.train.Example.FromString, tf.data.TFRecordDataset(str(path)).as_numpy_iterator())
    return [example.features.feature["text"].bytes_list.value[0].decode() for example in examples]


# path: the recorded count of each file, another reader, the source's settings
SAMPLES = {
    "poetry": ([570, 4586, 1118, 12058, 2, 2741, 472, 3020, 1], from_csv, {"text": "内容"}),
    "poetry-json": ([1000, 1000, 366], from_array, {"text": "paragraphs"}),
    "wiki/en-doc": ([111, 66], from_docs, {}),
    "wiki/en-json": ([35], from_lines, {}),
    "wiki/zh-json": ([64], from_lines, {}),
    "wiki/wikitext-2": ([1], lambda path: [path.read_text()], {}),
    "wiki/wikitext-2-raw": ([1], lambda path: [path.read_text()], {}),
    "shakespeare": ([1], lambda path: [path.read_text()], {}),
    "web/c4-tfrecord": ([125, 125], from_tfrecord, {}),
    "web/c4-parquet": ([200], from_parquet, {}),
    "web/fineweb": ([10], from_parquet, {}),
    "web/dolma": ([10, 10], from_lines, {}),
    "web/dolma-zst": ([10], from_lines, {}),
    "web/tinystories": (
        [5],
        lambda path: path.read_text().split("<|endoftext|>")[:-1],
        {"separator": "<|endoftext|>"},
    ),
}


@pytest.fixture(scope="module")
def texts(shared):
    found = {}
    for name, (counts, read, _) in SAMPLES.items():
        files = [read(path) for path in sorted((shared / "data" / name).rglob("*")) if path.is_file()]
        assert list(map(len, files)) == counts
        found[name] = [text for file in files for text in file]
    return found


def prepared(folder, shared, tokenizer):
    sources = {name: {"path": shared / "data" / name, **sample[2]} for name, sample in SAMPLES.items()}
    prepare(write_recipe(folder, sources=sources, tokenizer=tokenizer, split={"validation": 0}))
    return Dataset.open(folder / "out")


@pytest.mark.parametrize(
    "tokenizer", [{"type": "char"}, {"vocab_size": 4096, "sample_bytes": 2_000_000}], ids=str
)
def test_every_file_gives_its_count_and_decodes_to_its_text(tmp_path, shared, texts, tokenizer):
    dataset = prepared(tmp_path, shared, tokenizer)
    for name, expected in texts.items():
        assert dataset.manifest.sources[name].read == len(expected)
        assert sorted(dataset.documents(source=name)) == sorted(expected), name


@pytest.mark.parametrize(
    "name",
    [
        "qwen3-vl",
        "openai-community/gpt2",
        SMOL,
        "google-t5/t5-small",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_shard_ids_equal_the_reference(tmp_path, shared, texts, name):
    path = str(shared / "tokenizers" / name) if name == "qwen3-vl" else name
    end = "[SEP]" if "MiniLM" in name else None
    dataset = prepared(tmp_path, shared, {"type": "pretrained", "path": path, "end_of_text": end})
    auto = AutoTokenizer.from_pretrained(path)
    if name == SMOL:
        # AutoTokenizer drops the rule for digits that this tokenizer.json has and its model was trained with.
        assert auto("a  1")["input_ids"] != dataset.tokenizer.encode("a  1")
        auto.backend_tokenizer.pre_tokenizer = tokenizers.Tokenizer.from_pretrained(name).pre_tokenizer
    end_id = auto.convert_tokens_to_ids(end or ("</s>" if "t5" in name else "<|endoftext|>"))
    for source, documents in texts.items():
        expected = auto(documents, split_special_tokens=True, return_attention_mask=False)["input_ids"]
        expected = [ids if ids[-1] == end_id else [*ids, end_id] for ids in expected]
        rows = sorted(dataset.rows(source=source), key=lambda row: (row["path"], row["line"]))
        assert [row["input_ids"].tolist() for row in rows] == expected, source
