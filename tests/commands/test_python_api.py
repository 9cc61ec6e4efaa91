"""`lmcore.prepare` and `lmcore.run`, which need no Prefect."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import lmcore
from lmcore.documents import loading
from lmcore.errors import InputError

from support import TINY_MODEL, sentences, write_jsonl, write_recipe


def test_run_trains_a_model_where_prefect_cannot_be_imported(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(50))
    recipe = write_recipe(tmp_path, model=TINY_MODEL, train={"steps": 2, "seq_length": 16})
    code = (
        "import json, sys; sys.modules['prefect'] = None; import lmcore\n"
        "lmcore.errors.InputError\n"
        "first = lmcore.prepare(sys.argv[1]); assert 'torch' not in sys.modules\n"
        "print(json.dumps([first, lmcore.run(sys.argv[1])]))"
    )
    prepared, trained = json.loads(subprocess.check_output([sys.executable, "-c", code, recipe]))
    assert (prepared["dataset"]["files"], prepared["training"]) == ({"processed": 1, "reused": 0}, None)
    assert (trained["dataset"]["changed"], trained["training"]["steps"]) == (False, 2)
    assert Path(trained["training"]["model"], "model.safetensors").exists()
    assert "Generated samples" in (tmp_path / "out/report.html").read_text()


def test_a_dict_is_a_recipe_whose_paths_start_at_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data/a.jsonl", sentences(50))
    recipe = {
        "sources": {"docs": {"path": Path("data")}},
        "tokenizer": {"type": "char"},
        "profiles": {"dev": {}},
    }
    dataset = lmcore.prepare(recipe, profile="dev", overrides=["split.validation=0"])["dataset"]
    assert (dataset["path"], dataset["tokens"]["validation"]) == (str(tmp_path / "out/recipe-dev/dataset"), 0)
    assert (
        dataset["id"]
        == lmcore.prepare(write_recipe(tmp_path, output="other", split={"validation": 0}))["dataset"]["id"]
    )
    assert set(recipe) == {"sources", "tokenizer", "profiles"}
    with pytest.raises(InputError, match="Did you mean 'sources'"):
        lmcore.prepare({"source": {}})


def test_a_file_that_changes_under_a_build_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr("lmcore.preparation.build.RETRY_PAUSES_SECONDS", (0,))
    path, read = write_jsonl(tmp_path / "data/a.jsonl", ["old"]), loading.read_files

    def overwrite_once(*arguments):
        monkeypatch.setattr(loading, "read_files", read)
        write_jsonl(path, ["newer"])
        return read(*arguments)

    monkeypatch.setattr(loading, "read_files", overwrite_once)
    lmcore.prepare(write_recipe(tmp_path, split={"validation": 0}))
    assert list(lmcore.Dataset.open(tmp_path / "out").documents()) == ["newer"]


def test_a_dict_cannot_replace_another_recipes_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data", "more"):
        write_jsonl(tmp_path / name / "a.jsonl", sentences(5))

    def prepare(output, **sources):
        keys = {name: {"path": path} for name, path in sources.items()}
        return lmcore.prepare({"output": output, "sources": keys, "tokenizer": {"type": "char"}})

    prepare("mine", docs="data")
    assert prepare("mine", docs="data", more="more")["dataset"]["documents"]["kept"] == 10
    with pytest.raises(InputError, match=r"holds the dataset of .*<a dict>"):
        prepare("mine", other="more")

    lmcore.prepare(write_recipe(tmp_path))
    assert not prepare("out", docs="data")["dataset"]["changed"]
    with pytest.raises(InputError, match=r"holds the dataset of .*recipe\.yaml"):
        prepare("out", docs="more")


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        (None, (), "a path or a dict"),
        ({}, "workers=1", "should be a list"),
        ({}, [1], "should be a list"),
        ({"sources": {"a": {"path": "a"}}, "clean": {"filters": [len]}}, (), "has to be in a file"),
    ],
)
def test_wrong_arguments_are_input_errors(recipe, overrides, expected):
    with pytest.raises(InputError, match=expected):
        lmcore.prepare(recipe, overrides=overrides)
