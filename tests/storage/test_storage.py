"""What is needed stays, whatever is damaged, unreadable or running at the same time."""

import errno
import json
import shutil
import subprocess
import sys
import time
import uuid
from datetime import timedelta

import pytest
from moto.s3.models import s3_backends

from lmcore import Dataset
from lmcore.base import retrying
from lmcore.base.errors import BusyError, DamagedError, InputError
from lmcore.commands.gc import collect
from lmcore.dataset import versions
from lmcore.dataset.verification import find_problems
from lmcore.export.writing import export_once
from lmcore.recipe import load_recipe
from lmcore.storage import leases, locks
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store

from support import TINY_MODEL, prepare, sentences, train_recipe, write_jsonl, write_recipe


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.intercept = lambda method, path: None
    s3.fs.call_s3("create_bucket", Bucket=name)
    return f"s3://{name}/out"


@pytest.fixture(params=["folder", "bucket"])
def output(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "bucket" else str(tmp_path / "out")


def recipe_for(folder, output, **keys):
    write_jsonl(folder / "data/a.jsonl", sentences(40))
    train = {"steps": 4, "seq_length": 16, "batch_size": 2, "checkpoint_every": 2}
    keys = {"split": {"validation": 0.2}, "model": TINY_MODEL, "train": train} | keys
    return write_recipe(folder, output=output, **keys)


def night(recipe, number, *overrides):
    write_jsonl(recipe.parent / "data/a.jsonl", sentences(40, number))
    return prepare(recipe, *overrides)["id"]


def pin(output):
    return versions.set_pin(open_store(output), None, True)


def age_objects(bucket, days):
    (backend,) = (one for account in s3_backends.values() for one in account.values())
    for key in backend.get_bucket(bucket).keys.values():
        key.last_modified -= timedelta(days=days)


def content(output, version):
    store, folder = open_store(output), f"versions/{version}"
    return {name: store.read(f"{folder}/{name}") for name in store.walk(folder)}


@pytest.mark.parametrize("harm", ["damage", "remove"])
def test_gc_goes_by_manifests_and_not_by_the_cache(output, tmp_path, harm):
    recipe, store = recipe_for(tmp_path, output), open_store(output)
    night(recipe, 0)
    pinned, old, current = pin(output), night(recipe, 1), night(recipe, 2)
    for name in store.names("cache/builds"):
        if harm == "damage":
            store.write(f"cache/builds/{name}", b"{")
        else:
            store.remove(f"cache/builds/{name}")
    if not store.has_links:
        age_objects(output.split("/")[2], days=2)  # so that nothing is spared for being new
    assert collect(output, 1, False).versions == [old]
    assert [find_problems(Dataset.open(output, version)) for version in (pinned, current)] == [[], []]


def test_a_damaged_manifest_in_a_bucket_stops_all_removal(bucket, tmp_path):
    recipe, store = recipe_for(tmp_path, bucket), open_store(bucket)
    night(recipe, 0)
    name = f"versions/{pin(bucket)}/manifest.json"
    whole = store.read(name)
    store.write(name, whole[:100])
    write_jsonl(tmp_path / "data/a.jsonl", sentences(9))
    assert name in prepare(recipe, "keep_versions=1")["nothing_removed_because"]
    with pytest.raises(DamagedError, match="Restore it"):
        collect(bucket, 1, False)
    store.write(name, whole)
    assert find_problems(Dataset.open(bucket, name.split("/")[1])) == []


def test_a_damaged_history_costs_no_recent_version(tmp_path):
    recipe = recipe_for(tmp_path, "out")
    made = [night(recipe, number) for number in range(3)]
    (tmp_path / "out/history.txt").write_bytes(b"\0\0\0")
    newest = night(recipe, 3)
    assert {path.name for path in (tmp_path / "out/versions").iterdir()} == {*made[1:], newest}


def test_gc_is_refused_while_a_prepare_reuses_old_shards(bucket, tmp_path, monkeypatch):
    recipe, publish = recipe_for(tmp_path, bucket), versions.switch_to
    first, _ = night(recipe, 0), night(recipe, 1)

    def after_a_gc(*arguments):
        with pytest.raises(BusyError, match="preparing"):
            collect(bucket, 1, False)
        return publish(*arguments)

    monkeypatch.setattr(versions, "switch_to", after_a_gc)
    assert night(recipe, 0) == first
    assert find_problems(Dataset.open(bucket)) == []


def test_a_second_training_of_one_run_is_refused(output, tmp_path):
    recipe, refusals = recipe_for(tmp_path, output), []
    prepare(recipe)

    def start_another(event):
        if event.event == "step" and event.step == 1:
            with pytest.raises(BusyError, match="training run") as refusal:
                train_recipe(load_recipe(recipe))
            refusals.append(refusal)

    assert train_recipe(load_recipe(recipe), start_another)["steps"] == 4
    assert len(refusals) == 1
    assert train_recipe(load_recipe(recipe))["already_finished"]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_killed_holders_lease_ends(bucket, tmp_path, monkeypatch, elsewhere):
    code = (
        "import os, sys; from lmcore.storage import locks, opening\n"
        "with locks.hold(opening.open_store(sys.argv[1]), 'dataset', 'working'): os._exit(0)"
    )
    if elsewhere:
        monkeypatch.setenv("TMPDIR", str(tmp_path))  # this process has settled on its own already
    store = open_store(bucket)
    assert not locks.is_held(store, "dataset") and leases.tempfile.gettempdir() != str(tmp_path)
    subprocess.run([sys.executable, "-c", code, bucket], check=True)
    assert locks.is_held(store, "dataset") == elsewhere
    if elsewhere:
        monkeypatch.setattr(leases, "LEASE_SECONDS", 0.5)
        time.sleep(1.1)
    with locks.hold(store, "dataset", "carrying on"):
        assert b"carrying on" in store.read(".locks/dataset")


def test_a_holder_that_lost_its_lease_writes_nothing(bucket, s3, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.4)
    store = open_store(bucket)
    with locks.hold(store, "dataset", "sleeping"):
        s3.fs.pipe_file(store.path(".locks/dataset"), b"another's")
        time.sleep(0.3)
        with pytest.raises(BusyError, match="taken over"):
            store.write("history.txt", b"")
    assert (store.exists("history.txt"), store.read(".locks/dataset")) == (False, b"another's")


def test_a_503_on_a_shard_is_tried_again_and_is_no_damage(bucket, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(retrying, "PAUSES_SECONDS", (0, 0))
    prepare(recipe_for(tmp_path, bucket))
    dataset, opened = Dataset.open(bucket), type(s3.fs)._open
    errors = [TimeoutError(), OSError(16, "Service Unavailable")]

    def failing(fs, path, *arguments, **keywords):
        if errors:
            raise errors.pop()
        return opened(fs, path, *arguments, **keywords)

    monkeypatch.setattr(type(s3.fs), "_open", failing)
    assert sorted(dataset.documents()) == sorted(sentences(40))
    for use in (lambda: list(dataset.documents()), lambda: find_problems(dataset)):
        errors += [TimeoutError()] * 99
        with pytest.raises(TimeoutError):
            use()


@pytest.mark.parametrize("change", ["template", "broken", "empty file", "clean", "reading"])
def test_a_pinned_version_never_changes(output, tmp_path, change):
    prepare(recipe_for(tmp_path, "first"))
    shutil.copytree(tmp_path / "first/dataset/vocab", tmp_path / "vocab")
    recipe = recipe_for(
        tmp_path, output, bad_records="skip", tokenizer={"type": "pretrained", "path": "vocab"}
    )
    prepare(recipe)
    pinned, overrides = pin(output), []
    before = content(output, pinned)
    if change == "template":
        (tmp_path / "vocab/chat_template.jinja").write_text("{{ messages }}")
    elif change == "broken":
        with (tmp_path / "data/a.jsonl").open("a") as file:
            file.write("{broken\n")
    elif change == "empty file":
        (tmp_path / "data/b.jsonl").touch()
    else:
        overrides = ["clean.dedup=exact" if change == "clean" else "sources.docs.format=jsonl"]
    assert (prepare(recipe, *overrides)["id"] == pinned) == (change == "reading")
    assert content(output, pinned) == before


def test_the_manifest_records_the_settings_and_no_path(tmp_path):
    write_jsonl(tmp_path / "eval.jsonl", ["one two three four five six seven"])
    clean = {"min_chars": 5, "decontaminate": {"path": "eval.jsonl", "ngram": 5}}
    prepare(recipe_for(tmp_path, "out", clean=clean))
    text = (tmp_path / "out/dataset/manifest.json").read_text()
    settings = json.loads(text)["settings"]
    assert (settings["clean"]["min_chars"], settings["clean"]["decontaminate"]["ngram"]) == (5, 5)
    assert (settings["sources"]["docs"]["text"], settings["tokenizer"]["type"]) == (["text"], "char")
    assert str(tmp_path) not in text


def test_a_second_recipe_cannot_replace_the_dataset(output, tmp_path):
    first = prepare(recipe_for(tmp_path / "ours", output))["id"]
    for other in (
        recipe_for(tmp_path / "theirs", output),
        write_recipe(
            tmp_path / "ours", "second", output=output, sources={"docs": {"path": "../theirs/data"}}
        ),
    ):
        with pytest.raises(InputError, match=r"ours/recipe.yaml.*delete .*owner.json"):
            prepare(other)
    assert Dataset.open(output).id == first

    # The same sources under another recipe, the recipe moved with its data, and edited.
    assert prepare(shutil.copy(tmp_path / "ours/recipe.yaml", tmp_path / "ours/copy.yaml"))["id"] == first
    moved = (tmp_path / "ours").rename(tmp_path / "moved") / "recipe.yaml"
    assert prepare(moved)["id"] == first
    assert prepare(moved, "sources.docs.path=../theirs/data")["id"] == first
    open_store(output).remove("owner.json")
    assert (
        prepare(write_recipe(tmp_path, output=output, sources={"b": {"path": "moved/data"}}))["id"] != first
    )


def test_a_tokenizer_that_is_changed_back_has_its_earlier_ids(output, tmp_path):
    recipe = recipe_for(tmp_path, output, keep_versions=1)
    prepare(recipe)
    earlier = Dataset.open(output).tokenizer.vocab
    write_jsonl(tmp_path / "data/b.jsonl", ["zzzz " * 100])
    prepare(recipe, "tokenizer.vocab_size=280")
    collect(output, 1, False)
    prepare(recipe)
    assert Dataset.open(output).tokenizer.vocab == earlier
    prepare(recipe, rebuild_vocab=True)
    assert Dataset.open(output).tokenizer.vocab != earlier


def test_megatron_gets_both_splits_in_one_file(tmp_path):
    prepare(recipe_for(tmp_path, "out"))
    export_once(Dataset.open(tmp_path / "out"), tmp_path / "blend", "megatron")
    assert json.loads((tmp_path / "blend/blend.json").read_text()) == {
        "train": ["1", f"{tmp_path}/blend/train-00000-docs"],
        "valid": ["1", f"{tmp_path}/blend/validation-00000-docs"],
        "test": None,
    }


def test_a_recipe_that_takes_other_files_of_the_same_folder_is_refused(tmp_path):
    prepare(recipe_for(tmp_path, "out"))
    write_jsonl(tmp_path / "data/b.jsonl", sentences(9))
    with pytest.raises(InputError, match="other sources"):
        prepare(write_recipe(tmp_path, "second", sources={"docs": {"path": "data", "exclude": "a.jsonl"}}))


def test_gc_tries_again_after_a_passing_error(tmp_path, monkeypatch):
    recipe, read, errors = recipe_for(tmp_path, "out"), Store.read, [OSError(errno.EIO, "Input/output error")]
    old, _ = night(recipe, 0), night(recipe, 1)

    def failing_once(store, name):
        if errors:
            raise errors.pop()
        return read(store, name)

    monkeypatch.setattr(Store, "read", failing_once)
    assert collect(str(tmp_path / "out"), 1, False).versions == [old]
    assert not errors


def test_two_outputs_cannot_share_an_export(tmp_path):
    recipe = recipe_for(tmp_path, "out", export={"format": "bin", "path": "blend"})
    prepare(recipe)
    with pytest.raises(InputError, match=r"is the export of .*/out\."):
        prepare(recipe, "output=other")
    (tmp_path / "out").rename(tmp_path / "moved")
    assert prepare(recipe, "output=moved")["export"]["written"] == 0
