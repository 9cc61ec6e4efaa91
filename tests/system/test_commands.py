"""The real command against a real Prefect server."""

import inspect
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from lmcore.commands import prepare as without_prefect

from support import (
    LMCORE,
    TINY_MODEL,
    api,
    prepare,
    sentences,
    wait_for,
    write_jsonl,
    write_picture,
    write_recipe,
)

TINY = {"model": TINY_MODEL, "train": {"steps": 2, "seq_length": 16, "batch_size": 2}}


def imported(lmcore, server, *arguments):
    done = lmcore(*arguments, env=server | {"PYTHONPROFILEIMPORTTIME": "1"})
    return set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))


def test_run_from_a_folder_with_its_own_flows_and_tasks(lmcore, server, tmp_path):
    (tmp_path / "flows").mkdir()
    for name in ("flows/__init__.py", "tasks.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    write_jsonl(tmp_path / "data/a.jsonl", sentences(300))
    recipe = write_recipe(tmp_path, "nightly", **TINY, tokenizer={"vocab_size": 300}, profiles={"dev": {}})
    result = lmcore("run", recipe, "--profile", "dev", "train.steps=3", "--json")
    assert result["dataset"]["documents"] == {"read": 300, "kept": 300, "dropped": {"empty": 0}}
    assert result["dataset"]["files"] == {"processed": 1, "reused": 0}
    assert (result["training"]["steps"], result["training"]["resumed_from"]) == (3, None)
    assert (tmp_path / "out-dev/model/model.safetensors").exists()

    (run,) = api(server, "flow_runs/filter", {"flow_runs": {"name": {"like_": "nightly-dev"}}})
    assert run["name"] == "nightly-dev: +300 documents, new model"
    assert run["state_type"] == "COMPLETED"
    expected = {
        "load documents docs: a.jsonl",
        "build vocabulary",
        "tokenize docs: a.jsonl",
        "publish",
        "train",
    }
    query = {"flow_runs": {"id": {"any_": [run["id"]]}}}
    wait_for(lambda: expected <= {task["name"] for task in api(server, "task_runs/filter", query)})

    assert not {"torch", "prefect"} & imported(lmcore, server, "trace", "out-dev", "--step", 1)
    again = lmcore("train", recipe, "--profile", "dev", "train.steps=3", "--name", "second {try}")
    (run,) = api(server, "flow_runs/filter", {"flow_runs": {"name": {"any_": ["second {try}"]}}})
    assert (run["state_type"], run["state_name"]) == ("COMPLETED", "Unchanged")
    assert "already finished" in again.stdout
    assert "peak learning rate 0.0003" in again.stdout
    assert lmcore("generate", "out-dev", "--prompt", "Doc\x1b", "--max-tokens", 2).stdout.startswith(
        "Doc\\x1b"
    )


@pytest.mark.parametrize(
    ("override", "content", "expected"),
    [
        ("train.stps=1", "", "Did you mean 'steps'"),
        ("sources.docs.path=nowhere", "", "nowhere matches no file"),
        ("workers=1", '{"title": "a", "body": "b"}', "Fields found: 'title', 'body'"),
        ("workers=1", '{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: it is not valid JSON"),
    ],
)
def test_a_mistake_exits_2_with_a_message_and_publishes_nothing(
    lmcore, tmp_path, override, content, expected
):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_text(content)
    done = lmcore("prepare", write_recipe(tmp_path), override, status=2)
    assert expected in done.stderr
    assert len(done.stderr.splitlines()) <= 3
    assert not done.stdout
    assert not (tmp_path / "out/dataset").exists()


def test_commands_import_only_what_they_use(lmcore, server, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(30))
    heavy = {"torch", "transformers", "tensorflow"}
    loaded = imported(lmcore, server, "prepare", write_recipe(tmp_path, tokenizer={"vocab_size": 300}))
    assert "prefect" in loaded
    assert not heavy & loaded
    for command in (
        "init data --recipe new.yaml",
        "inspect out",
        "plan recipe.yaml",
        "verify out",
        "export out to --format bin",
    ):
        assert not {*heavy, "prefect"} & imported(lmcore, server, *command.split())
    assert not {*heavy, "prefect", "pyarrow", "pydantic"} & imported(lmcore, server, "--help")


def test_until_vocab_publishes_nothing_and_train_then_says_so(lmcore, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(30))
    result = lmcore("prepare", write_recipe(tmp_path), "--until", "vocab", "--json")
    assert os.path.exists(result["vocabulary"]["path"] + "/vocab.txt")
    assert "lmcore prepare" in lmcore("train", "recipe.yaml", status=2).stderr


@pytest.mark.parametrize("killed", [False, True])
def test_the_temporary_server_is_private_and_ends_with_the_command(server, home, tmp_path, killed):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(30))
    (tmp_path / "flows.py").write_text("raise SystemExit('the wrong module')")
    command = psutil.Popen([LMCORE, "prepare", write_recipe(tmp_path)], cwd=tmp_path, stderr=subprocess.PIPE)
    (child,) = wait_for(
        lambda: [c for c in command.children() if "flows.serve.server_process" in c.cmdline()]
    )
    (address,) = {c.laddr for c in child.net_connections() if c.status == "LISTEN"}
    assert address.ip == "127.0.0.1"
    assert child.environ()["PREFECT_SERVER_ANALYTICS_ENABLED"] == "false"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        api(
            {"PREFECT_API_URL": f"http://127.0.0.1:{address.port}/api", "PREFECT_API_AUTH_STRING": "a:b"},
            "flows/filter",
            {},
        )
    assert (home / "auth").stat().st_mode & 0o777 == 0o600
    if killed:
        command.kill()
        command.communicate()
        wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    else:
        assert command.communicate()[1] == b""
        assert command.returncode == 0
        assert not child.is_running()


def test_many_quick_jobs_share_tasks_and_give_the_same_dataset(lmcore, server, tmp_path):
    for number in range(30):
        write_jsonl(tmp_path / f"{number}.jsonl", sentences(3, start=3 * number))
    sources = {f"s{number}": {"path": f"{number}.jsonl"} for number in range(30)}
    recipe = write_recipe(tmp_path, "batched", sources=sources, workers=2)
    assert lmcore("prepare", recipe, "--json")["dataset"]["id"] == prepare(recipe, "output=alone")["id"]
    query = {"flow_runs": {"name": {"like_": "batched: "}}}
    wait_for(lambda: "preview" in [task["name"] for task in api(server, "task_runs/filter", query)])
    names = [
        task["name"] for task in api(server, "task_runs/filter", query) if "load documents s" in task["name"]
    ]
    assert len(names) < sum(1 + int((re.findall(r"then (\d+) more", name) or [0])[0]) for name in names) == 30


def test_the_flow_is_a_graph_of_the_stages_that_lmcore_prepare_calls(lmcore, server, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(30))
    write_picture(tmp_path / "pictures/a.png", 0)
    keys = {"vision": {"path": "pictures", "size": 32}, "export": {"format": "bin", "path": "bin"}}
    recipe = write_recipe(tmp_path, "graph", split={"validation": 0}, **keys)
    printed = lmcore("prepare", recipe, "--json")
    shutil.rmtree(tmp_path / "out")
    shutil.rmtree(tmp_path / ".bin.versions")
    (tmp_path / "bin").unlink()

    # A stage is any function of the build.
    called = []
    for name, function in inspect.getmembers(without_prefect, inspect.isfunction):
        if next(iter(inspect.signature(function).parameters), "") == "build" and name != "make_shards":
            monkeypatch.setattr(
                without_prefect, name, lambda *a, n=name, f=function: called.append(n) or f(*a)
            )
    assert without_prefect.prepare(recipe) == printed
    flow = (Path(__file__).parents[2] / "flows/pipeline.py").read_text()
    assert called == re.findall(r"stages\.(?!add_trial_version)(\w+)\(\s*build", flow)

    def edges():
        tasks = api(server, "task_runs/filter", {"flow_runs": {"name": {"like_": "graph: "}}})
        names = {task["id"]: task["name"] for task in tasks}
        return {
            (names.get(upstream["id"]), "holds" if parameter == "__parents__" else "feeds", task["name"])
            for task in tasks
            for parameter, upstreams in task["task_inputs"].items()
            for upstream in upstreams
        }

    expected = {
        ("find files", "feeds", "load documents"),
        ("load documents", "holds", "load documents docs: a.jsonl"),
        ("load documents", "feeds", "filter"),
        ("filter", "feeds", "decode media"),
        ("decode media", "feeds", "select documents"),
        ("select documents", "feeds", "build vocabulary"),
        ("build vocabulary", "feeds", "tokenize"),
        ("tokenize", "holds", "tokenize docs: a.jsonl"),
        ("tokenize", "feeds", "publish"),
        ("make vision inputs", "feeds", "publish"),
        ("publish", "feeds", "export"),
    }
    wait_for(lambda: expected <= edges(), 20)
    implied = {("select documents", "feeds", "tokenize"), ("build vocabulary", "feeds", "publish")}
    assert not implied & edges()
