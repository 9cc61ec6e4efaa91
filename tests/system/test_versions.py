"""Damage, locks, kills, and what is kept and removed."""

import json
import os
import resource
import shutil
import signal
import subprocess

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.commands.gc import collect
from lmcore.dataset import versions
from lmcore.dataset.verification import find_problems
from lmcore.recipe import load_recipe
from lmcore.storage import locks
from lmcore.storage.store import Store

import kills
from support import (
    LMCORE,
    TINY_MODEL,
    plan,
    prepare,
    rows_of,
    sentences,
    train_recipe,
    wait_for,
    write_jsonl,
    write_picture,
    write_recipe,
)


@pytest.fixture
def recipe(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(100))
    train = {"steps": 3, "seq_length": 16, "batch_size": 2}
    return write_recipe(tmp_path, split={"validation": 0.2}, model=TINY_MODEL, train=train)


def grow(recipe, number, *overrides):
    write_jsonl(recipe.parent / "data/new.jsonl", [f"version {number}"])
    return prepare(recipe, *overrides)["id"]


def flip_a_byte(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        byte = path.read_bytes()[before.st_size // 2] if before.st_size else 0
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "harm", [flip_a_byte, os.unlink, lambda path: path.write_bytes(b"")], ids=["flip", "remove", "empty"]
)
def test_damage_to_any_file_is_mended_by_the_next_run(recipe, tmp_path, harm):
    write_picture(tmp_path / "pictures/a.png", 1)
    overrides, out = ["vision.path=pictures", "vision.size=32"], tmp_path / "out"
    id, rows = prepare(recipe, *overrides)["id"], rows_of(out)
    files = [path for folder in ("cache", "versions") for path in (out / folder).rglob("*") if path.is_file()]
    assert len(files) > 20
    for path in files:
        harm(path)
        assert prepare(recipe, *overrides)["id"] == id, path
        assert (find_problems(Dataset.open(out)), rows_of(out)) == ([], rows), path
        # This reads the cached documents.
        assert prepare(recipe, *overrides, "split.validation=0.3")["id"] != id
        prepare(recipe, *overrides)


def forge(out, change, split="train"):
    """Rewrite a shard and its checksum, so that only a look inside can tell."""
    manifest = json.loads((out / "dataset/manifest.json").read_text())
    entry = next(entry for entry in manifest["tokens"] if entry["split"] == split)
    table = pq.read_table(out / "dataset" / entry["path"])
    rows = table.to_pylist()
    change(rows, manifest)
    pq.write_table(pa.Table.from_pylist(rows, table.schema), out / "dataset" / entry["path"])
    entry |= Store(out / "dataset").describe(entry["path"]).model_dump()
    (out / "dataset/manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda rows, _: rows[0]["input_ids"].__setitem__(0, 9999), "holds the id 9999"),
        (lambda rows, _: rows[0]["input_ids"].reverse(), "end-of-text"),
        (lambda rows, _: rows.pop(), "rows and"),
        (lambda _, manifest: manifest["sources"]["docs"].update(read=7), "7 read is not 100 kept"),
        (None, "in the validation split too"),
    ],
)
def test_verify_looks_inside_the_shards(recipe, tmp_path, change, expected):
    prepare(recipe)
    held = pq.read_table(tmp_path / "out/dataset/tokens/validation")["text_hash"][0].as_py()
    forge(tmp_path / "out", change or (lambda rows, _: rows[0].update(text_hash=held)))
    (problem,) = find_problems(Dataset.open(tmp_path / "out"))
    assert expected in problem


def test_verify_exits_1_naming_the_file_and_plan_says_why(lmcore, recipe, tmp_path):
    assert "nothing is published" in lmcore("plan", recipe).stdout
    assert not (tmp_path / "out").exists()
    prepare(recipe)
    assert "is whole" in lmcore("verify", "out").stdout
    shard = next(tmp_path.glob("out/dataset/tokens/train/*"))
    flip_a_byte(shard)
    assert f"{shard.name}: its checksum is wrong" in lmcore("verify", "out", status=1).stderr
    assert plan(load_recipe(recipe))["reasons"] == [
        "some of the cache is damaged or missing, or lmcore was upgraded"
    ]


def test_a_newer_format_is_refused_by_name_and_left_alone(recipe, tmp_path):
    prepare(recipe)
    (tmp_path / "out/dataset/manifest.json").write_text('{"format_version": 7}')
    for use in (lambda: Dataset.open(tmp_path / "out"), lambda: prepare(recipe)):
        with pytest.raises(InputError, match="format version 7"):
            use()


def test_someone_elses_folder_is_refused(recipe, tmp_path):
    with pytest.raises(InputError, match="did not write"):
        prepare(recipe, "output=data")
    with pytest.raises(InputError, match="did not make it"):
        prepare(recipe, "export.format=bin", "export.path=data")
    with pytest.raises(InputError, match="not an lmcore output"):
        collect(str(tmp_path / "data"), 1, False)
    assert os.listdir(tmp_path / "data") == ["a.jsonl"]


@pytest.mark.parametrize("keep_links", [True, False])
def test_a_copied_output_opens_and_carries_on(recipe, tmp_path, keep_links):
    id = prepare(recipe)["id"]
    shutil.copytree(tmp_path / "out", tmp_path / "copy", symlinks=keep_links)
    shutil.rmtree(tmp_path / "out")
    assert Dataset.open(tmp_path / "copy").id == id
    assert prepare(recipe, "output=copy")["files"]["processed"] == 0


def test_nightly_runs_do_not_fill_the_disk(recipe, tmp_path):
    counts = []
    for night in range(7):
        grow(recipe, night, "keep_versions=2")
        counts.append(sum(path.parent.name != "journal" for path in (tmp_path / "out").rglob("*")))
    assert len(os.listdir(tmp_path / "out/versions")) == 2
    assert max(counts[3:]) <= counts[2] + 2  # a version may have a validation shard more


def test_gc_keeps_all_that_is_needed_and_all_that_is_not_ours(lmcore, recipe, tmp_path):
    out = tmp_path / "out"
    trained = grow(recipe, 0)
    model = train_recipe(load_recipe(recipe))["model"]
    pinned = grow(recipe, 1)
    lmcore("pin", "out")
    old, current = grow(recipe, 2, "keep_versions=9"), grow(recipe, 3, "keep_versions=9")
    foreign = [
        out / name for name in ("notes.txt", "cache/tokens/mine.parquet", f"versions/{old}/tokens/mine.txt")
    ]
    for path in foreign:
        path.write_text("mine")

    before = set(out.rglob("*"))
    planned = lmcore("gc", "out", "--dry-run", "--json")
    assert set(out.rglob("*")) == before
    removed = collect(str(out), 1, False)
    assert planned == removed.model_dump() | {"dry_run": True}
    assert (sorted(removed.versions), removed.kept) == (
        [old],
        {pinned: "pinned", current: "current", trained: "the current model trained on it"},
    )
    assert removed.bytes > 0
    assert all(path.exists() for path in foreign)
    assert os.path.exists(f"{model}/model.safetensors")
    assert find_problems(Dataset.open(out, pinned)) == []
    assert prepare(recipe)["files"]["processed"] == 0
    versions.set_pin(Store(out), pinned, False)
    assert collect(str(out), 1, False).versions == [pinned]


def test_a_run_keeps_its_version_through_a_publish_and_a_gc(recipe, tmp_path):
    first = grow(recipe, 0)

    def meanwhile(event):
        if event.event == "start":
            grow(recipe, 1, "keep_versions=1")
            assert "needs it" in collect(str(tmp_path / "out"), 1, False).kept[first]

    result = train_recipe(load_recipe(recipe), meanwhile)
    assert result["dataset"] == first != Dataset.open(tmp_path / "out").id
    assert result["validation_loss"] > 0


def test_a_second_run_says_who_holds_the_output(recipe, tmp_path):
    prepare(recipe)
    with locks.hold(Store(tmp_path / "out"), locks.DATASET_LOCK, "preparing nightly.yaml"):
        for second in (lambda: prepare(recipe), lambda: collect(str(tmp_path / "out"), 1, False)):
            with pytest.raises(locks.BusyError, match=f"process {os.getpid()} .* preparing nightly.yaml"):
                second()


def test_running_out_of_space_leaves_the_last_version_whole(server, recipe, tmp_path):
    id = prepare(recipe)["id"]
    write_jsonl(tmp_path / "data/b.jsonl", [os.urandom(1000).hex() for _ in range(500)])
    command = [LMCORE, "prepare", recipe, "tokenizer.keep=true"]

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    done = subprocess.run(command, env=server, preexec_fn=no_room, capture_output=True, text=True)
    assert (done.returncode, "is full" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    dataset = Dataset.open(tmp_path / "out")
    assert (dataset.id, find_problems(dataset), os.listdir(tmp_path / "out/cache/scratch")) == (id, [], [])


def test_ctrl_c_abandons_running_work_and_leaves_no_process(server, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", [" ".join(sentences(100))] * 7000)
    recipe = write_recipe(
        tmp_path, tokenizer={"type": "pretrained", "path": "openai-community/gpt2", "engine": "reference"}
    )
    command = psutil.Popen(
        [LMCORE, "prepare", recipe], stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    wait_for(
        lambda: list(tmp_path.glob("out/cache/documents/*")) and list(tmp_path.glob("out/cache/scratch/*"))
    )
    children = command.children()
    os.killpg(command.pid, signal.SIGINT)
    assert "Traceback" not in command.communicate()[1]
    assert command.returncode == 130
    assert not list(tmp_path.glob("out/cache/tokens/*.json"))
    assert children and not any(child.is_running() for child in children)


def test_kills_at_random_moments(server, tmp_path):
    assert kills.run_rounds(tmp_path, rounds=3, seed=1, env=server)["kills"] == 3


def test_old_exports_go_but_not_a_pinned_one_or_a_users_file(recipe, tmp_path):
    export, places = ["export.format=bin", "export.path=blend", "keep_versions=1"], []
    for number in range(3):
        grow(recipe, number, *export)
        places.append((tmp_path / "blend").resolve())
        (tmp_path / "blend/notes.txt").write_text("mine")
        if number == 0:
            versions.set_pin(Store(tmp_path / "out"), None, True)
    assert [(place / "train.bin").exists() for place in places] == [True, False, True]
    assert all((place / "notes.txt").exists() for place in places)
    (tmp_path / "blend/train.bin").write_bytes(b"")
    assert plan(load_recipe(recipe, overrides=export))["stages"]["export"]
