import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from lmcore import Dataset
from lmcore.base.errors import InputError
from lmcore.chat.turns import IGNORED
from lmcore.models.building import build_model
from lmcore.models.generate import Sampler
from lmcore.recipe import load_recipe
from lmcore.training import loss
from lmcore.training.data import TokenBatches

from support import TINY_MODEL, prepare, sentences, train_recipe, write_jsonl, write_recipe


@pytest.fixture
def recipe(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(300))
    train = {"steps": 3, "seq_length": 32, "batch_size": 8, "device": "cpu"}
    file = write_recipe(
        tmp_path, model=TINY_MODEL, train=train, split={"validation": 0.1}, optimizer={"lr": 0.01}
    )
    prepare(file)
    return lambda *overrides: load_recipe(file, overrides=overrides)


def metrics(result):
    return [json.loads(line) for line in Path(result["path"], "metrics.jsonl").read_text().splitlines()]


def test_a_run_learns_and_leaves_a_model_that_transformers_loads(recipe, tmp_path):
    result = train_recipe(recipe("train.steps=120", "train.eval_every=50"))
    rows = metrics(result)
    assert [row["step"] for row in rows] == list(range(1, 121))
    assert [row["step"] for row in rows if "validation_loss" in row] == [50, 100, 120]
    assert max(row["lr"] for row in rows) == result["peak_lr"] == 0.01
    assert result["validation_loss"] < 1.2 < 5 < rows[0]["loss"]

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out/model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out/model")
    assert tokenizer("Document 7 é")["input_ids"] == Dataset.open(tmp_path / "out").tokenizer.encode(
        "Document 7 é"
    )
    written = model.generate(**tokenizer("Docu", return_tensors="pt"), max_new_tokens=5)
    assert tokenizer.decode(written[0]) == "Document "
    assert Sampler(tmp_path / "out", max_tokens=5, temperature=0).complete("Docu") == "ment "
    seeded = Sampler(tmp_path / "out", seed=1)
    assert seeded.complete() == seeded.complete() != ""


def test_a_finished_run_is_not_repeated_and_another_does_not_overwrite_it(recipe, tmp_path):
    first = train_recipe(recipe())
    other = train_recipe(recipe("optimizer.lr=0.02"))
    assert other["path"] != first["path"]
    assert (tmp_path / "out/model").resolve() == Path(other["model"])
    again = train_recipe(recipe("train.eval_every=1", "train.device=auto"))
    assert (again["id"], again["already_finished"], again["current"]) == (first["id"], True, other["id"])
    assert again["evaluation"] == first["evaluation"]


def test_validation_is_every_held_out_token_or_a_fixed_capped_sample(recipe, tmp_path):
    dataset = Dataset.open(tmp_path / "out")

    def targets(*overrides):
        batches = TokenBatches(dataset, recipe("train.micro_batch_size=3", *overrides).train).validation()
        return [id for _, batch in batches for id in batch.targets.flatten().tolist() if id != IGNORED]

    assert targets() == [id for row in dataset.rows("validation") for id in row["input_ids"]][1:]
    sample = targets("train.eval_tokens=200")
    assert 190 < len(sample) <= 200
    assert sample == targets("train.eval_tokens=200", "train.seed=9")


def test_an_empty_validation_split_is_reported_first_and_its_loss_is_null(recipe):
    prepare(recipe().file, "split.validation=0")
    events = []
    assert train_recipe(recipe("split.validation=0"), events.append)["validation_loss"] is None
    assert "split.by: tail" in events[0].text


def test_gradients_are_clipped(recipe):
    # With a large eps, Adam's step is proportional to the gradient.
    slow = ["optimizer.eps=1", "optimizer.lr=1", "optimizer.weight_decay=0"]
    clipped = metrics(train_recipe(recipe(*slow, "train.max_grad_norm=1e-6")))
    free = metrics(train_recipe(recipe(*slow)))
    assert abs(clipped[-1]["loss"] - clipped[0]["loss"]) < 0.05 < 0.3 < free[0]["loss"] - free[-1]["loss"]


@pytest.mark.parametrize(
    ("kind", "plain"), [("qwen3", True), ("gpt2", True), ("gemma2", False), ("cohere", False)]
)
def test_the_chunked_loss_and_its_gradients_equal_the_plain_ones(recipe, tmp_path, monkeypatch, kind, plain):
    monkeypatch.setitem(loss.LOGITS_PER_CHUNK, "cpu", 1)
    settings, dataset = (
        recipe(f"model.type={kind}", "train.precision=float32"),
        Dataset.open(tmp_path / "out"),
    )
    model = build_model(settings.model, 32, dataset.tokenizer).eval()
    batch = TokenBatches(dataset, settings.train).training(0, 5)[0]
    batch.targets[0, 3:9] = IGNORED
    summed_loss = loss.NextTokenLoss(model, settings.train, batch)
    assert summed_loss.is_chunked == plain
    ours = summed_loss(batch) / batch.count_targets()
    logits = model(**batch.inputs, use_cache=False).logits
    theirs = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten())
    torch.testing.assert_close(ours, theirs)
    parameters = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(theirs, parameters))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.hiden_size=8", "Did you mean 'hidden_size'"),
        ("model.type=qwen33", "Did you mean 'qwen3'"),
        ("model.vocab_size=10", "the dataset has"),
        ("model.max_position_embeddings=16", "at most 16"),
        ("model.num_key_value_heads=3", "cannot run"),
        ("train.device=abacus", "abacus"),
    ],
)
def test_wrong_model_settings_are_input_errors(recipe, override, expected):
    with pytest.raises(InputError, match=expected):
        train_recipe(recipe(override))


def test_a_saved_model_must_have_the_datasets_vocabulary_and_all_its_weights(recipe, tmp_path):
    saved = [f"model.path={train_recipe(recipe())['model']}"]
    assert train_recipe(recipe(*saved))["steps"] == 3
    with pytest.raises(InputError, match="no weights for 'lm_head"):
        train_recipe(recipe(*saved, "model.tie_word_embeddings=false"))
    write_jsonl(tmp_path / "data/b.jsonl", ["z" * 9000])
    prepare(recipe().file, "split.validation=0", rebuild_vocab=True)
    with pytest.raises(InputError, match="another vocabulary than the dataset"):
        train_recipe(recipe(*saved))


def test_train_says_when_the_recipe_has_moved_on(recipe):
    events = []
    train_recipe(recipe("tokenizer.type=bpe"), events.append)
    assert "tokenizer settings differ" in events[0].text


@pytest.mark.parametrize("kind", ["llama", "gemma3", "llama4", "qwen3_moe", "gpt_neo", "gpt_neox", "opt"])
def test_with_no_sizes_any_type_is_small(recipe, tmp_path, kind):
    model = build_model(recipe(f"model.type={kind}").model, 32, Dataset.open(tmp_path / "out").tokenizer)
    assert sum(parameter.numel() for parameter in model.parameters()) < 10_000_000
