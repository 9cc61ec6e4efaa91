"""Nights stay in order through rollbacks, copies and lost files, and old weights are freed."""

import errno
import shutil
from pathlib import Path

import pytest

from lmcore import Dataset
from lmcore.base.errors import DamagedError, InputError, LmcoreError
from lmcore.commands import switching
from lmcore.commands.gc import collect
from lmcore.commands.runs import list_runs
from lmcore.commands.trace import trace
from lmcore.commands.train import train_and_decide
from lmcore.recipe import load_recipe
from lmcore.storage.store import Store
from lmcore.training import launch

from nights import nights_fixture  # noqa: F401
from support import prepare


def with_weights(nights):
    return {path.parts[-3] for path in nights.output.glob("runs/*/*/*.safetensors")}


def test_the_next_night_respects_a_rollback_and_a_promotion(nights):
    first, second, output = nights.run("keep_versions=1"), nights.run("keep_versions=1"), str(nights.output)
    nights.run("keep_versions=1", "promote=never")
    collect(output, 1, False)
    assert trace(output, 1, first["id"]).documents and trace(output, 1, second["id"]).documents
    nights.run(killed_at=7)

    assert switching.roll_back_model(output).current == nights.model == first["id"]
    with pytest.raises(InputError, match="no model before it"):
        switching.roll_back_model(output)
    third = nights.run(new=0)
    assert f"run {first['id']} was then chosen by hand" in nights.notes[0]
    assert (third["started_from"], third["promoted"]) == (first["id"], True)
    switching.roll_back_model(output)
    assert nights.run("promote=always", new=0)["reason"] == "It was the model, and was rolled back."

    switching.promote(output, second["id"])
    assert nights.run()["started_from"] == second["id"]
    states = [run.state for run in list_runs(output).runs]
    assert states == ["replaced", "replaced", "not promoted", "given up", "rolled back", "model"]


def test_a_version_that_was_rolled_back_is_not_published_again_until_asked(nights):
    output, good = str(nights.output), prepare(nights.recipe)["id"]
    nights.add()
    bad = prepare(nights.recipe)["id"]
    assert switching.roll_back_dataset(output).current == good
    with pytest.raises(InputError, match="none to return to"):
        switching.roll_back_dataset(output)
    collect(output, 1, False)
    again = prepare(nights.recipe)
    assert (again["id"], again["rejected"], again["changed"], Dataset.open(output).id) == (
        good,
        bad,
        False,
        good,
    )
    switching.promote(output, bad)
    assert (prepare(nights.recipe)["rejected"], Dataset.open(output).id) == (None, bad)
    switching.roll_back_dataset(output)
    nights.add()
    assert prepare(nights.recipe)["id"] not in (good, bad)


@pytest.mark.parametrize("by_hand", ["promote", "rollback --dataset"])
def test_an_interrupted_run_does_not_undo_what_a_person_chose(nights, by_hand):
    first, second = nights.run(), nights.run()
    nights.run(killed_at=7)
    if by_hand == "promote":
        switching.promote(str(nights.output), first["id"])
        assert nights.run(new=0)["started_from"] == first["id"]
    else:
        switching.roll_back_dataset(str(nights.output))
        assert nights.run(new=0)["id"] == nights.model == second["id"]
    assert "is given up" in nights.notes[0]


def test_older_data_or_settings_put_back_do_not_bring_back_an_old_model(nights):
    first = nights.run(new=0)
    added = nights.add()
    second, other = nights.run(new=0), nights.run("train.steps=60", new=0)
    assert other["started_from"] == second["started_from"] == first["id"]
    assert (nights.run(new=0)["id"], nights.model) == (second["id"], other["id"])
    added.unlink()
    back = nights.run(new=0)
    assert (back["dataset"], back["started_from"]) == (first["dataset"], other["id"])


@pytest.mark.parametrize("has_record", [True, False])
def test_a_copy_that_followed_links_carries_on(nights, has_record):
    nights.run()
    last = nights.run()
    nights.output = Path(shutil.copytree(nights.output, nights.folder / "copy"))
    if not has_record:  # as in release 0.1.0
        (nights.output / "promotions.json").unlink()
    result = nights.run()
    assert (result["started_from"], nights.model) == (last["id"], result["id"])


@pytest.mark.parametrize("name", ["run.json", "promotions.json"])
def test_a_record_that_cannot_be_read_never_means_a_fresh_start(nights, monkeypatch, name):
    first, read = nights.run(), Store.read

    def failing(store, path):
        if path.endswith(name):
            raise OSError(errno.EIO, "Input/output error")
        return read(store, path)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Store, "read", failing)
        nights.run()
    (record,) = nights.output.rglob(name)
    content = record.read_bytes()
    record.write_bytes(content[:20])
    with pytest.raises(DamagedError, match=name):
        nights.run(new=0)
    record.write_bytes(content)
    assert nights.run(new=0)["started_from"] == first["id"]


@pytest.mark.parametrize("lost", ["shard", "parent", "version"])
def test_an_interrupted_run_that_cannot_be_resumed_is_given_up(nights, lost):
    first, second = nights.run(), nights.run()
    nights.run(killed_at=7)
    version = (nights.output / "dataset").resolve()
    if lost == "shard":
        next(version.glob("tokens/train/*")).unlink()
    else:
        shutil.rmtree(second["path"] if lost == "parent" else version)
    result = nights.run()
    assert (result["dataset"], result["promoted"]) == (nights.dataset["id"], True)
    assert result["started_from"] == (first if lost == "parent" else second)["id"]
    assert sum("is given up" in note for note in nights.notes) == 1
    assert any("stands in for it" in note for note in nights.notes) == (lost == "parent")


def test_a_diverged_run_gives_up_its_checkpoints_and_version_in_time(nights):
    with pytest.raises(LmcoreError, match="not finite"):
        nights.run("optimizer.lr=1e9", "train.checkpoint_every=1", "optimizer.weight_decay=1")
    (checkpoints,), version = nights.output.glob("runs/*/checkpoints"), (nights.output / "dataset").resolve()
    nights.run("keep_versions=1")
    nights.run("keep_versions=1")
    assert not checkpoints.exists() and not version.exists()


def test_keep_runs_frees_old_weights_and_keeps_the_models_and_all_records(nights):
    ids = [nights.run()["id"] for _ in range(3)]
    collect(str(nights.output), 1, False)
    assert with_weights(nights) == set(ids)
    ids += [nights.run("keep_runs=1", "promote=never")["id"] for _ in range(2)]
    assert with_weights(nights) == {ids[1], ids[2], ids[4]}
    listed = list_runs(str(nights.output)).runs
    assert [(run.id, bool(run.bits_per_byte)) for run in listed] == [(id, True) for id in ids]
    with pytest.raises(InputError, match="weights were removed"):
        switching.promote(str(nights.output), ids[0])

    ids.append(nights.run()["id"])
    assert collect(str(nights.output), 1, True, keep_runs=1).runs == [ids[1], ids[4]]
    assert len(with_weights(nights)) == 4
    collect(str(nights.output), 1, False, keep_runs=1)
    assert with_weights(nights) == {ids[2], ids[5]}


def test_a_freed_run_trains_again_only_if_it_has_yet_to_be_decided_on(nights):
    freed = nights.run("promote=never")
    nights.run("promote=never", "train.seed=1", "keep_runs=1", new=0)
    assert nights.run("promote=never", new=0)["model"] is None
    again = nights.run(new=0)
    assert (again["id"], again["already_finished"], again["promoted"]) == (freed["id"], False, True)


def test_a_sweep_that_comes_upon_the_models_run_leaves_it_as_it_is(nights):
    version, recipe = (
        prepare(nights.recipe)["id"],
        load_recipe(nights.recipe, overrides=["train.init_from=null"]),
    )
    named = train_and_decide(recipe, name="mine")
    run, start = launch.train_recipe(recipe, name="optimizer.lr=0.01", trial_version=version)
    assert (run.record.id, start, run.record.name, run.record.is_trial) == (named.id, None, "mine", False)


def test_damaged_weights_are_named_with_the_way_out(nights):
    with Path(nights.run()["model"], "model.safetensors").open("r+b") as file:
        file.write(b"x" * 300)
    with pytest.raises(DamagedError, match=r"cannot load .*lmcore rollback"):
        nights.run()


def test_runs_on_other_held_out_text_are_ranked_only_on_what_they_share(nights):
    first, second = nights.run(), nights.run("clean.dedup=exact", "optimizer.lr=0.02", new=200)
    output = str(nights.output)
    listed = list_runs(output)
    assert [(run.id, run.held_out, run.current) for run in listed.runs] == [
        (first["id"], "A", False),
        (second["id"], "B", True),
    ]
    assert listed.runs[1].differences == {"clean.dedup": "exact", "optimizer.lr": 0.02}
    ranked = list_runs(output, [first["id"], second["id"]])
    assert ranked.shared_items == first["evaluation"]["after"]["sets"]["docs"]["items"]
    shared = second["comparisons"][1]
    assert [run.bits_per_byte for run in ranked.runs] == pytest.approx([shared["candidate"], shared["other"]])
