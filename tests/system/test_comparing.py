"""sweep, runs, evaluate, promote and rollback, as commands."""

from pathlib import Path

import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.commands.sweep import combinations
from lmcore.dataset import versions
from lmcore.runs.run import all_runs
from lmcore.storage.store import Store

from nights import nights_fixture  # noqa: F401
from support import api, write_recipe, write_rows


def test_a_sweep_ranks_on_one_set_and_moves_nothing(lmcore, server, nights):
    first = nights.run()
    values = [
        "optimizer.lr=1e-4,0.02,1e12",
        "split.validation=0.1,0.3",
        "optimizer.weight_decay=1",
        "train.steps=8",
    ]
    runs = lmcore("sweep", nights.recipe, *values, "--json")["runs"]
    assert [run["settings"]["optimizer.lr"] for run in runs] == [
        "0.02",
        "0.02",
        "1e-4",
        "1e-4",
        "1e12",
        "1e12",
    ]
    assert "not finite" in runs[-1]["error"]
    items = first["evaluation"]["after"]["sets"]["docs"]["items"]
    assert [run["sets"]["docs"]["items"] for run in runs[:4]] == [items] * 4
    assert (nights.model, Dataset.open(nights.output).id) == (first["id"], first["dataset"])
    assert versions.history(Store(nights.output)) == [first["dataset"]]
    (subflow,) = api(server, "flow_runs/filter", {"flow_runs": {"name": {"any_": [runs[0]["name"]]}}})
    assert subflow["parent_task_run_id"]

    weights = {path: path.stat().st_mtime_ns for path in nights.output.glob("runs/*/model/*.safetensors")}
    printed = lmcore("sweep", nights.recipe, "optimizer.lr=1e-4,0.02", *values[1:]).stdout
    assert f"To make the best the model: lmcore promote out {runs[0]['id']}" in printed
    assert weights == {
        path: path.stat().st_mtime_ns for path in nights.output.glob("runs/*/model/*.safetensors")
    }

    assert f"now run {runs[0]['id']}" in lmcore("promote", "out", runs[0]["name"]).stdout
    assert [run["id"] for run in lmcore("runs", "out", "--json")["runs"] if run["current"]] == [runs[0]["id"]]
    assert f"now run {first['id']}" in lmcore("rollback", nights.recipe).stdout


def test_a_sweep_over_dedup_is_not_ranked_on_near_copies(lmcore, nights):
    copied = [f"{nights.speeches.pop()}\n{nights.speeches.pop()}" for _ in range(100)]
    nights.add(texts=[f"{text} Copy{copy}" for text in copied for copy in range(4)])
    result = lmcore("sweep", nights.recipe, "clean.dedup=none,near", "train.steps=2", "--json")
    assert not (nights.output / "dataset").exists()
    (near,) = (run for run in all_runs(Store(nights.output)) if "near" in run.record.name)
    validation = list(Dataset.open(nights.output, near.record.dataset).documents("validation"))
    assert len(validation) > result["items"] == sum("Copy" not in text for text in validation)


def test_a_bad_night_exits_0_and_says_why_and_how_to_overrule_it(lmcore, nights):
    first = nights.run()
    nights.add()
    printed = lmcore("run", nights.recipe, "optimizer.lr=3", "--name", "too\x1bfast").stdout
    assert "before" in printed and f"worse than run {first['id']}" in printed.partition("Not promoted.")[2]
    assert "lmcore promote out " in printed
    listed = lmcore("runs", "out").stdout
    assert "too\\x1bfast" in listed and "not promoted" in listed and "optimizer.lr=3" in listed

    write_rows(
        nights.folder / "quiz.v1.jsonl", [{"query": "To be or", "choices": ["not", "zqxj"], "gold": 0}] * 2
    )
    scores = lmcore("evaluate", Path(first["model"]), "quiz.v1.jsonl", "out", "--json")["sets"]
    assert scores["quiz.v1"]["accuracy"] == 1
    assert 2 < scores["docs"]["bits_per_byte"] < 6


def test_values_may_be_lists_and_every_combination_is_checked_first(tmp_path):
    (tmp_path / "data").mkdir()
    recipe = str(write_recipe(tmp_path))
    found = combinations(recipe, None, ["optimizer.betas=[0.9, 0.95],[0.8,0.9]", "train.steps=5"])
    assert [one.name for one in found] == ["optimizer.betas=[0.9, 0.95]", "optimizer.betas=[0.8,0.9]"]
    for values, message in (
        (["optimizer.lr=1,-1"], "greater than 0"),
        (["optimizer.lr=1"], "several values"),
        (["optimizer.lr=1,"], "should be KEY=A,B"),
        (["output=a,b"], "share one output"),
        (
            [f"train.{key}={','.join(map(str, range(2, 20)))}" for key in ("steps", "seed")],
            "324 combinations",
        ),
    ):
        with pytest.raises(InputError, match=message):
            combinations(recipe, None, values)
