"""Vision samples go through the same cleaning and mixing as documents."""

import shutil

import pyarrow.parquet as pq
import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.commands.inspection import Amounts, inspect_dataset
from lmcore.dataset.dropped import dropped_examples
from lmcore.dataset.verification import find_problems
from lmcore.recipe import load_recipe
from lmcore.training.order import Order

from support import PROSE, plan, prepare, sentences, write_jsonl, write_picture, write_recipe, write_rows


@pytest.fixture
def build(tmp_path):
    """Prepares a table, and returns the lines that were kept and the drops by reason."""
    for number in range(3):
        write_picture(tmp_path / f"{number}.png", number)

    def build(rows, clean, *overrides):
        write_rows(tmp_path / "table.jsonl", rows)
        vision = {"path": "table.jsonl", "size": 32}
        recipe = write_recipe(tmp_path, sources=None, vision=vision, clean=clean, split={"validation": 0})
        summary = prepare(recipe, *overrides)
        assert find_problems(Dataset.open(tmp_path / "out")) == []
        assert plan(load_recipe(recipe, overrides=overrides))["up_to_date"]
        assert "score" not in summary["unused_columns"] or not overrides
        return pq.read_table(tmp_path / "out/dataset/vision/train")["line"].to_pylist(), summary["vision"][
            "dropped"
        ]

    return build


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_a_sample_is_a_copy_only_if_its_words_and_its_pixels_are(build, tmp_path, dedup):
    shutil.copy(tmp_path / "0.png", tmp_path / "copy.png")
    caption = " ".join(sentences(9))
    rows = [
        {"image": "0.png", "text": caption},
        {"image": "1.png", "text": caption},
        {"image": "0.png", "text": caption, "prompt": "What?"},
        {"image": "copy.png", "text": caption},
        {"image": ["0.png", "1.png"], "text": caption},
        {"image": ["1.png", "0.png"], "text": caption},
    ]
    assert build(rows, {}) == ([1, 2, 3, 4, 5, 6], {})
    assert build(rows, {"dedup": dedup}) == ([1, 2, 3, 5, 6], {"duplicate": 1})
    (example,) = dropped_examples(Dataset.open(tmp_path / "out"), "duplicate")
    assert (example.origin, example.kept.origin) == (
        "vision: table.jsonl, line 4",
        "vision: table.jsonl, line 1",
    )


def test_filters_apply_to_samples_when_asked(build, tmp_path):
    (tmp_path / "mine.py").write_text("def keep(text):\n    return 'stock photo' not in text\n")
    (tmp_path / "exam.txt").write_text("Which way does the red square move?")
    rows = [
        {"image": "0.png", "text": "a red circle", "score": 0.9},
        {"image": "1.png", "text": "a blue square", "score": 0.1},
        {"image": "2.png", "text": "a stock photo", "score": 0.9},
        {"image": "2.png", "text": "dog", "score": 0.9},
        {"image": "1.png", "prompt": "Which way does the red square move?", "text": "left", "score": 0.9},
    ]
    clean = {"filters": ["score >= 0.5", "mine:keep"], "min_chars": 5, "decontaminate": "exam.txt"}
    assert build(rows, clean) == ([1, 2, 3, 4, 5], {})
    dropped = {"score": 1, "mine:keep": 1, "too_short": 1, "contaminated": 1}
    assert build(rows, clean, "vision.filters=true") == ([1], dropped)
    with pytest.raises(InputError, match=r"no usable sample: all were dropped \(5 too_short"):
        build(rows, {"min_chars": 500}, "vision.filters=true")


def test_a_filter_that_rewrites_a_sample_is_refused_and_not_ignored(build, tmp_path):
    (tmp_path / "mine.py").write_text("def mask(text):\n    return text.replace('Ann', '***')\n")
    assert build([{"image": "0.png", "text": "a dog"}], {"filters": "mine:mask"}, "vision.filters=true") == (
        [1],
        {},
    )
    with pytest.raises(InputError, match="mine:mask rewrote a vision sample"):
        build([{"image": "0.png", "text": "Ann's dog"}], {"filters": "mine:mask"}, "vision.filters=true")


@pytest.mark.parametrize("weight", [0.1, 0.8])
def test_a_weight_is_the_samples_share_of_the_training_tokens(tmp_path, weight):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(200))
    write_picture(tmp_path / "0.png", 0)
    write_rows(tmp_path / "table.jsonl", [{"image": "0.png", "text": f"{n:03}"} for n in range(20)])
    vision = {"path": "table.jsonl", "size": 32, "weight": weight}
    prepare(recipe := write_recipe(tmp_path, vision=vision, split={"validation": 0}))
    dataset, train = Dataset.open(tmp_path / "out"), load_recipe(recipe).train
    samples, windows, _ = Order(dataset, train).deal(0, 100_000)
    sample_tokens = len(samples) * dataset.manifest.samples[0].tokens / 20
    assert sample_tokens / (sample_tokens + len(windows) * train.seq_length) == pytest.approx(
        weight, abs=0.001
    )
    with pytest.raises(InputError, match=r"weights add up to 1\.\d"):
        load_recipe(recipe, overrides=["sources.docs.weight=0.95", "sources.more.path=data"])


def test_two_pictures_may_share_an_answer_across_the_splits(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(5))
    for number in range(20):
        write_picture(tmp_path / f"pictures/{number}.png", number).with_suffix(".txt").write_text(PROSE)
    vision = prepare(
        write_recipe(tmp_path, vision={"path": "pictures", "size": 32}, split={"validation": 0.5})
    )["vision"]
    assert (vision["kept"], vision["train"] > 0, vision["validation"] > 0) == (20, True, True)


def test_the_pictures_of_filtered_samples_are_neither_read_nor_published(build, tmp_path):
    rows = [
        {"image": "0.png", "text": "fine", "score": 1},
        {"image": "1.png", "text": "unsafe", "score": 0},
        {"image": "gone.png", "text": "unsafe", "score": 0},
        {"image": "0.png", "text": "also unsafe", "score": 0},
    ]
    assert build(rows, {"filters": "score > 0"}, "vision.filters=true") == ([1], {"score": 3})
    assert pq.read_table(tmp_path / "out/dataset/media").num_rows == 1
    assert (
        inspect_dataset(Dataset.open(tmp_path / "out"), Amounts(), source="vision").dataset.vision.kept == 1
    )


def test_every_broken_sample_is_listed_though_it_is_a_copy(build, tmp_path):
    rows = [{"image": "0.png", "text": "fine"}, *[{"image": "gone.png", "text": "lost"}] * 2]
    assert build(rows, {"dedup": "exact"}, "bad_records=skip") == ([1], {"bad_record": 2})
    assert len((tmp_path / "out/dataset/bad_records.jsonl").read_text().splitlines()) == 2
