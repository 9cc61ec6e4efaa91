"""Sources and outputs on a real S3 server, on loopback."""

import json
import os
import socket
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.testclient import TestClient

from flows.monitor import places
from flows.monitor.app import create_monitor
from lmcore import Dataset, run
from lmcore.base.errors import BusyError, InputError
from lmcore.commands import switching
from lmcore.commands.gc import collect
from lmcore.commands.runs import list_runs
from lmcore.commands.trace import trace
from lmcore.dataset import versions
from lmcore.dataset.verification import find_problems
from lmcore.models.generate import Sampler
from lmcore.preparation.listing import list_sources
from lmcore.recipe import load_recipe
from lmcore.sources.listing import list_files

from support import (
    LMCORE,
    TINY_MODEL,
    prepare,
    sentences,
    train_recipe,
    words_of,
    write_jsonl,
    write_picture,
    write_recipe,
)


@pytest.fixture
def bucket(s3, tmp_path):
    name = uuid.uuid4().hex
    s3.intercept = lambda method, path: None
    s3.fs.call_s3("create_bucket", Bucket=name)
    s3.fs.put_file(str(write_jsonl(tmp_path / "data/a.jsonl", sentences(100))), f"{name}/data/a.jsonl")
    train = {"steps": 6, "seq_length": 16, "batch_size": 2, "checkpoint_every": 2}
    keys = {
        "model": TINY_MODEL,
        "train": train,
        "split": {"validation": 0.1},
        "tokenizer": {"type": "char", "keep": True},
    }
    write_recipe(
        tmp_path, output=f"s3://{name}/data/out", sources={"docs": {"path": f"s3://{name}/data"}}, **keys
    )
    return f"s3://{name}"


def test_a_bucket_gives_the_same_dataset_and_notices_changes_without_downloading(s3, bucket, tmp_path):
    recipe, output = tmp_path / "recipe.yaml", f"{bucket}/data/out"
    assert prepare(recipe)["id"] == prepare(recipe, "output=local", "sources.docs.path=data")["id"]
    assert list(Dataset.open(output).documents()) == list(Dataset.open(tmp_path / "local").documents())
    s3.requests.clear()
    assert prepare(recipe)["files"] == {"processed": 0, "reused": 1}
    # One listing covers all the cached files.
    assert not [path for _, path in s3.requests if path.endswith(".parquet")]
    assert not [path for method, path in s3.requests if method == "GET" and path.endswith(".jsonl")]

    s3.fs.pipe_file(
        f"{bucket}/data/a.jsonl", (tmp_path / "data/a.jsonl").read_bytes().replace(b"says", b"sees")
    )
    assert prepare(recipe, "keep_versions=1")["files"] == {"processed": 1, "reused": 0}
    assert "sees" in next(Dataset.open(output).documents())
    assert find_problems(Dataset.open(output)) == []
    locations = json.loads(s3.fs.cat_file(f"{output}/dataset/manifest.json"))["locations"]
    current = {f"{output}/{place}" for path, place in locations.items() if path.startswith("tokens/")}
    assert {f"s3://{path}" for path in s3.fs.glob(f"{output}/cache/tokens/*.parquet")} == current
    assert collect(output, 1, False).files == 0


def test_windows_take_one_request_for_each_row_group(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("lmcore.preparation.token_shards.ROW_GROUP_TOKENS", 100)
    monkeypatch.setattr("lmcore.dataset.windows.BLOCK_TOKENS", 300)
    prepare(tmp_path / "recipe.yaml")
    dataset = Dataset.open(f"{bucket}/data/out")
    (shard,) = dataset.token_files("train")
    mixture = dataset.windows("train", 10, seed=None)
    first = mixture.take(0, 1).ids
    s3.requests.clear()
    ids = mixture.take(0, mixture.per_epoch).ids
    assert 20 < len(s3.requests) <= len(shard.row_groups)
    assert {method for method, _ in s3.requests} == {"GET"}
    expected = [id for row in dataset.rows("train") for id in row["input_ids"]]
    assert ids[:, :-1].ravel()[: shard.tokens].tolist() == expected
    assert (ids[0] == first).all()


def test_a_listing_past_1000_keys(s3, bucket, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: s3.fs.pipe_file(f"{bucket}/data/many/{n}.txt", b"text"), range(1005)))
    assert len(list_sources(load_recipe(tmp_path / "recipe.yaml"))["docs"].files) == 1006
    with pytest.raises(InputError, match="matches no file"):
        prepare(tmp_path / "recipe.yaml", f"sources.docs.path={bucket}/nothing")


def test_paths_in_a_bucket_match_what_they_match_on_a_disk(s3, bucket, tmp_path):
    names = [
        "a.txt",
        "year=1/b.txt",
        "year=1/deep/c.txt",
        "run[1]/d.txt",
        "Foo::Bar.txt",
        ".hid/e.txt",
        "out/f.txt",
    ]
    for name in names:
        (path := tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
        s3.fs.pipe_file(f"{bucket}/tree/{name}", name.encode())
    s3.fs.pipe_file(f"{bucket}/tree/out", b"")  # how Hadoop marks a folder
    for path in (
        "",
        "*",
        "**",
        "year=*",
        "y*/",
        "*/*.txt",
        "**/c.txt",
        "run[1]",
        "run[1]/*.txt",
        "out",
        "out/",
        "F*",
    ):
        remote, local = (list_files([f"{root}/tree/{path}"]).files for root in (bucket, tmp_path))
        assert [(file.name, file.read()) for file in remote] == [
            (file.name, file.read()) for file in local
        ], path
    assert list_files([f"{bucket}/tree"]).passed_over == {f"{bucket}/tree/.hid": "hidden"}


def test_an_export_to_a_bucket_and_a_missing_bucket_are_refused(s3, bucket, lmcore, server, tmp_path):
    prepare(tmp_path / "recipe.yaml", "output=local", "sources.docs.path=data")
    assert "local folder" in lmcore("export", "local", f"{bucket}/x", "--format", "bin", status=2).stderr
    assert "bucket" in lmcore("verify", "s3://gone/out", status=2, env=server | s3.env).stderr


def test_a_task_outlasts_a_lost_connection_and_a_command_names_it(s3, bucket, lmcore, server, tmp_path):
    def hang_up_once(method, path):
        uploading = method == "PUT" and path.endswith("train.parquet")
        if uploading and time.monotonic() < until.setdefault(0, time.monotonic() + 3):
            raise ConnectionResetError

    until, s3.intercept = {}, hang_up_once
    hasty = server | s3.env | {"AWS_MAX_ATTEMPTS": "1"}
    assert (
        lmcore("prepare", tmp_path / "recipe.yaml", "--json", env=hasty)["dataset"]["documents"]["kept"]
        == 100
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = hasty | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        assert "Could not connect" in lmcore("gc", f"{bucket}/data/out", status=1, env=down).stderr


def test_passing_errors_are_outlasted(s3, bucket, tmp_path):
    failed = set()

    def fail_once(method, path):
        fresh = (
            path.endswith(("a.jsonl", "train.parquet", "dataset/manifest.json"))
            and (method, path) not in failed
        )
        return fresh and (failed.add((method, path)) or True)

    s3.intercept = fail_once
    assert prepare(tmp_path / "recipe.yaml")["documents"]["kept"] == 100
    assert len(failed) >= 4


def test_a_kill_before_the_manifest_leaves_the_old_version(s3, bucket, server, tmp_path):
    old = prepare(tmp_path / "recipe.yaml")["id"]
    s3.fs.pipe_file(f"{bucket}/data/b.txt", b"new")
    command = subprocess.Popen([LMCORE, "prepare", tmp_path / "recipe.yaml"], env=server | s3.env)
    s3.intercept = lambda method, path: (
        (method, path[-21:]) == ("PUT", "dataset/manifest.json") and not command.kill()
    )
    assert command.wait() == -9
    s3.intercept = lambda method, path: None
    dataset = Dataset.open(f"{bucket}/data/out")
    assert (dataset.id, find_problems(dataset)) == (old, [])
    summary = prepare(tmp_path / "recipe.yaml")
    assert (summary["documents"]["kept"], summary["files"]["processed"]) == (101, 0)


@pytest.mark.parametrize("first_ever", [True, False])
def test_of_two_writers_the_slower_publishes_nothing(s3, bucket, tmp_path, monkeypatch, first_ever):
    recipe, publish = tmp_path / "recipe.yaml", versions.switch_to
    if not first_ever:
        prepare(recipe)

    def overtaken(*arguments):
        monkeypatch.setattr(versions, "switch_to", publish)
        s3.fs.rm_file(f"{bucket}/data/out/.locks/dataset")  # as if the lock had failed
        prepare(recipe, "split.validation=0.5")
        return publish(*arguments)

    monkeypatch.setattr(versions, "switch_to", overtaken)
    with pytest.raises(BusyError, match="Another run published"):
        prepare(recipe, "split.validation=0.3")
    dataset = Dataset.open(f"{bucket}/data/out")
    assert (dataset.manifest.settings["split"]["validation"], find_problems(dataset)) == (0.5, [])
    assert prepare(recipe, "split.validation=0.3")["changed"]
    assert find_problems(Dataset.open(f"{bucket}/data/out")) == []


def test_training_straight_from_the_bucket_resumes_there(s3, bucket, lmcore, server, tmp_path):
    recipe, output, local = (
        tmp_path / "recipe.yaml",
        f"{bucket}/data/out",
        ["output=local", "sources.docs.path=data"],
    )
    prepare(recipe)
    prepare(recipe, *local)

    def interrupt(event):
        if event.event == "step" and event.step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_recipe(load_recipe(recipe), interrupt)
    result = lmcore("train", recipe, "--json", env=server | s3.env)["training"]
    assert result["resumed_from"] == 2
    assert result["validation_loss"] == pytest.approx(
        train_recipe(load_recipe(recipe, overrides=local))["validation_loss"]
    )
    assert Sampler(output, 5, 0).complete("Doc") == Sampler(tmp_path / "local", 5, 0).complete("Doc")
    assert trace(output, 1) == trace(str(tmp_path / "local"), 1)
    assert os.environ["AWS_SECRET_ACCESS_KEY"].encode() not in s3.fs.cat_file(f"{output}/report.html")


def test_a_bucket_keeps_promotions_and_rollbacks(s3, bucket, tmp_path):
    recipe, output, runs = tmp_path / "recipe.yaml", f"{bucket}/data/out", []
    for night in range(2):
        s3.fs.put_file(
            str(write_jsonl(tmp_path / "b.jsonl", sentences(20, 200 + night))), f"{bucket}/data/b.jsonl"
        )
        prepare(recipe)
        runs.append(train_recipe(load_recipe(recipe, overrides=["train.init_from=latest"])))
    assert (runs[1]["started_from"], runs[1]["promoted"]) == (runs[0]["id"], True)
    switching.roll_back_model(output)
    switching.roll_back_dataset(output)
    assert s3.fs.cat_file(f"{output}/model.txt").decode() == f"runs/{runs[0]['id']}/model\n"
    assert prepare(recipe)["id"] == runs[0]["dataset"]
    assert [run.state for run in list_runs(output).runs] == ["model", "rolled back"]


def test_pictures_from_a_bucket(s3, bucket, tmp_path):
    s3.fs.put_file(str(write_picture(tmp_path / "a.png", 7)), f"{bucket}/media/a.png")
    s3.fs.pipe_file(f"{bucket}/media/table.jsonl", b'{"image": "a.png", "text": "seven"}')
    prepare(
        tmp_path / "recipe.yaml",
        f"vision.path={bucket}/media/table.jsonl",
        "vision.size=32",
        "split.validation=0",
    )
    (batch,) = Dataset.open(f"{bucket}/data/out").vision_batches()
    assert round((batch["pixel_values"][0, 0].item() + 1) * 127.5) == 7


def test_a_key_with_a_doubled_slash_is_read(s3, bucket, tmp_path):
    s3.fs.pipe_file(f"{bucket}/data//b.txt", b"More.")
    assert prepare(tmp_path / "recipe.yaml")["documents"]["kept"] == 101


def test_the_monitor_shows_an_output_in_a_bucket(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("LMCORE_HOME", str(tmp_path / "home"))
    run(tmp_path / "recipe.yaml")
    places.remember(load_recipe(tmp_path / "recipe.yaml"), None)
    (place,) = places.all_places()
    client = TestClient(
        create_monitor("a:b", ""), "http://localhost", headers={"Authorization": "Basic YTpi"}
    )
    for path, expected in (
        ("", "Generated samples"),
        ("/data?q=that+7+", "line 8"),
        ("/models", "Current model"),
    ):
        assert expected in words_of(client.get(place.url + path).text)
    assert b"Gradient norm" in s3.fs.cat_file(f"{bucket}/data/out/report.html")
    assert not s3.fs.glob(f"{bucket}/data/out/.locks/entry-*")
