"""Held-out text is not trained on, and `verify` sees it if it is."""

import random

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lmcore import Dataset
from lmcore.cleaning import verdicts
from lmcore.dataset.verification import find_problems
from lmcore.documents.parts import split_hash, split_hashes, text_hashes
from lmcore.recipe import load_recipe

from support import plan, prepare, sentences, write_jsonl, write_picture, write_recipe, write_rows

HELD = {"path": "data/valid.jsonl", "split": "validation"}


def sides(folder):
    dataset = Dataset.open(folder / "out")
    assert find_problems(dataset) == []
    return [
        {text.replace("\r\n", "\n").strip().strip("\ufeff") for text in dataset.documents(split)}
        for split in ("train", "validation")
    ]


def test_a_pinned_file_inside_another_source_is_not_trained_on(tmp_path):
    write_jsonl(tmp_path / "data/train.jsonl", sentences(400))
    write_jsonl(tmp_path / "data/valid.jsonl", sentences(100, 400))
    summary = prepare(write_recipe(tmp_path, sources={"docs": {"path": "data"}, "held": HELD}))
    train, validation = sides(tmp_path)
    assert validation >= set(sentences(100, 400)) and not train & validation
    assert summary["documents"]["read"] == summary["documents"]["kept"] == 500


@pytest.mark.parametrize("ending", ["", "\n"])
def test_copies_in_another_file_are_dropped_and_verify_sees_them_if_not(tmp_path, monkeypatch, ending):
    write_jsonl(tmp_path / "data/train.jsonl", [text + ending for text in sentences(30)])
    write_jsonl(tmp_path / "data/valid.jsonl", sentences(10, 23))
    recipe = write_recipe(tmp_path, sources={"docs": {"path": "data"}, "held": HELD}, split={"validation": 0})
    assert prepare(recipe)["documents"]["dropped"]["held_out"] == 7
    assert sides(tmp_path) == [set(sentences(23)), set(sentences(10, 23))]

    monkeypatch.setattr(verdicts, "_may_hold_out_copies", lambda candidates: False)
    prepare(recipe, "output=leaky")
    (problem,) = find_problems(Dataset.open(tmp_path / "leaky"))
    assert "7 of its rows are in the validation split too" in problem


def test_white_space_around_a_text_and_its_line_ends_do_not_decide_its_split(tmp_path):
    texts = [f"{text}\nThe end." for text in sentences(60)]
    forms = ["{}", "{}\n", "\n {}\t", "\ufeff{}\u3000"]
    saved = [form.format(text) for form in forms for text in texts] + [t.replace("\n", "\r\n") for t in texts]
    write_jsonl(tmp_path / "data/a.jsonl", saved)
    assert prepare(write_recipe(tmp_path, split={"validation": 0.5}))["documents"]["kept"] == 300
    train, validation = sides(tmp_path)
    assert train | validation == set(texts) and train and validation and not train & validation


def test_text_that_a_filter_rewrites_is_still_held_out(tmp_path):
    (tmp_path / "mine.py").write_text("def shout(text):\n    return text.upper()")
    write_jsonl(tmp_path / "data/train.jsonl", ["secret", "other"])
    write_jsonl(tmp_path / "data/valid.jsonl", ["secret"])
    sources = {"docs": {"path": "data"}, "held": HELD | {"filters": False}}
    prepare(write_recipe(tmp_path, sources=sources, clean={"filters": "mine:shout"}, split={"validation": 0}))
    assert sides(tmp_path) == [{"OTHER"}, {"secret"}]


@pytest.mark.parametrize("seed", range(20))
def test_no_text_is_on_both_sides_however_sources_are_split(tmp_path, seed):
    chance, sources, written = random.Random(seed), {}, set()
    for name in "abc":
        sources[name] = {"path": name, "split": chance.choice([None, None, "train", "validation"])}
        for number in range(2):
            texts = chance.choices(sentences(60), k=chance.randint(1, 25))
            write_jsonl(tmp_path / f"{name}/{number}.jsonl", [t + chance.choice(["", "\n"]) for t in texts])
            written.update(texts)
    write_jsonl(tmp_path / "own.jsonl", ["Only here."])
    sources["own"] = {"path": "own.jsonl", "split": "train"}
    split = {"validation": 0.3, "by": chance.choice(["document", "tail"])}
    prepare(write_recipe(tmp_path, sources=sources, split=split))
    train, validation = sides(tmp_path)
    assert not train & validation
    assert train | validation == written | {"Only here."}


def test_the_tail_of_a_book_is_not_trained_on_through_a_copy(tmp_path):
    for folder in ("data", "more"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "book.txt").write_text("\n".join(sentences(100)))
    sources = {"docs": {"path": "data"}, "more": {"path": "more", "split": "train"}}
    prepare(write_recipe(tmp_path, sources=sources, split={"validation": 0.1, "by": "tail"}))
    (train,), (validation,) = sides(tmp_path)
    assert sentences(100)[-1] in validation and sentences(100)[-1] not in train


def test_captions_that_are_documents_too_are_held_out_in_both_kinds(tmp_path, monkeypatch):
    captions = [*sentences(40), *["yes"] * 10]
    rows = [
        {"image": write_picture(tmp_path / f"{n}.png", n).name, "text": text}
        for n, text in enumerate(captions)
    ]
    write_rows(tmp_path / "table.jsonl", rows)
    keys = {"sources": {"docs": {"path": "table.jsonl"}}, "vision": {"path": "table.jsonl", "size": 32}}
    recipe = write_recipe(tmp_path, split={"validation": 0.3}, **keys)
    summary = prepare(recipe)
    assert plan(load_recipe(recipe))["up_to_date"]
    dataset = Dataset.open(tmp_path / "out")
    train, validation = (
        {
            dataset.tokenizer.decode(labels)
            for batch in dataset.vision_batches(split=split)
            for labels in batch["labels"]
        }
        for split in ("train", "validation")
    )
    train_documents, validation_documents = sides(tmp_path)
    assert (train | train_documents) & (validation | validation_documents) <= {"yes"}
    assert "yes" in train and validation and validation_documents
    assert summary["vision"]["dropped"]["held_out"] and summary["documents"]["dropped"]["held_out"]

    monkeypatch.setattr(verdicts, "_may_hold_out_copies", lambda candidates: False)
    prepare(recipe, "output=leaky")
    problems = find_problems(Dataset.open(tmp_path / "leaky"))
    assert [problem.partition("/")[0] for problem in problems] == ["tokens", "vision"]


def test_a_file_that_is_both_a_picture_and_a_clip_is_on_one_side(tmp_path):
    for n in range(12):
        frames = [Image.new("RGB", (40, 40), (20 * n, 60 * frame, 0)) for frame in range(4)]
        frames[0].save(tmp_path / f"{n}.gif", save_all=True, append_images=frames[1:], duration=100)
    rows = [{kind: f"{n}.gif", "text": "A square."} for n in range(12) for kind in ("image", "video")]
    write_rows(tmp_path / "table.jsonl", rows)
    prepare(
        write_recipe(
            tmp_path, sources={}, vision={"path": "table.jsonl", "size": 32}, split={"validation": 0.5}
        )
    )
    assert find_problems(Dataset.open(tmp_path / "out")) == []


@pytest.mark.parametrize("keys", [("records", "{}"), ("text", "{}.text")])
def test_one_file_may_hold_both_splits(tmp_path, keys):
    parts = {"train": sentences(30), "test": sentences(5, 30)}
    write_rows(
        tmp_path / "all.json", [{name: [{"text": text} for text in texts] for name, texts in parts.items()}]
    )
    sources = {name: {"path": "all.json", keys[0]: keys[1].format(name)} for name in parts}
    sources["test"]["split"] = "validation"
    prepare(write_recipe(tmp_path, sources=sources, split={"validation": 0}))
    assert sides(tmp_path) == [set(parts["train"]), set(parts["test"])]


@given(st.lists(st.text(" \r\n\t\x85\u3000\ufeffa\xe9\u8bd7", max_size=8), min_size=1, max_size=6))
def test_a_batch_has_the_split_hashes_of_its_texts(texts):
    batch = pa.array(texts, pa.large_string())
    assert split_hashes(batch, text_hashes(batch)).tolist() == list(map(split_hash, texts))
