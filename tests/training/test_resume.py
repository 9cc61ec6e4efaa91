"""Training that can be left alone."""

import errno
import io
import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from lmcore import Dataset
from lmcore.base import stopping
from lmcore.base.errors import DamagedError, InputError, LmcoreError
from lmcore.commands.gc import collect
from lmcore.recipe import load_recipe
from lmcore.runs.events import StepEvent
from lmcore.runs.run import all_runs
from lmcore.storage.store import Store
from lmcore.training.checkpoints import read_checkpoint

from support import LMCORE, TINY_MODEL, prepare, sentences, train_recipe, wait_for, write_jsonl, write_recipe


class Killed(BaseException):
    pass


@pytest.fixture
def train(tmp_path):
    """An epoch is about 7 steps."""
    write_jsonl(tmp_path / "data/a.jsonl", sentences(30))
    settings = {
        "steps": 12,
        "seq_length": 24,
        "batch_size": 5,
        "checkpoint_every": 3,
        "eval_every": 6,
        "device": "cpu",
    }
    recipe = write_recipe(
        tmp_path, model=TINY_MODEL, train=settings, split={"validation": 0.2}, optimizer={"lr": 0.01}
    )

    def train(*overrides, output="out", killed_at=None, stopped_at=None):
        def watch(event):
            if isinstance(event, StepEvent) and event.step == killed_at:
                raise Killed
            if isinstance(event, StepEvent) and event.step == stopped_at:
                stopping.requested.set()

        overrides = [*overrides, f"output={output}"]
        prepare(recipe, *overrides)
        try:
            return train_recipe(load_recipe(recipe, overrides=overrides), watch)
        except (Killed, stopping.Stopped):
            stopping.requested.clear()
            return None

    return train


def logged_metrics(result):
    rows = map(json.loads, Path(result["path"], "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key != "tokens_per_second"} for row in rows]


def weights(result):
    return load_file(f"{result['model']}/model.safetensors")


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "adafactor", "muon"])
def test_killed_at_any_step_a_run_resumes_bit_for_bit(train, optimizer):
    settings = [f"optimizer.type={optimizer}", "model.attention_dropout=0.2", "train.checkpoint_every=2"]
    unbroken = train(*settings, output="unbroken")
    for step in range(1, 12):
        assert train(*settings, **{"killed_at" if step % 4 != 1 else "stopped_at": step}) is None
    assert train(*settings, killed_at=12) is None
    resumed = train(*settings)
    assert resumed["resumed_from"] == 12
    assert logged_metrics(resumed) == logged_metrics(unbroken)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)


def test_a_damaged_or_hostile_checkpoint_is_passed_over(train, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    train("train.keep_checkpoints=3", killed_at=10)
    *_, damaged, hostile = sorted(tmp_path.glob("out/runs/*/checkpoints/*"))
    torch.save({"version": 1, "model": Hostile()}, hostile)
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 1
    damaged.write_bytes(content)
    resumed = train()
    assert resumed["resumed_from"] == 3
    assert not (tmp_path / "ran").exists()
    assert logged_metrics(resumed) == logged_metrics(train(output="unbroken"))


def test_a_record_that_cannot_be_read_now_is_not_absent(train, tmp_path, monkeypatch):
    train(killed_at=5)
    write_jsonl(tmp_path / "data/b.jsonl", sentences(5, start=100))
    prepare(tmp_path / "recipe.yaml")
    read = Store.read

    def fail_once(store, name):
        if name.endswith("run.json"):
            monkeypatch.undo()
            raise OSError(errno.EIO, "Input/output error")
        return read(store, name)

    monkeypatch.setattr(Store, "read", fail_once)
    assert collect(str(tmp_path / "out"), 1, False).versions == []
    assert Store.read is read  # so the error did happen
    assert train()["resumed_from"] == 3


def test_a_damaged_record_is_passed_over_only_if_its_run_has_nothing_to_resume(train, tmp_path):
    finished = train("promote=never")
    Path(finished["path"], "run.json").write_text("{")
    (tmp_path / "out/runs/.DS_Store").touch()
    assert all_runs(Store(tmp_path / "out")) == []
    train("train.seed=1", killed_at=5)
    (run,) = all_runs(Store(tmp_path / "out"))
    Path(run.path("run.json")).write_text("")
    with pytest.raises(DamagedError, match=rf"{run.record.id}/run\.json is damaged.*backup"):
        collect(str(tmp_path / "out"), 1, False)


def test_no_failed_read_of_a_checkpoint_counts_as_damage(train, tmp_path, monkeypatch):
    train(killed_at=5)
    (run,) = all_runs(Store(tmp_path / "out"))

    class FailingFile(io.FileIO):
        def read(self, *size):
            if next(reads) == failing:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(*size)

    monkeypatch.setattr(Store, "open", lambda store, name: FailingFile(store.path(name)))
    reads, failing = itertools.count(), None
    assert read_checkpoint(run, 3)["progress"]["step"] == 3
    total = next(reads)
    for failing in [*range(8), *range(8, total, 11)]:  # noqa: B007
        reads = itertools.count()
        with pytest.raises(OSError, match="Input/output"):
            read_checkpoint(run, 3)

    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8))
    failing = None
    with pytest.raises(LmcoreError, match="too little memory"):
        read_checkpoint(run, 3)


def test_a_damaged_line_of_metrics_does_not_take_the_later_ones_with_it(train, tmp_path):
    train(killed_at=7)
    (metrics,) = tmp_path.glob("out/runs/*/metrics.jsonl")
    metrics.write_bytes(metrics.read_bytes().replace(b'{"step": 2', b"\xff"))
    assert [row["step"] for row in logged_metrics(train())] == [1, *range(3, 13)]


def test_the_last_checkpoints_and_the_best_are_kept(train, tmp_path):
    write_jsonl(tmp_path / "held/a.jsonl", ["zzzz" * 20])  # which training only makes less likely
    held = [
        "sources.held.path=held",
        "sources.held.split=validation",
        "split.validation=0",
        "train.eval_every=1",
    ]
    result = train(*held)
    assert result["best_step"] < 6
    kept = sorted(int(path.stem[5:]) for path in Path(result["path"], "checkpoints").iterdir())
    assert kept == [result["best_step"], 9, 12]
    assert Path(result["path"], "best/model.safetensors").exists()
    train(*held, "train.seed=1")
    assert not Path(result["path"], "checkpoints").exists()


def test_an_interrupted_run_is_finished_first_on_its_own_version(train, tmp_path):
    unbroken = train(output="unbroken")
    train(killed_at=5)
    write_jsonl(tmp_path / "data/b.jsonl", sentences(5, start=100))
    prepare(tmp_path / "recipe.yaml")
    collect(str(tmp_path / "out"), 1, False)
    resumed = train("keep_versions=1")
    assert (resumed["resumed_from"], logged_metrics(resumed)) == (3, logged_metrics(unbroken))
    assert train()["dataset"] == Dataset.open(tmp_path / "out").id != resumed["dataset"]


def test_init_from_latest_carries_the_model_over_when_the_data_changes(train, tmp_path):
    first = train()
    assert train("train.init_from=latest") == first | {"already_finished": True, "decided": False}
    assert train("train.init_from=latest", "train.seed=1", "promote=never")["started_from"] is None
    assert train()["id"] == first["id"]
    write_jsonl(tmp_path / "data/b.jsonl", sentences(5, start=100))
    train("train.init_from=latest", killed_at=4)
    second = train("train.init_from=latest")
    assert second["started_from"] == first["id"]
    assert logged_metrics(second)[0]["loss"] < logged_metrics(first)[0]["loss"] - 1
    assert train("train.init_from=latest")["already_finished"]
    with pytest.raises(InputError, match="another vocabulary"):
        train("train.init_from=latest", "tokenizer.type=bpe")


def test_epochs_stand_in_for_steps(train, tmp_path):
    result = train("train.epochs=2")
    assert result["steps"] == round(
        2 * (Dataset.open(tmp_path / "out").manifest.token_count("train") // 24) / 5
    )
    assert result["epochs"]["docs"] == pytest.approx(2, abs=0.15)


def test_a_loss_that_is_not_finite_names_its_step_and_keeps_a_good_checkpoint(train, tmp_path):
    with pytest.raises(LmcoreError, match=r"not finite at step \d+\. The checkpoint of step \d+ is kept"):
        train("optimizer.lr=1e9", "train.checkpoint_every=1", "optimizer.weight_decay=1")
    saved = torch.load(max(tmp_path.glob("out/runs/*/checkpoints/*")), weights_only=True)
    assert all(tensor.isfinite().all() for tensor in saved["model"].values())
    assert not (tmp_path / "out/model").exists()


def test_two_processes_match_one_and_either_resumes_the_other(train):
    one = train(output="one")
    train(killed_at=4)
    two = train("train.processes=2", "train.micro_batch_size=2")
    assert (two["id"], two["resumed_from"]) == (one["id"], 3)
    assert [row["loss"] for row in logged_metrics(two)] == pytest.approx(
        [row["loss"] for row in logged_metrics(one)], abs=1e-4
    )
    assert two["validation_loss"] == pytest.approx(one["validation_loss"], abs=1e-4)
    torch.testing.assert_close(weights(two), weights(one), rtol=0, atol=2e-4)


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGTERM, 1), (signal.SIGINT, 2)])
def test_a_signal_saves_first(train, server, tmp_path, number, processes):
    prepare(tmp_path / "recipe.yaml")
    endless = [f"train.{key}=1000000" for key in ("steps", "checkpoint_every", "eval_every")]
    arguments = [LMCORE, "train", tmp_path / "recipe.yaml", *endless, f"train.processes={processes}"]
    command = psutil.Popen(arguments, env=server, stderr=subprocess.PIPE, text=True, start_new_session=True)
    (metrics,) = wait_for(
        lambda: [p for p in tmp_path.glob("out/runs/*/metrics.jsonl") if p.stat().st_size], 180
    )
    children = command.children(recursive=True)
    os.killpg(command.pid, number)
    if number == signal.SIGTERM:
        command.send_signal(number)
    stderr = command.communicate()[1]
    steps = len(metrics.read_text().splitlines())
    assert f"Saved at step {steps:,}" in stderr
    assert "Traceback" not in stderr
    assert command.returncode in (130, -signal.SIGTERM)
    assert [path.name for path in metrics.parent.glob("checkpoints/*")] == [f"step-{steps:08}.pt"]
    assert not any(child.is_running() for child in children)
