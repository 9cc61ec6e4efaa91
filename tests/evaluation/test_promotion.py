"""Good nights are promoted and bad ones are not, on real text."""

import random
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from lmcore import Dataset
from lmcore.commands import switching
from lmcore.commands.evaluate import evaluate
from lmcore.commands.prepare import make_shards
from lmcore.evaluation import promoting
from lmcore.evaluation.held_out import HeldOut
from lmcore.preparation.build import start_build
from lmcore.preparation.publishing import publish_dataset
from lmcore.recipe import load_recipe
from lmcore.runs.run import Run
from lmcore.storage.jobs import ThreadExecutor
from lmcore.storage.store import Store

from nights import Killed, nights_fixture  # noqa: F401
from support import prepare, write_jsonl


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


@pytest.mark.parametrize(
    "how", ["added", "in place of the data", "beside real text", "with the model's version gone"]
)
def test_garbage_that_lowers_the_reported_loss_is_not_promoted(nights, how):
    first = nights.run("train.steps=150")
    if how == "in place of the data":
        shutil.rmtree(nights.folder / "data")
    rng, alphabet = (
        random.Random(0),
        "0123456789" if how == "beside real text" else "abcdefghijklmnopqrstuvwxyz0123456789 ",
    )
    garbage_file = nights.add(texts=["".join(rng.choices(alphabet, k=200)) for _ in range(750)])
    if how == "with the model's version gone":
        prepare(nights.recipe)
        shutil.rmtree(nights.output / "versions" / first["dataset"])
    garbage = nights.run(
        "train.steps=40", "promote.max_regression=0.5", new=200 if how == "beside real text" else 0
    )
    assert bits(garbage) < bits(garbage, "before")
    assert (garbage["promoted"], nights.model) == (False, first["id"])

    if how == "added":  # taking it out again is no loss that should hold the next night back
        garbage_file.unlink()
        with start_build(load_recipe(nights.recipe), nullcontext(ThreadExecutor(1))) as build:
            assert publish_dataset(build, *make_shards(build), 0.1).id == first["dataset"]


def test_garbage_at_the_end_of_a_file_with_a_tail_split_is_not_promoted(nights):
    nights.run("train.steps=150", "split.by=tail", new=0)
    rng, file = random.Random(0), nights.folder / "data/01.jsonl"
    garbage = write_jsonl(
        nights.folder / "g", ["".join(rng.choices("abcdefghijklmnop ", k=200)) for _ in range(750)]
    )
    file.write_text(file.read_text() + garbage.read_text())
    assert not nights.run("train.steps=40", "split.by=tail", new=0)["promoted"]


def test_small_losses_on_a_set_do_not_add_up(nights):
    """Each night learns more of a list, and forgets a little Shakespeare."""

    def night(*settings):
        nights.add(
            texts=[
                f"Go to {n}, then go on. " * 6 for n in range(100 * nights.files, 100 * nights.files + 100)
            ]
        )
        return nights.run("evaluate.plays=plays.jsonl", *settings, new=0)

    write_jsonl(nights.folder / "plays.jsonl", [nights.speeches.pop() for _ in range(60)])
    night("train.steps=100")
    (nights.folder / "data/01.jsonl").unlink()
    for _ in range(10):
        result = night("train.steps=2", "optimizer.lr=2e-3")
        changes = {one["against"]: one["change"] for one in result["comparisons"] if one["set"] == "plays"}
        if not result["promoted"]:
            break
    last_night, (anchor, in_all) = changes.pop(result["started_from"]), changes.popitem()
    assert 0 < last_night < 0.02 < in_all
    assert f"worse than run {anchor} on 'plays'" in result["reason"]

    switching.promote(str(nights.output), result["id"])  # which accepts the loss so far
    assert night("train.steps=1", "optimizer.lr=1e-3")["promoted"]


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
    assert evaluate(raised["model"], [str(nights.output)]).left_out == len(validation & trained)
    assert sum(one["items"] for one in raised["comparisons"][1:3]) == len(validation - trained)


def test_validation_while_training_leaves_them_out_too(nights):
    learned = nights.add(texts=[f"{n} " + "z" * 100 for n in range(600)])
    nights.run("split.validation=0", new=0)
    settings = ["split.validation=0.3", "train.steps=1", "optimizer.lr=1e-9", "promote=never"]
    assert nights.run(*settings, new=0)["validation_loss"] is None
    beside_them = nights.run(*settings, new=100)["validation_loss"]
    learned.unlink()
    (nights.folder / "data/01.jsonl").unlink()
    assert beside_them == pytest.approx(nights.run(*settings, new=0)["validation_loss"], rel=0.02)


@pytest.mark.parametrize("change", ["a filter rewrites", "the version is gone", "a shard is lost"])
def test_trained_records_are_known_again(nights, change):
    first, settings = nights.run(), ["split.validation=0.3"]
    trained = {text.upper() for text in Dataset.open(nights.output).documents("train")}
    if change == "a filter rewrites":
        (nights.folder / "mine.py").write_text("def loud(text):\n    return text.upper()\n")
        settings = ["clean.filters=mine:loud"]
    else:
        prepare(nights.recipe, *settings)
        version = nights.output / "versions" / first["dataset"]
        for path in version.glob("manifest.json" if change == "the version is gone" else "tokens/*/*"):
            path.unlink()
    texts = held_out_texts(nights, nights.run(*settings))
    assert texts and not {text.upper() for text in texts} & trained


def test_after_a_change_to_a_tail_split_only_new_files_are_scored(nights):
    shutil.rmtree(nights.folder / "data")
    books = ["\n".join(f"Line {n} of book {book}." for n in range(300)) for book in range(2)]
    nights.add(texts=books[:1])
    nights.run("split.validation=0", new=0)
    nights.add(texts=books[1:])
    (text,) = held_out_texts(nights, nights.run("split.by=tail", new=0))
    assert books[1].endswith(text)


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
