"""The command in a project whose own `flows` and `tasks` have the names of lmcore's packages."""

import os

import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.cleaning.settings import Filter
from lmcore.cleaning.user_code import find_code, load_function

from support import write_jsonl, write_recipe

PROJECT = {
    "flows/__init__.py": "",
    "flows/pipeline.py": "BAD = 'b'",
    "flows/words.py": "from flows.pipeline import BAD",
    "flows/filters.py": "from . import words\ndef keep(text):\n    return text != words.BAD",
    "tasks.py": "def keep(text):\n    import flows.words\n    return text != flows.words.BAD * 2",
}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "flows").mkdir()
    for name, source in PROJECT.items():
        (tmp_path / name).write_text(source)
    return tmp_path


def test_prepare_runs_filters_from_the_users_flows_and_tasks(lmcore, server, project):
    write_jsonl(project / "recipes/data/a.jsonl", ["a", "b", "bb", "c"])
    clean = {"filters": ["flows.filters:keep", "tasks:keep"]}
    recipe = write_recipe(project / "recipes", clean=clean, split={"validation": 0})
    python_path = os.pathsep.join([".", server.get("PYTHONPATH", ".")])
    lmcore("prepare", recipe, env=server | {"PYTHONPATH": python_path})
    assert list(Dataset.open(project / "recipes/out").documents()) == ["a", "c"]


def test_an_edit_in_the_users_flows_reaches_a_filter_through_any_helper(project, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    (project / "mine.py").write_text("from between import keep")
    (project / "between.py").write_text("from flows.filters import keep")
    filter = Filter(function="mine:keep", folder=str(project))
    for bad in "ab":
        (project / "flows/pipeline.py").write_text(f"BAD = {bad!r}")
        keep = load_function(filter, find_code(filter))
        assert [text for text in "ab" if not keep(text)] == [bad]
    (project / "flows/pipeline.py").unlink()
    with pytest.raises(InputError, match=r"No module named 'flows\.pipeline'"):
        load_function(filter, find_code(filter))
