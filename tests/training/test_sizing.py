"""`model.size` and `train.minutes`, and what `plan` says of a run."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from flows.cli.views.plan import describe_plan
from lmcore.base.errors import InputError
from lmcore.commands import plan as planning
from lmcore.commands.trace import trace
from lmcore.recipe import load_recipe
from lmcore.training import memory, rules, settling
from lmcore.training.corpus import Corpus
from lmcore.training.identity import shaping_settings
from lmcore.training.sizing import Sizer
from lmcore.training.speed import DeviceSpeed

from support import plan, prepare, sentences, train_recipe, write_jsonl, write_recipe

LAPTOP = DeviceSpeed(flop=5e-12, bfloat16_flop=5e-12, number=1e-10, call=1e-6)
LARGE = Corpus(vocab_size=8192, text_tokens=10**9)


class Killed(BaseException):
    pass


@pytest.fixture
def recipe(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(200))
    file = write_recipe(tmp_path, split={"validation": 0.1}, train={"device": "cpu"})
    return lambda *overrides: load_recipe(file, overrides=overrides)


@pytest.fixture
def train(recipe):
    def train(*overrides, killed_at=None):
        def watch(event):
            if event.event == "step" and event.step == killed_at:
                raise Killed

        prepare(recipe().file, *overrides)
        return train_recipe(recipe(*overrides), watch)

    return train


def choose(recipe, corpus=LARGE, speed=LAPTOP):
    return Sizer(recipe, corpus, torch.device("cpu"), 1, speed).choose()


def record(result):
    return json.loads(Path(result["path"], "run.json").read_text())


def losses(result):
    return [
        json.loads(line)["loss"] for line in Path(result["path"], "metrics.jsonl").read_text().splitlines()
    ]


@pytest.mark.parametrize(
    ("kind", "size", "parameters"),
    [("qwen3", "2.5m", 2.5e6), ("qwen3", "20M", 2e7), ("llama", "1.2B", 1.2e9), ("gpt2", "124e6", 124e6)],
)
def test_a_size_gives_a_model_of_about_that_many_parameters(recipe, kind, size, parameters):
    choice = choose(recipe(f"model.type={kind}", f"model.size={size}"))
    assert choice.cost.parameters == pytest.approx(parameters, rel=0.08)
    assert 15 < choice.cost.width / choice.cost.layers < 130
    assert (choice.recipe.optimizer.type, choice.steps) == ("muon", 1000)


def test_any_key_overrides_even_one_that_spells_a_default(recipe):
    keys = ["model.hidden_size=200", "train.batch_size=16", "optimizer.type=adamw", "optimizer.lr=1e-4"]
    choice = choose(recipe("model.size=5M", *keys))
    settled = choice.recipe
    assert (choice.cost.width, settled.train.batch_size) == (200, 16)
    assert (settled.optimizer.type, settled.optimizer.lr, settled.optimizer.embedding_lr) == (
        "adamw",
        1e-4,
        4e-4,
    )
    assert choice.derived["optimizer"].keys() == {"embedding_lr", "weight_decay"}
    sized = shaping_settings(recipe("model.size=5M"))
    assert shaping_settings(recipe("model.size=5M", "optimizer.type=adamw")) != sized
    assert shaping_settings(recipe("model.size=5000K", "train.sharding=full")) == sized
    assert shaping_settings(recipe("optimizer.type=adamw")) == {}


@pytest.mark.parametrize(
    "key", ["num_attention_heads=3", "num_key_value_heads=4", "max_position_embeddings=48"]
)
def test_the_shape_suits_a_key_that_is_given(train, key):
    result = train("model.size=300K", "train.steps=1", f"model.{key}")
    assert result["parameters"] == pytest.approx(300_000, rel=0.2)


def test_auto_grows_with_the_time_until_the_data_runs_out(recipe):
    small = Corpus(vocab_size=8192, text_tokens=10**6)
    on_large, on_small = (
        [choose(recipe("model.size=auto", f"train.minutes={minutes}"), corpus) for minutes in (2, 60, 3000)]
        for corpus in (LARGE, small)
    )
    first, second, third = (choice.cost.parameters for choice in on_large)
    assert first < second < third
    assert {choice.recipe.optimizer.weight_decay for choice in on_large[:2]} == {0.1}
    longest = on_small[-1]
    assert longest.cost.block_weights < 3.2e6 < on_large[-1].cost.block_weights
    assert longest.steps * small.tokens_per_step(longest.recipe.train) == pytest.approx(40e6, rel=0.01)
    assert longest.recipe.optimizer.weight_decay > 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.size=big"], "such as 20M, but is 'big'"),
        (["model.size=20"], "from 10K to 100B"),
        (["model={size: 20M, path: gpt2}"], "size is for a new model"),
        (["model.size=20M", "sources.docs.kind=pairs"], "no rules for pairs"),
        (["train.minutes=1", "train.steps=5"], "give steps or minutes, not both"),
        (["train.minutes=0"], "train.minutes"),
        (["model.size=20K"], "the smallest model with a vocabulary of 8,192"),
    ],
)
def test_a_dial_that_cannot_be_met_says_why(recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        choose(recipe(*overrides))


def test_minutes_are_timed_once_so_that_a_run_resumes_exactly(train, monkeypatch):
    dial = ["model.size=auto", "train.minutes=1", "train.checkpoint_every=4"]
    monkeypatch.setattr(settling, "measure_device", lambda device: LAPTOP)
    monkeypatch.setattr(settling, "time_steps", lambda trainer, seconds: 5.0)
    clock = itertools.count(step=10)
    monkeypatch.setattr(settling, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    unbroken = train(*dial, "output=unbroken")
    assert unbroken["steps"] == 9  # at 5 seconds each, in the 50 that timing left, with some to spare
    with pytest.raises(Killed):
        train(*dial, killed_at=5)
    monkeypatch.setattr(settling, "time_steps", None)
    resumed = train(*dial)
    derived = record(resumed)["derived"]
    assert (resumed["resumed_from"], resumed["steps"]) == (4, derived["train"]["steps"])
    assert losses(resumed) == losses(unbroken)
    assert train(*dial)["already_finished"]
    assert record(resumed)["recipe"]["optimizer"]["lr"] == derived["optimizer"]["lr"]
    traced = trace(str(Path(resumed["path"]).parents[1]), resumed["steps"])
    assert traced.documents[-1].sequence == derived["train"]["batch_size"] - 1
    assert AutoModelForCausalLM.from_pretrained(resumed["model"]).num_parameters() == resumed["parameters"]


def test_minutes_alone_change_only_the_steps(train, recipe):
    result = train("train.minutes=0.01", "train.seq_length=16", "train.batch_size=2")
    assert record(result)["derived"] == {"train": {"compile": False, "steps": result["steps"]}}
    assert (result["parameters"], result["peak_lr"]) == (train("train.steps=20")["parameters"], 3e-4)


def test_an_override_replaces_the_length_and_keeps_the_size(tmp_path):
    file = write_recipe(tmp_path, model={"size": "auto", "head_dim": 8}, train={"minutes": 5})
    recipe = load_recipe(file, overrides=["model.type=gpt2", "train.epochs=2"])
    assert (recipe.model.size, recipe.model.config_keys) == ("auto", {})
    assert (recipe.train.minutes, recipe.train.epochs) == (None, 2)
    assert load_recipe(file, overrides=["model.path=gpt2"]).model.size is None


def test_a_run_that_carries_on_keeps_its_parents_shape(train, recipe, tmp_path, monkeypatch):
    dial = ["model.size=auto", "train.init_from=latest", "promote=always"]
    first = train(*dial, "train.steps=3")
    write_jsonl(tmp_path / "data/b.jsonl", sentences(1000, start=200))
    prepare(recipe().file)
    monkeypatch.setattr(rules, "TOKENS_PER_PARAMETER", 1)
    assert plan(recipe("model.size=auto", "train.steps=900"))["forecast"]["parameters"] > first["parameters"]
    assert plan(recipe(*dial, "train.steps=900"))["forecast"]["parameters"] == first["parameters"]
    second = train(*dial, "train.steps=3")
    assert second["started_from"] == first["id"]
    assert record(second)["derived"]["model"] == record(first)["derived"]["model"]


def test_plan_gives_the_parameters_and_epochs_that_the_run_then_has(train, recipe):
    dial = ["model.size=100K", "train.steps=6"]
    rough = planning.plan(recipe(*dial))
    assert "rough until the dataset is prepared" in describe_plan(rough)
    prepare(recipe().file)
    planned = planning.plan(recipe(*dial))
    result = train(*dial)
    assert (planned.forecast.parameters, planned.forecast.steps) == (result["parameters"], 6)
    assert planned.forecast.epochs == pytest.approx(result["epochs"]["docs"], rel=0.01)
    assert rough.forecast.epochs == pytest.approx(result["epochs"]["docs"], rel=0.5)
    assert f"{result['parameters']:,} parameters, 6 steps" in describe_plan(planned)
    assert planning.plan(recipe(*dial)).forecast is None
    assert describe_plan(planning.plan(recipe("model.size=90B"))).endswith("GB. Lower model.size.")


def test_a_run_that_would_not_fit_gets_smaller_micro_batches(train, recipe, monkeypatch):
    settings = ["train.steps=2", "train.precision=float32"]
    whole, events = train(*settings, "output=whole"), []
    monkeypatch.setattr(memory, "machine_bytes", lambda: 600_000_000)
    prepare(recipe().file)
    cut = train_recipe(recipe(*settings), events.append)
    assert "train.micro_batch_size is 4." in events[0].text
    assert losses(cut) == pytest.approx(losses(whole), abs=1e-5)
    with pytest.raises(
        InputError, match=r"64 windows of 256 tokens needs at least .* or train\.micro_batch_size"
    ):
        train("train.batch_size=64", "train.micro_batch_size=64")
