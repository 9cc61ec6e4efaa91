"""Sources of pairs: what is read, which split it gets, and what is refused."""

import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmcore import Dataset
from lmcore.commands.find import find
from lmcore.commands.init.drafting import write_starter
from lmcore.commands.inspection import Amounts, inspect_dataset, inspect_recipe
from lmcore.dataset import pairs as stored_pairs
from lmcore.dataset.pairs import PairReader
from lmcore.dataset.verification import find_problems
from lmcore.errors import InputError
from lmcore.preparation.pair_tables import PairTableJob
from lmcore.recipe import load_recipe
from lmcore.vision.media import MediaJob

from support import PROSE, plan, prepare, record_jobs, write_files, write_picture, write_recipe, write_rows


def recipe_in(folder, source=(), **keys):
    sources = {"docs": {"path": "data", "kind": "pairs", **dict(source)}}
    return write_recipe(folder, **{"sources": sources, "split": {"validation": 0}} | keys)


def pairs_of(folder, split=None, source="docs"):
    """Each item is its text, after the number of each picture that `write_picture` drew."""
    dataset = Dataset.open(folder / "out")
    assert find_problems(dataset) == []
    reader = PairReader(dataset.store, dataset.manifest, split, None, source)

    def shown(item):
        numbers = [int(medium.load().pixels[0, 0, 0, 0]) for medium in item.media]
        return (*numbers, item.text) if numbers else item.text

    return [[shown(item) for item in reader.pair(number).pair.items] for number in range(len(reader))]


def numbered(count, start=0):
    return [{"query": f"question {n}", "positive": f"answer {n}"} for n in range(start, start + count)]


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"query": "q", "positive": "p", "negatives": ["a", "", "b"]}, {}, [["q", "p", "a", "b"]]),
        ({"Anchor": "q", "Positive": "p", "negative_1": "a", "negative_2": "b"}, {}, [["q", "p", "a", "b"]]),
        ({"query": "q", "pos": ["p", "r"], "neg": "a"}, {}, [["q", "p", "a"], ["q", "r", "a"]]),
        ({"title": "q", "lines": ["p", "r"]}, {"query": "title", "positive": "lines"}, [["q", "p\nr"]]),
        (
            {"query": {"text": "q", "image": "1.png"}, "positive": {"image": ["2.png", "1.png"]}},
            {},
            [[(1, "q"), (2, 1, "")]],
        ),
        ({"query": {"text": "1.png"}, "positive": "2.png"}, {}, [["1.png", (2, "")]]),
        ({"file_name": "1.png", "captions": ["p", "r"]}, {}, [[(1, ""), "p"], [(1, ""), "r"]]),
        ({"image": "1.png", "text": "p"}, {"query": "text"}, [["p", (1, "")]]),
        ({"query": "q", "positive": '["a", "b"]'}, {}, [["q", '["a", "b"]']]),
        ({"query": "q", "positive": {"file_name": "a.md", "text": "p"}}, {}, [["q", "p"]]),
        ({"query": "q", "image": "1.png"}, {}, [["q", (1, "")]]),
    ],
)
def test_the_usual_forms_of_a_pair(tmp_path, row, columns, expected):
    for number in (1, 2):
        write_picture(tmp_path / f"data/{number}.png", number)
    write_rows(tmp_path / "data/a.jsonl", [row])
    prepare(recipe_in(tmp_path, {"columns": columns}))
    assert pairs_of(tmp_path) == expected


def test_every_container_of_captioned_pictures_gives_the_same_pairs(tmp_path):
    pictures = [write_picture(tmp_path / f"loose/data/{n}.png", n) for n in range(3)]
    for n, picture in enumerate(pictures):
        picture.with_suffix(".txt").write_text(f"number {n}\n")
    for name in ("tar", "parquet"):
        (tmp_path / name / "data").mkdir(parents=True)
    with tarfile.open(tmp_path / "tar/data/a.tar", "w") as archive:
        archive.add(tmp_path / "loose/data", "")
    rows = [
        {"photo": {"bytes": path.read_bytes(), "path": None}, "says": f"number {n}"}
        for n, path in enumerate(pictures)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "parquet/data/a.parquet")
    shutil.copytree(tmp_path / "loose/data", tmp_path / "csv/pictures")
    write_files(
        tmp_path / "csv/data", {"a.csv": "photo,says\n" + "".join(f"{n}.png,number {n}\n" for n in range(3))}
    )
    named = {"columns": {"query": "photo", "positive": "says"}}
    for name, source in {
        "loose": {},
        "tar": {},
        "parquet": named,
        "csv": named | {"root": "pictures"},
    }.items():
        prepare(recipe_in(tmp_path / name, source))
        assert pairs_of(tmp_path / name) == [[(n, ""), f"number {n}"] for n in range(3)], name


def test_pairs_are_counted_cleaned_masked_shown_and_found(tmp_path):
    rows = [*numbered(3), *numbered(1), {"query": " ", "positive": "p"}, {"query": "a", "positive": "b"}]
    rows += [
        {"query": "where to write", "positive": "to ann@corp.io", "negatives": ["a red herring"], "score": 1}
    ]
    rows += [{"query": {"image": "gone.png"}, "positive": "a lost picture"}, {"question": "q"}]
    write_rows(tmp_path / "data/a.jsonl", rows)
    recipe = recipe_in(
        tmp_path, bad_records="skip", clean={"dedup": "exact", "min_chars": 5, "pii": ["email"]}
    )
    assert (
        inspect_recipe(load_recipe(recipe), Amounts()).documents[0].text
        == "query: question 0\npositive: answer 0"
    )
    summary = prepare(recipe)
    assert summary["documents"]["dropped"] == {"bad_record": 2, "duplicate": 1, "empty": 1, "too_short": 1}
    assert (summary["pairs"], summary["unused_columns"]) == (
        {"train": 4, "validation": 0},
        ["score", "question"],
    )
    assert "ann@" not in str(pairs_of(tmp_path))
    assert (
        inspect_dataset(Dataset.open(tmp_path / "out"), Amounts())
        .documents[3]
        .text.endswith("negative: a red herring")
    )
    for _ in range(2):
        assert [(hit.path, hit.line) for hit in find(str(tmp_path / "out"), "RED herring", []).documents] == [
            ("a.jsonl", 7)
        ]
        shutil.rmtree(tmp_path / "out/cache", ignore_errors=True)


def test_a_row_that_is_labelled_as_no_match_is_no_pair(tmp_path):
    write_files(tmp_path / "data", {"a.csv": "query,positive,label\nq,right,1\nq,wrong,0\n"})
    assert prepare(recipe_in(tmp_path))["documents"]["dropped"]["no_match"] == 1
    assert pairs_of(tmp_path) == [["q", "right"]]


def test_only_exact_copies_of_a_pair_are_duplicates(tmp_path):
    rows = [{"query": query, "positive": PROSE} for query in ("where", "when")]
    write_rows(tmp_path / "data/a.jsonl", rows)
    picture = write_picture(tmp_path / "data/1.png", 1).name
    write_rows(tmp_path / "data/b.jsonl", [rows[0], {"query": "what", "positive": {"image": picture}}])
    assert prepare(recipe_in(tmp_path, clean={"dedup": "near"}))["documents"]["dropped"] == {
        "empty": 0,
        "duplicate": 1,
    }


def test_a_query_is_in_one_split_and_new_files_move_nothing(tmp_path, monkeypatch):
    write_rows(
        tmp_path / "data/a.jsonl", [row | {"positive": [row["positive"], "another"]} for row in numbered(60)]
    )
    recipe = recipe_in(tmp_path, split={"validation": 0.3, "by": "tail"})
    prepare(recipe)
    train, held_out = ({pair[0] for pair in pairs_of(tmp_path, split)} for split in ("train", "validation"))
    assert len(held_out) > 8 and train.isdisjoint(held_out)
    assert plan(load_recipe(recipe))["up_to_date"]

    write_picture(tmp_path / "data/1.png", 1)
    write_rows(tmp_path / "data/b.jsonl", [*numbered(60), {"query": "q", "positive": {"image": "1.png"}}])
    assert plan(load_recipe(recipe))["stages"]["load documents"] == 1
    loaded, decoded = record_jobs(monkeypatch, PairTableJob), record_jobs(monkeypatch, MediaJob)
    prepare(recipe)
    assert {pair[0] for pair in pairs_of(tmp_path, "validation")} - {"q"} == held_out
    prepare(recipe, "embedding.instruction=Find it", "train.seq_length=99")
    assert (loaded, decoded) == (["docs: b.jsonl"], ["1.png"])
    assert prepare(recipe, "embedding.size=32")["changed"]
    assert (len(loaded), len(decoded)) == (1, 2)


def test_a_held_out_picture_is_not_trained_on_even_as_a_negative(tmp_path):
    for n in range(40):
        write_picture(tmp_path / f"data/{n}.png", n)
    rows = [
        {"query": "q", "positive": {"image": f"{n}.png"}, "negatives": [{"image": f"{(n + 1) % 40}.png"}]}
        for n in range(40)
    ]
    write_rows(tmp_path / "data/a.jsonl", rows)
    summary = prepare(recipe_in(tmp_path, split={"validation": 0.3}))
    held_out = {pair[1] for pair in pairs_of(tmp_path, "validation")}
    trained = pairs_of(tmp_path, "train")
    assert summary["documents"]["kept"] == 40 and len(held_out) > 4
    assert held_out.isdisjoint(item for pair in trained for item in pair)
    assert any(len(pair) == 3 for pair in trained)


def test_what_a_source_holds_out_is_dropped_from_the_others(tmp_path):
    for folder, numbers in {"data": (1, 2), "test": (2, 3)}.items():  # the same names, for other pictures
        rows = [
            {"query": {"image": write_picture(tmp_path / f"{folder}/{i}.png", n).name}, "positive": folder}
            for i, n in enumerate(numbers)
        ]
        write_rows(
            tmp_path / folder / "a.jsonl",
            rows + [{"query": f"question {n}", "positive": folder} for n in numbers],
        )
    sources = {
        "docs": {"path": "data", "kind": "pairs"},
        "test": {"path": "test", "kind": "pairs", "split": "validation"},
    }
    assert prepare(recipe_in(tmp_path, sources=sources))["documents"]["dropped"]["held_out"] == 2
    assert pairs_of(tmp_path) == [[(1, ""), "data"], ["question 1", "data"]]
    assert [pair[0] for pair in pairs_of(tmp_path, "validation", "test")] == [
        (2, ""),
        (3, ""),
        "question 2",
        "question 3",
    ]


def test_an_epoch_takes_each_pair_once_and_reads_each_row_group_once(tmp_path, monkeypatch):
    monkeypatch.setattr("lmcore.preparation.pairs.ROW_GROUP_PAIRS", 8)
    monkeypatch.setattr(stored_pairs, "GROUPS_PER_WINDOW", 4)
    write_rows(tmp_path / "data/a.jsonl", numbered(300))
    prepare(recipe_in(tmp_path))
    dataset = Dataset.open(tmp_path / "out")
    reader = PairReader(dataset.store, dataset.manifest, "train", 0, "docs")
    first = [reader.pair(number).line for number in range(300)]
    assert reader._group.cache_info().misses == 38
    assert sorted(first) == list(range(1, 301))
    assert len({(line - 1) // 8 for line in first[:16]}) > 2
    assert first != [reader.pair(number).line for number in range(300, 600)]


@pytest.mark.parametrize(
    ("row", "source", "keys", "message"),
    [
        (
            {"title": "q", "body": "p"},
            {},
            {},
            r"line 1: there is no field 'query'. Fields found: 'title', 'body'",
        ),
        ({"query": "q", "positive": {"body": "p"}}, {}, {}, "should have `text`, `image` or `video`"),
        (
            {"query": "q", "positive": {"image": "https://me:pw@example.com/a.png"}},
            {},
            {},
            r"^(?!.*pw@).*is a URL",
        ),
        ({"query": "q", "positive": {"image": "../a.png"}}, {}, {}, "leads outside .* set `root`"),
        ({"query": "q", "positive": "\ud83d"}, {}, {}, "line 1: its bytes are not valid"),
        (None, {"columns": {"negatives": "wrong"}}, {}, "columns.negatives names 'wrong'"),
        (None, {"columns": {"messages": "m"}}, {}, "column 'messages'"),
        (None, {"text": "body"}, {}, "named in `columns`"),
        (None, {}, {"vision": {"path": "data"}}, "vision is not of pairs"),
        (None, {}, {"evaluate": {"set": "data"}}, "split: validation"),
        (
            None,
            {"kind": "text"},
            {"embedding": {"size": 32}},
            "`embedding` is for sources with `kind: pairs`",
        ),
    ],
)
def test_mistakes_are_named(tmp_path, row, source, keys, message):
    write_rows(tmp_path / "data/a.jsonl", [row] if row else numbered(1))
    with pytest.raises(InputError, match=message):
        prepare(recipe_in(tmp_path, source, **keys))


def test_init_writes_a_recipe_for_pairs(tmp_path):
    write_picture(tmp_path / "data/1.png", 1)
    write_rows(
        tmp_path / "data/train.jsonl", [*numbered(30), {"query": {"image": "1.png"}, "positive": "dark"}]
    )
    table = 'query,positive,negatives\ncafé,thé,"[""eau""]"\n'
    write_files(tmp_path / "data", {"test.csv": table, "about.md": "These are pairs."})
    starter = write_starter(str(tmp_path / "data"), tmp_path / "recipe.yaml")
    assert "about.md: the other files are pairs" in starter.left_out[0]
    assert prepare(tmp_path / "recipe.yaml", "output=out")["pairs"] == {"train": 31, "validation": 1}
    assert pairs_of(tmp_path, "validation", None) == [["café", "thé", "eau"]]
