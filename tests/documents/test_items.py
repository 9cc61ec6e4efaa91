"""Evaluation sets: how they are read, and that they are never cleaned or trained on."""

import pandas as pd
import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.dataset.verification import find_problems
from lmcore.documents.items import Question, read_items
from lmcore.evaluation.held_out import HeldOut
from lmcore.recipe import load_recipe
from lmcore.sources.listing import list_files
from lmcore.sources.settings import EvaluationSet

from support import PROSE, plan, prepare, sentences, write_jsonl, write_recipe, write_rows

QUIZ = {"query": "Which grain goes by barge to the coast?", "choices": ["barley", "rice"], "gold": 0}


def read(path, **settings):
    return read_items("set", list_files([str(path)]).files, EvaluationSet(path=str(path), **settings))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_the_three_kinds_of_item_in_one_table(tmp_path, suffix):
    rows = pd.DataFrame(
        [QUIZ, {"context": "It goes by", "continuation": "barge"}, {"text": "A river."}, {"text": " "}]
    )
    if suffix == "parquet":
        rows.to_parquet(tmp_path / "set.parquet")
    else:
        rows.to_json(tmp_path / f"set.{suffix}", orient="records", lines=suffix == "jsonl")
    assert read(tmp_path) == [
        Question(QUIZ["query"], (" barley", " rice"), 0),
        Question("It goes by", (" barge",), 0),
        "A river.",
    ]


def test_a_csv_cell_holds_the_choices_as_json_and_they_may_be_numbers(tmp_path):
    (tmp_path / "a.csv").write_text('query,choices,gold\nTwo and two?,"[4, 5]",0\n')
    assert read(tmp_path) == [Question("Two and two?", (" 4", " 5"), 0)]


def test_a_continuation_with_its_own_space_gets_no_second_and_text_names_a_field(tmp_path):
    write_rows(
        tmp_path / "a.jsonl", [{"context": "It goes by", "continuation": " barge"}, QUIZ | {"gold": "rice"}]
    )
    assert [(item.answers[item.gold]) for item in read(tmp_path)] == [" barge", " rice"]
    write_rows(tmp_path / "a.jsonl", [QUIZ | {"gold": "1"}])
    assert read(tmp_path)[0].gold == 1
    assert read(tmp_path, text="query") == [QUIZ["query"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (QUIZ | {"gold": 2}, "`gold` should be the right choice's number, from 0 to 1, but is 2"),
        (QUIZ | {"gold": True}, "but is True"),
        (QUIZ | {"choices": ["barley"]}, "two or more"),
        (QUIZ | {"choices": ["barley", ""]}, "is empty"),
        ({"question": "Why?", "choices": ["a", "b"], "gold": 0}, "a question needs `query`"),
        ({"body": "A river."}, "but this has 'body'"),
    ],
)
def test_a_wrong_item_is_named_by_file_and_line(tmp_path, row, message):
    write_rows(tmp_path / "a.jsonl", [QUIZ, row])
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{message}"):
        read(tmp_path)


def test_a_set_is_not_cleaned_and_what_holds_it_is_not_trained_on(tmp_path):
    leaks = [f"As we said: {PROSE[:130]}", f"{QUIZ['query']} Nobody knows."]
    write_jsonl(tmp_path / "data/a.jsonl", [*sentences(20), *leaks])
    write_jsonl(tmp_path / "data/eval/general.jsonl", [PROSE, "Tiny."])
    write_rows(tmp_path / "data/eval/quiz.jsonl", [QUIZ])
    sets = {"general": "data/eval/general.jsonl", "quiz": {"path": "data/eval/quiz.jsonl"}}
    recipe = write_recipe(tmp_path, evaluate=sets, clean={"min_chars": 10}, split={"validation": 0})
    first = prepare(recipe)
    assert first["documents"] == {"read": 22, "kept": 20, "dropped": {"empty": 0, "contaminated": 2}}
    dataset = Dataset.open(tmp_path / "out")
    assert {entry.item for entry in HeldOut(dataset, [], 8).fixed()["general"]} == {PROSE, "Tiny."}
    assert find_problems(dataset) == []
    assert plan(load_recipe(recipe))["up_to_date"]

    write_jsonl(tmp_path / "data/eval/general.jsonl", ["Tiny."])
    assert [change["what"] for change in plan(load_recipe(recipe))["changes"]] == [
        "evaluate.general: general.jsonl"
    ]
    assert prepare(recipe, "evaluate.quiz=null", "sources.docs.exclude=eval")["documents"]["kept"] == 22
    assert len(HeldOut(Dataset.open(tmp_path / "out", first["id"]), [], 8).fixed()["general"]) == 2
