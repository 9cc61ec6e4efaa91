import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.commands.init.drafting import write_starter

from support import prepare, sentences, write_jsonl


def start(folder, path="data"):
    chosen = write_starter(str(folder / path), folder / "recipe.yaml")
    return chosen, prepare(folder / "recipe.yaml"), Dataset.open(folder / "out/recipe")


@pytest.mark.parametrize(
    ("name", "documents", "field", "split", "tokenizer"),
    [
        ("poetry", 24_568, "内容", "document", "char"),
        ("poetry-json", 2366, "paragraphs", "document", "char"),
        ("shakespeare", 1, None, "tail", "bpe"),
        ("web", 495, "text", "document", "bpe"),
        ("wiki", 278, "text", "document", "bpe"),
    ],
)
def test_real_folders_get_a_recipe_that_runs(tmp_path, shared, name, documents, field, split, tokenizer):
    chosen, summary, _ = start(tmp_path, shared / "data" / name)
    (source,) = chosen.sources.values()
    assert (source.get("text"), chosen.split["by"], chosen.tokenizer["type"]) == (
        field,
        split,
        tokenizer,
    )
    assert summary["documents"]["read"] == documents
    assert summary["tokens"]["validation"] > 0


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("床前明月光，疑是地上霜。举头望明月，低头思故乡。", "gbk"),
        ("Le garçon a mangé une crème brûlée à côté de la fenêtre.", "cp1252"),
        (
            "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.",
            "cp1251",
        ),
        ("吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。", "shift_jis"),
        ("Plain words, with no mark in front of them.", "utf-16-le"),
    ],
)
def test_a_likely_encoding_is_chosen_and_shown(tmp_path, text, encoding):
    (tmp_path / "data").mkdir()
    texts = [f"{text} {number}" for number in range(20)]
    rows = "".join(f"1;{one}\r\n" for one in texts)
    (tmp_path / "data/a.csv").write_bytes(f"id;body\r\n{rows}".encode(encoding))
    chosen, _, dataset = start(tmp_path)
    assert set(dataset.documents()) == set(texts)
    assert "check that this reads well" in chosen.notes[0]


def test_a_mixed_folder_becomes_several_sources(tmp_path):
    for name in ("train", "valid"):
        write_jsonl(tmp_path / f"data/news/{name}.jsonl", sentences(5), field="article: body")
    write_jsonl(tmp_path / "data/blood test.jsonl", sentences(3))
    (tmp_path / "data/null.csv").write_text("id,yes\n1,some words\n")
    (tmp_path / "data/cover.png").write_bytes(b"\x89PNG")
    chosen, summary, _ = start(tmp_path)
    assert sorted((s["read"], s["split"] or "") for s in summary["sources"].values()) == [
        (1, ""),
        (3, ""),
        (5, ""),
        (5, "validation"),
    ]
    assert chosen.passed_over_because == {str(tmp_path / "data/cover.png"): "a picture"}


def test_init_refuses_to_guess_a_header_or_replace_a_recipe(tmp_path):
    (tmp_path / "a.csv").write_text("1,The first one.\n2,The second one.\n")
    with pytest.raises(InputError, match="Add a header row"):
        write_starter(str(tmp_path / "a.csv"), tmp_path / "recipe.yaml")
    with pytest.raises(InputError, match="--force"):
        write_starter(str(tmp_path), tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"a.csv": "text\nfirst part; second\nthird part; fourth\n"},
            ["first part; second", "third part; fourth"],
        ),
        (
            {"a.jsonl": '{"id": "c0", "messages": [{"role": "user", "content": "Hello there"}]}'},
            ["Hello there"],
        ),
        ({"a.txt": '{"body": "one"}\n{"body": "two"}\n'}, ["one", "two"]),
        ({"a.txt": 'id\tbody\n1\tone\n2\t"t\nwo"\n3\tthree\n'}, ["one", "t\nwo", "three"]),
        (
            {
                "a.json": '{"title": "Title", "body": "a"}',
                "b.json": '{"title": "T", "body": "much more text"}',
            },
            ["a", "much more text"],
        ),
        ({"a.json": '{"text": {"0": "one", "1": "two"}}'}, ["one", "two"]),
        ({"a.json": '{"version": "1.1", "data": [{"text": "one"}, {"text": "two"}]}'}, ["one", "two"]),
        (
            {"a.csv": "ham,see you at home\nspam,win a big prize\nham,call me back later\n"},
            "Add a header row",
        ),
    ],
)
def test_init_finds_the_real_text_or_says_why_not(tmp_path, files, expected):
    (tmp_path / "data").mkdir()
    for name, content in files.items():
        (tmp_path / "data" / name).write_text(content)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            start(tmp_path)
    else:
        assert sorted(start(tmp_path)[2].documents()) == sorted(expected)
