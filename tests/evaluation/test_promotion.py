"""Good nights are promoted and bad ones are not, on real text."""

import random
import shutil
from pathlib import Path

import pytest

from lmcore import Dataset
from lmcore.commands import switching
from lmcore.commands.evaluate import evaluate
from lmcore.evaluation import promoting
from lmcore.evaluation.held_out import HeldOut
from lmcore.runs.run import Run
from lmcore.storage.store import Store

from nights import Killed, nights_fixture  # noqa: F401
from support import write_jsonl


def bits(result, when="after"):
    return result["evaluation"][when]["bits_per_byte"]


def held_out_texts(nights, result):
    run = Run.load(Store(nights.output), result["id"])
    return {entry.item for entry in HeldOut(Dataset.open(nights.output), [run], 10**6).validation()["docs"]}


def test_a_night_at_a_bad_rate_is_not_promoted_and_the_next_builds_on_the_last_good_one(nights):
    first = nights.run()
    assert first["promoted"] and "better than its start" in first["reason"]
    bad = nights.run("optimizer.lr=3")
    assert (bad["promoted"], bad["current"], nights.model) == (False, first["id"], first["id"])
    assert f"worse than run {first['id']} overall" in bad["reason"]
    assert bad["overrule"] == f"lmcore promote {nights.output} {bad['id']}"
    again = nights.run("optimizer.lr=3", new=0)
    assert (again["already_finished"], again["decided"], again["promoted"]) == (True, False, False)

    good = nights.run()
    assert (good["started_from"], good["promoted"], nights.model) == (first["id"], True, good["id"])
    assert (
        bits(good)
        < bits(good, "before")
        == pytest.approx(evaluate(str(nights.output), run_name=first["id"]).bits_per_byte)
    )
    assert [comparison["set"] for comparison in good["comparisons"]] == ["overall", "docs", "docs (new)"]
    assert evaluate(str(nights.output)).bits_per_byte == pytest.approx(bits(good))


def test_a_first_run_must_beat_its_start_even_with_nothing_held_out(nights):
    wrecked = nights.run("optimizer.lr=30", "split.validation=0")
    assert not wrecked["promoted"] and "worse than its start on its training text" in wrecked["reason"]
    assert not (nights.output / "model").exists()
    assert nights.run("optimizer.lr=30", "split.validation=0", "promote=always", new=0)["promoted"]


def test_garbage_that_lowers_the_reported_loss_is_not_promoted(nights):
    first = nights.run("train.steps=150")
    rng = random.Random(0)
    nights.add(
        texts=["".join(rng.choices("abcdefghijklmnopqrstuvwxyz0123456789 ", k=200)) for _ in range(750)]
    )
    garbage = nights.run("train.steps=40", "promote.max_regression=0.5", new=0)
    assert bits(garbage) < bits(garbage, "before")
    assert (garbage["promoted"], nights.model) == (False, first["id"])


def test_small_losses_on_a_set_do_not_add_up(nights):
    """Each night learns digits, and forgets a little Shakespeare."""
    write_jsonl(nights.folder / "plays.jsonl", [nights.speeches.pop() for _ in range(60)])
    settings = ["evaluate.plays=plays.jsonl"]
    nights.run(*settings, "train.steps=100")
    shutil.rmtree(nights.folder / "data")
    for _ in range(8):
        nights.add(texts=[f"{n} {n * n} " * 8 for n in range(1000 * nights.files, 1000 * nights.files + 100)])
        result = nights.run(*settings, "train.steps=2", "optimizer.lr=3e-3", new=0)
        changes = {one["against"]: one["change"] for one in result["comparisons"] if one["set"] == "plays"}
        if not result["promoted"]:
            break
    last_night, (anchor, in_all) = changes.pop(result["started_from"]), changes.popitem()
    assert 0 < last_night < 0.02 < in_all
    assert f"worse than run {anchor} on 'plays'" in result["reason"]

    switching.promote(str(nights.output), result["id"])  # which accepts the loss so far
    nights.add(texts=[f"{n} {n * n} " * 8 for n in range(100)])
    assert nights.run(*settings, "train.steps=1", "optimizer.lr=1e-3", new=0)["promoted"]


def test_the_best_step_is_offered_and_always_gives_the_last(nights):
    write_jsonl(nights.folder / "held/a.jsonl", ["zzzz" * 20])  # which training only makes less likely
    held = [
        "sources.held.path=held",
        "sources.held.split=validation",
        "split.validation=0",
        "train.eval_every=1",
    ]
    never = nights.run(*held, "promote=never")
    assert never["evaluation"]["step"] == never["best_step"] < 20
    assert not (nights.output / "model").exists()
    switching.promote(str(nights.output), never["id"])
    assert (nights.output / "model").resolve() == Path(never["path"], "best")
    assert bits(nights.run(*held, "promote=always"), "before") == pytest.approx(bits(never))
    assert (nights.output / "model").resolve().name == "model"


def test_what_any_ancestor_trained_on_is_left_out_of_the_scores(nights):
    nights.run()
    trained = set(Dataset.open(nights.output).documents("train"))
    away = [file.rename(nights.folder / file.name) for file in (nights.folder / "data").iterdir()]
    for _ in range(2):  # until the first version is gone
        nights.run("keep_versions=1", "promote=always")
        trained |= set(Dataset.open(nights.output).documents("train"))
    for file in away:
        file.rename(nights.folder / "data" / file.name)
    raised = nights.run("split.validation=0.3", "keep_versions=1")
    validation = set(Dataset.open(nights.output).documents("validation"))
    assert raised["evaluation"]["after"]["left_out"] == len(validation & trained) > 50
    assert held_out_texts(nights, raised) == validation - trained
    assert sum(one["items"] for one in raised["comparisons"][1:3]) == len(validation - trained)


def test_validation_while_training_leaves_them_out_too(nights):
    nights.add(texts=[f"{n} " + "z" * 100 for n in range(300)])
    nights.run("split.validation=0", new=0)
    assert nights.run("split.validation=0.3", new=0)["validation_loss"] is None


def test_a_longer_tail_is_scored_only_where_the_parent_did_not_train(nights):
    shutil.rmtree(nights.folder / "data")
    nights.add(texts=["\n".join(f"Line {n} of the book." for n in range(1000, 2000))])
    nights.run("split.by=tail", new=0)
    (before,) = Dataset.open(nights.output).documents("validation")
    (text,) = held_out_texts(nights, nights.run("split.by=tail", "split.validation=0.3", new=0))
    assert before.endswith(text[25:]) and len(text) > 0.95 * len(before)


def test_a_night_killed_before_its_decision_is_kept(nights, monkeypatch):
    first = nights.run()
    with monkeypatch.context() as patch:
        patch.setattr(promoting, "judge", lambda *_: (_ for _ in ()).throw(Killed))
        assert nights.run() is None
    third = nights.run("train.seed=1")
    (second,) = {path.name for path in (nights.output / "runs").iterdir()} - {first["id"], third["id"]}
    assert third["started_from"] == second
    assert f"Run {second} had finished with no decision. It is now the model." in nights.notes[-1]


def test_of_two_trainings_at_once_the_later_night_stays(nights, monkeypatch):
    nights.run()
    judge, later = promoting.judge, []

    def overtaken(*arguments):
        verdict = judge(*arguments)
        monkeypatch.setattr(promoting, "judge", judge)
        monkeypatch.setattr(Run, "is_running", True)
        later.append(nights.run())
        return verdict

    monkeypatch.setattr(promoting, "judge", overtaken)
    earlier = nights.run("train.steps=60")
    assert (earlier["promoted"], nights.model) == (False, later[0]["id"])
    assert "began later" in earlier["reason"]
