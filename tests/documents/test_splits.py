import pytest

from lmcore import Dataset
from lmcore.documents import loading

from support import prepare, sentences, write_jsonl, write_recipe


def texts(folder, split=None):
    return list(Dataset.open(folder / "out").documents(split))


def test_hashed_splits_keep_copies_together_and_never_move(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(1000))
    recipe = write_recipe(tmp_path, split={"validation": 0.2})
    prepare(recipe)
    held = set(texts(tmp_path, "validation"))
    assert 150 < len(held) < 250
    write_jsonl(tmp_path / "data/0.jsonl", sentences(1000, start=500))
    prepare(recipe)
    assert set(texts(tmp_path, "validation")) & set(sentences(1000)) == held
    assert not set(texts(tmp_path, "validation")) & set(texts(tmp_path, "train"))


def test_a_tail_split_cuts_a_long_document_at_a_line_end(tmp_path):
    lines = [f"line {n:03}\n" for n in range(100)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text("".join(lines))
    summary = prepare(write_recipe(tmp_path, split={"validation": 0.104, "by": "tail"}))
    assert texts(tmp_path) == ["".join(lines[:90]), "".join(lines[90:])]
    assert texts(tmp_path, "validation") == ["".join(lines[90:])]
    assert summary["documents"]["read"] == summary["documents"]["kept"] == 1


def test_a_tail_split_holds_out_the_end_of_each_file_in_whole_documents(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"data/{name}.jsonl", [f"{name}\n{n:02}" for n in range(21)])
    prepare(write_recipe(tmp_path, split={"validation": 0.1, "by": "tail"}))
    assert texts(tmp_path, "validation") == ["a\n19", "a\n20", "b\n19", "b\n20"]


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_a_tail_split_spans_the_parts_of_a_large_file(tmp_path, monkeypatch, share):
    monkeypatch.setattr(loading, "PART_BYTES", 1000)
    monkeypatch.setattr(loading, "BATCH_ROWS", 30)
    documents = [f"document {n:04}" for n in range(1000)]
    write_jsonl(tmp_path / "data/a.jsonl", documents)
    prepare(write_recipe(tmp_path, split={"validation": share, "by": "tail"}))
    assert len(Dataset.open(tmp_path / "out").manifest.tokens) > 10
    assert texts(tmp_path, "validation") == documents[-int(1000 * share) :]
    assert texts(tmp_path, "train") == documents[: -int(1000 * share)]
