"""Exports of the cleaned text, and the fields that go with it."""

import json
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, normalizers

from lmcore import Dataset
from lmcore.errors import DamagedError, InputError
from lmcore.export.writing import export_once

from support import PROSE, prepare, prepare_folder, write_recipe, write_rows

ROWS = [
    {
        "text": " Cafe\u0301 <|endoftext|>\r\n\u2028\x00 ",
        "id": 1,
        "source": "web",
        "meta": {"tags": ["a"], "n": 1},
    },
    {"text": "", "id": 2},
    {"text": "UPPER", "id": 3, "source": None, "meta": {"tags": "b", "n": 0.5}},
]
KEEP = ["id", "source", "meta.tags", "meta.n"]


def exported(folder, format, split="train"):
    export_once(Dataset.open(folder / "out"), folder / format, format)
    files = sorted((folder / format).glob(f"{split}-*"))
    if format == "parquet":
        return pq.read_table(files).to_pylist()
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def test_the_text_is_exact_though_the_tokenizer_loses_some(tmp_path):
    lossy = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    lossy.normalizer = normalizers.Lowercase()
    lossy.add_special_tokens(["<|endoftext|>"])
    lossy.save(str(tmp_path / "tokenizer.json"))
    write_rows(tmp_path / "data/a.jsonl", ROWS)
    tokenizer = {"type": "pretrained", "path": "tokenizer.json", "end_of_text": "<|endoftext|>"}
    prepare_folder(tmp_path, {"b.txt": "Loose"}, {"keep": KEEP}, tokenizer=tokenizer)
    names = ["text", "source", "path", "line", "id", "meta.n", "meta.tags", "record_source"]
    expected = [
        dict(zip(names, values, strict=True))
        for values in (
            (ROWS[0]["text"], "docs", "a.jsonl", 1, 1, 1, ["a"], "web"),
            ("UPPER", "docs", "a.jsonl", 3, 3, 0.5, "b", None),
            ("Loose", "docs", "b.txt", 1, None, None, None, None),
        )
    ]
    assert exported(tmp_path, "jsonl") == expected
    for row in expected[:2]:
        row["meta.tags"] = json.dumps(row["meta.tags"])
    assert exported(tmp_path, "parquet") == expected


def test_kept_fields_reach_every_shard_through_a_rewriting_filter(tmp_path):
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table({"text": [f"Menu\n{PROSE}"], "id": [7]}), tmp_path / "data/a.parquet")
    (tmp_path / "other.txt").write_text(PROSE + " Yes.")
    sources = {"a": {"path": "other.txt"}, "b": {"path": "data", "keep": "id"}}
    recipe = write_recipe(tmp_path, sources=sources, split={"validation": 0}, clean={"filters": "c4"})
    prepare(recipe)
    assert pd.read_parquet(tmp_path / "out/dataset/tokens/train")["id"].fillna(0).tolist() == [0, 7]
    assert exported(tmp_path, "jsonl")[1]["text"] == PROSE
    pq.write_table(pa.table({"text": [f"Menu\n{PROSE}"], "id": [8]}), tmp_path / "data/a.parquet")
    prepare(recipe)
    assert pd.read_parquet(tmp_path / "out/dataset/tokens/train")["id"].max() == 8
    with pytest.raises(InputError, match=r"sources\.b\.keep: no record has the field 'idd'"):
        prepare(recipe, "sources.b.keep=idd")


@pytest.mark.parametrize("by", ["document", "tail"])
def test_each_split_has_the_documents_of_its_shards(tmp_path, by):
    files = {f"{n}.txt": f"Line {n % 30}.\n" * 9 for n in range(40)}
    prepare_folder(tmp_path, files, split={"validation": 0.3, "by": by}, clean={"dedup": "exact"})
    for split in ("train", "validation"):
        texts = [row["text"] for row in exported(tmp_path, "jsonl", split)]
        assert texts and texts == list(Dataset.open(tmp_path / "out").documents(split))


def test_a_lost_cache_is_explained_and_prepare_mends_it(tmp_path):
    prepare_folder(tmp_path, {"a.txt": "Text"})
    shutil.rmtree(tmp_path / "out/cache/documents")
    with pytest.raises(DamagedError, match="lmcore prepare"):
        exported(tmp_path, "jsonl")
    prepare_folder(tmp_path, {})
    assert exported(tmp_path, "jsonl")[0]["text"] == "Text"
