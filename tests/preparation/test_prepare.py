import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.recipe import load_recipe

from support import prepare, sentences, write_jsonl, write_recipe


def texts(folder, split=None):
    return list(Dataset.open(folder / "out").documents(split))


def test_every_document_is_published_once_with_its_origin(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["one", "", " \n", None, "two"])
    (tmp_path / "data/deep").mkdir()
    (tmp_path / "data/deep/b.csv").write_text('id,text\n1,"three\nlines"\n2,007\n')
    (tmp_path / "data/c.txt").write_text("four\n")
    summary = prepare(write_recipe(tmp_path))
    assert summary["documents"] == {"read": 8, "kept": 5, "dropped": {"empty": 3}}

    table = pa.concat_tables(map(pq.read_table, (tmp_path / "out/dataset").rglob("*.parquet")))
    assert table.schema.field("input_ids").type.value_type == pa.uint16()
    decode = Dataset.open(tmp_path / "out").tokenizer.decode
    assert sorted(
        (r["source"], r["path"], r["line"], decode(r["input_ids"], False)) for r in table.to_pylist()
    ) == [
        ("docs", "a.jsonl", 1, "one<|endoftext|>"),
        ("docs", "a.jsonl", 5, "two<|endoftext|>"),
        ("docs", "c.txt", 1, "four\n<|endoftext|>"),
        ("docs", "deep/b.csv", 2, "three\nlines<|endoftext|>"),
        ("docs", "deep/b.csv", 4, "007<|endoftext|>"),
    ]
    assert os.readlink(tmp_path / "out/dataset") == f"versions/{summary['id']}"
    assert str(tmp_path) not in (tmp_path / "out/dataset/manifest.json").read_text()


def test_the_dataset_is_the_same_whatever_the_workers_engine_or_place(tmp_path):
    results = []
    for place, overrides in (("a", ["workers=1"]), ("b", ["workers=4", "tokenizer.engine=reference"])):
        for name in "xyz":
            write_jsonl(tmp_path / place / f"{name}/1.jsonl", sentences(300, start=ord(name) * 300))
        sources = {name: {"path": name} for name in "xyz"}
        recipe = write_recipe(tmp_path / place, sources=sources, tokenizer={"vocab_size": 300})
        id = prepare(recipe, *overrides)["id"]
        results.append(
            (id, [row["input_ids"].tolist() for row in Dataset.open(tmp_path / place / "out").rows()])
        )
    assert results[0] == results[1]


def test_the_manifest_counts_each_row_group(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", [f"{n:04}" * 250 for n in range(700)])
    prepare(write_recipe(tmp_path, split={"validation": 0}))
    (entry,) = json.loads((tmp_path / "out/dataset/manifest.json").read_text())["tokens"]
    file = pq.ParquetFile(tmp_path / "out/dataset" / entry["path"])
    actual = [
        len(file.read_row_group(n)["input_ids"].combine_chunks().flatten())
        for n in range(file.num_row_groups)
    ]
    assert entry["row_groups"] == actual == [262 * 1001, 262 * 1001, 176 * 1001]


def test_wide_ids_and_a_begin_token(tmp_path):
    vocab = {f"w{n}": n for n in range(70_000)} | {"<s>": 70_000, "</s>": 70_001}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 70_000), ("</s>", 70_001)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    write_jsonl(tmp_path / "data/a.jsonl", ["<s> w69999 </s>"])
    prepare(write_recipe(tmp_path, tokenizer={"type": "pretrained", "path": "tokenizer.json"}))
    ids = next(Dataset.open(tmp_path / "out").rows())["input_ids"]
    assert (ids.dtype, ids.tolist()) == ("uint32", [70_000, 0, 69_999, 0, 70_001])


def test_a_failed_run_leaves_the_published_version(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(5))
    recipe = write_recipe(tmp_path)
    id = prepare(recipe)["id"]
    (tmp_path / "data/b.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    with pytest.raises(InputError, match=r"b\.jsonl, line 2"):
        prepare(recipe)
    assert Dataset.open(tmp_path / "out").id == id


@pytest.mark.parametrize("tokenizer", [{"type": "char"}, {"type": "char", "path": "vocab.txt"}])
def test_nothing_but_empty_documents_is_an_error(tmp_path, tokenizer):
    (tmp_path / "vocab.txt").write_text("a\n")
    write_jsonl(tmp_path / "data/a.jsonl", ["", " "])
    with pytest.raises(InputError, match="empty"):
        prepare(write_recipe(tmp_path, tokenizer=tokenizer))
    assert not (tmp_path / "out/dataset").exists()


def test_a_recipe_in_a_folder_whose_name_is_not_utf8(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    write_jsonl(folder / "data/a.jsonl", sentences(5))
    (folder / "data/b.jsonl").write_text('{"title": "no text"}\n{"text": ""}\n')
    recipe = write_recipe(folder, bad_records="skip")
    assert [prepare(recipe)["files"]["processed"] for _ in range(2)] == [2, 0]
    assert list(Dataset.open(folder / "out").documents()) == sentences(5)
    with pytest.raises(InputError, match=r"caf\\xe9/recipe.yaml is not valid UTF-8"):
        load_recipe(recipe).check_prefect_can_name_it()
