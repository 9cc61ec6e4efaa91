"""Training on pairs. The judge of the loss is a plain loop that runs one item at a time."""

import json
import math
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import lmcore
from lmcore.commands.demo.drawing import COLOURS, SHAPES, draw_picture, draw_table
from lmcore.commands.evaluate import evaluate
from lmcore.commands.runs import list_runs
from lmcore.commands.trace import trace
from lmcore.dataset.pairs import StoredPair
from lmcore.errors import InputError
from lmcore.evaluation.entries import Corpus, Loss, Ranks, Search
from lmcore.evaluation.judging import decide
from lmcore.evaluation.ranking import _ranks
from lmcore.evaluation.searches import searches_among
from lmcore.evaluation.statistics import _score_searches
from lmcore.models.generate import Sampler
from lmcore.recipe import load_recipe
from lmcore.retrieval.items import Item, Pair
from lmcore.runs.events import StepEvent, ignore
from lmcore.runs.records import Comparison
from lmcore.training.assembling import build_trainer
from lmcore.training.launch import choose_run
from lmcore.training.process_group import ProcessGroup

from random_models import write_model
from support import TINY_MODEL, prepare, train_recipe, words_of, write_picture, write_recipe, write_rows

WORDS = ["ash", "birch", "cedar", "elm", "fir", "hazel", "larch", "maple", "oak", "pine", "rowan", "yew"]
TEXTS = ["oak", "  ash and\n\nelm ", "床前明月光", "birch " * 200]


class Killed(BaseException):
    pass


def tree_pairs(count=200):
    """Only learning links a query to its positive, since they share no letter."""
    rng = random.Random(0)
    words = [rng.choice(WORDS) for _ in range(count)]
    return [
        {"query": f"{n} {word}", "positive": WORDS[WORDS.index(word) - 1].upper()}
        for n, word in enumerate(words)
    ]


def write_pairs(folder, rows, **keys):
    write_rows(folder / "data/a.jsonl", rows)
    train = {"steps": 6, "batch_size": 8, "seq_length": 80, "checkpoint_every": 3, "device": "cpu"}
    usual = {"model": TINY_MODEL, "train": train, "optimizer": {"lr": 3e-3}, "split": {"validation": 0.2}}
    return write_recipe(folder, **{"sources": {"docs": {"path": "data", "kind": "pairs"}}} | usual | keys)


def train(recipe, *overrides, killed_at=None):
    def watch(event):
        if isinstance(event, StepEvent) and event.step == killed_at:
            raise Killed

    prepare(recipe, *overrides)
    return train_recipe(load_recipe(recipe, overrides=overrides), watch)


def trainer_for(recipe, *overrides):
    prepare(recipe, *overrides)
    settings = load_recipe(recipe, overrides=overrides)
    return build_trainer(settings, choose_run(settings, ignore), ProcessGroup(torch.device("cpu")), ignore)[0]


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def weights(training):
    return load_file(f"{training['path']}/model/model.safetensors")


@pytest.mark.parametrize("micro_batch_size", ["null", 3, 1])
def test_gradients_equal_those_of_one_whole_batch(tmp_path, monkeypatch, micro_batch_size):
    monkeypatch.setattr("lmcore.training.contrastive.PAIRS_AT_ONCE", 4)
    rows = [
        {"query": "oak", "positive": "a tree", "negatives": ["a fish", "a tree"]},
        {"query": "oak", "positive": "hard wood"},  # so neither positive is a negative of "oak"
        {"query": "elm", "positive": "a tree", "negatives": ["oak", "a much longer text than the others"]},
        {"query": "cod", "positive": "a fish"},
        {"query": "hard wood", "positive": "teak"},
        {"query": "same", "positive": "same"},
    ]
    embedding = {"dimensions": [8], "temperature": 0.1, "instruction": "Find: "}
    recipe = write_pairs(tmp_path, rows, embedding=embedding, split={"validation": 0})
    trainer = trainer_for(recipe, "train.batch_size=6", f"train.micro_batch_size={micro_batch_size}")
    loss = trainer.backward(trainer.micro_batches(1), 6)
    ours = gradients(trainer.model)

    trainer.model.zero_grad()
    tokenizer = lmcore.Dataset.open(tmp_path / "out").tokenizer

    def vector(text, size):
        ids = torch.tensor([[*tokenizer.encode(text), tokenizer.end_of_text]])
        return F.normalize(trainer.model.model(ids).last_hidden_state[0, -1, :size], dim=0)

    documents = {text for row in rows for text in (row["positive"], *row.get("negatives", []))}
    losses = []
    for row in rows:
        right = {other["positive"] for other in rows if other["query"] == row["query"]}
        candidates = [row["positive"], *(documents - right - {row["query"]})]
        for size in (8, 32):
            scores = torch.stack([vector(text, size) for text in candidates]) @ vector(
                f"Find: {row['query']}", size
            )
            losses.append(-(scores / 0.1).log_softmax(0)[0])
    expected = torch.stack(losses).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(ours, gradients(trainer.model), rtol=1e-3, atol=1e-4)


def test_a_repeated_pass_drops_what_it_dropped_before(tmp_path):
    recipe = write_pairs(tmp_path, tree_pairs(), model=TINY_MODEL | {"attention_dropout": 0.5})
    trainer, passes = trainer_for(recipe, "train.micro_batch_size=4"), {}
    trainer.objective.register_forward_hook(
        lambda _, given, states: passes.setdefault(id(given[0]), []).append(states.detach()) and None
    )
    trainer.backward(batches := trainer.micro_batches(1), 8)
    repeated = [states for states in passes.values() if len(states) == 2]
    assert len(repeated) == len(passes) - 1 > 1
    assert all(torch.equal(*states) for states in repeated)
    assert trainer.backward(batches, 8) != trainer.backward(batches, 8)


def test_resume_is_exact_with_dropout_and_lora_and_a_step_is_traced(tmp_path):
    recipe = write_pairs(tmp_path, tree_pairs(), model=TINY_MODEL | {"type": "gpt2"})
    how = ["train.micro_batch_size=5", "train.lora={rank: 2, dropout: 0.1}"]
    whole = train(recipe, *how, "output=whole")
    with pytest.raises(Killed):
        train(recipe, *how, killed_at=5)
    resumed = train(recipe, *how)
    assert resumed["resumed_from"] == 3
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=0, atol=0)

    trainer, rows = trainer_for(recipe, *how), tree_pairs()
    decode = trainer.batches.dataset.tokenizer.decode
    traced = trace(str(tmp_path / "out"), 2).documents
    assert [one.text for one in traced] == [rows[one.line - 1]["query"] for one in traced]
    assert [one.text for one in traced] == [
        decode(prompt.ids) for prompt in trainer.micro_batches(2)[0].prompts[:8]
    ]


def test_two_processes_share_their_negatives(tmp_path):
    rows = tree_pairs(40)
    for n in range(4):  # so that some passes leave the vision tower out
        rows[n]["negatives"] = [{"image": write_picture(tmp_path / f"data/{n}.png", n).name}]
    recipe = write_pairs(tmp_path, rows, optimizer={"lr": 1e-3, "eps": 1e-3})
    settings = ["train.batch_size=7", "train.precision=float32"]
    one = train(recipe, *settings, "output=one")
    two = train(recipe, *settings, "train.processes=2", "train.micro_batch_size=6")
    assert (two["loss"], two["validation_loss"]) == pytest.approx(
        (one["loss"], one["validation_loss"]), abs=1e-4
    )
    torch.testing.assert_close(weights(two), weights(one), rtol=0, atol=2e-5)


def test_weights_are_shares_of_the_pairs(tmp_path):
    write_rows(tmp_path / "rare.jsonl", [{"query": "rare", "positive": "a long answer " * 20}])
    recipe = write_pairs(tmp_path, tree_pairs(), split={"validation": 0})
    order = trainer_for(recipe, "sources.rare={path: rare.jsonl, kind: pairs, weight: 0.25}").batches.order
    assert [name for name, _ in order.take(0, 100)].count("rare") == 25


def test_scores_decide_and_are_shown(tmp_path):
    rows = [row | {"positive": f"<b>{row['positive']}"} for row in tree_pairs(400)]
    recipe = write_pairs(tmp_path, rows)
    good = lmcore.run(recipe, overrides=["train.steps=120", "train.batch_size=16"])["training"]
    score = good["evaluation"]["after"]["sets"]["docs"]
    assert good["promoted"] and "points better than its start" in good["reason"]
    assert score["ndcg_at_10"] > 0.95 and score["recall_at"]["1"] > 0.9 and score["documents"] == 12
    page = (tmp_path / "out/report.html").read_text()
    assert "Its positive is number 1 of 12" in words_of(page) and "NDCG@10 on held-out pairs" in words_of(
        page
    )
    assert re.search(r"Recall@10, among 12\s*[\d.]+%\s*100%", words_of(page))
    assert "&lt;b&gt;" in page and not any(f"<b>{word.upper()}" in page for word in WORDS)

    write_rows(tmp_path / "data/b.jsonl", [row | {"query": f"new {row['query']}"} for row in rows[:40]])
    bad = train(recipe, "train.init_from=latest", "optimizer.lr=1")
    assert good["evaluation"]["before"]["ndcg_at_10"] < 0.7 < bad["evaluation"]["before"]["ndcg_at_10"]
    assert (bad["promoted"], bad["current"]) == (False, good["id"])
    assert "points worse" in bad["reason"] and "NDCG@10" in bad["reason"]
    fair = train(recipe, "train.init_from=latest", "optimizer.lr=1e-5")
    ranked = list_runs(str(tmp_path / "out"), [bad["id"], fair["id"]]).runs
    assert [run.id for run in ranked] == [fair["id"], bad["id"]]
    with pytest.raises(InputError, match="lmcore embed"):
        Sampler(tmp_path / "out")


def test_a_file_of_pairs_is_scored_by_the_vectors_that_users_get(tmp_path):
    folder = write_model(tmp_path / "base")
    (folder / "config_sentence_transformers.json").write_text(
        json.dumps({"prompts": {"query": "Document 9 "}})
    )
    rows = [{"query": f"{n * 7919}", "positive": f"{n} Document {n * 31}"} for n in range(30)]
    write_rows(tmp_path / "pairs/a.jsonl", rows)
    embedder = lmcore.Embedder(folder)

    def ndcg(is_query):
        queries = embedder.embed([row["query"] for row in rows], query=is_query)
        similarities = queries @ embedder.embed([row["positive"] for row in rows]).T
        ranks = (similarities >= similarities.diagonal()[:, None]).sum(1)
        return np.where(ranks <= 10, 1 / np.log2(ranks + 1), 0).mean()

    assert (
        evaluate(str(folder), [str(tmp_path / "pairs")]).ndcg_at_10
        == pytest.approx(ndcg(True))
        != ndcg(False)
    )
    (tmp_path / "pairs/notes.txt").write_text("no pairs")
    with pytest.raises(InputError, match=r"notes\.txt: this is plain text"):
        evaluate(str(folder), [str(tmp_path / "pairs")])


def test_a_small_corpus_is_filled_but_never_with_a_trained_positive():
    def stored(query, positive):
        return StoredPair(Pair(Item(query), Item(positive)), 0, 0, "", 1, 0)

    filling = [stored("red", "a trained picture"), *(stored(f"q{n}", f"p{n}") for n in range(500))]
    ((_, search, _),) = searches_among([stored("red", "a new picture")], filling)
    texts = [document.text for document in search.corpus.documents]
    assert len(texts) == 100 and "a trained picture" not in texts
    assert [texts[index] for index in search.relevant] == ["a new picture"]


def test_noise_excuses_no_large_fall():
    fall = Comparison(
        set="", against="a", items=9, other=0.3, candidate=0.08, change=0.22, noise=0.3, is_ndcg=True
    )
    assert not decide(fall, [], 0.02).is_fit
    assert decide(fall.model_copy(update={"candidate": 0.28, "change": 0.02}), [], 0.02).is_fit


def test_the_measures():
    def loss(*ranks):
        return Loss(1, [], ranks=Ranks(list(ranks), [], 50))

    score = _score_searches([loss(1), loss(3), loss(11), loss(2, 20)])
    assert score.ndcg_at_10 == pytest.approx((1 + 0.5 + 0 + (1 / math.log2(3)) / (1 + 1 / math.log2(3))) / 4)
    assert score.recall_at == {1: 0.25, 5: 0.625, 10: 0.625}
    search = Search(Item("q"), [0], 1, Corpus([]), 0, "")
    assert _ranks(np.array([0.5, 1, 0.7, 0.1]), search) == ([2], [2, 0, 3], 4)
    assert _ranks(np.ones(4), search).of_relevant == _ranks(np.full(4, np.nan), search).of_relevant == [3]


@pytest.mark.parametrize("model", ["qwen3", "gpt2", "qwen3_vl"])
def test_sentence_transformers_gives_the_same_vectors(tmp_path, model):
    from sentence_transformers import SentenceTransformer

    embedding = {"instruction": "Find the tree", "dimensions": 8}
    recipe = write_pairs(tmp_path, tree_pairs(), model=TINY_MODEL | {"type": model}, embedding=embedding)
    folder = train(recipe, "tokenizer={type: bpe, vocab_size: 400}")["model"]
    ours, theirs = lmcore.Embedder(folder), SentenceTransformer(folder, device="cpu")
    np.testing.assert_allclose(ours.embed(TEXTS), theirs.encode(TEXTS), atol=1e-5)
    np.testing.assert_allclose(ours.embed(TEXTS), theirs.encode_document(TEXTS), atol=1e-5)
    queries = theirs.encode_query(TEXTS, truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(ours.embed(TEXTS, query=True, dimensions=8), queries, atol=1e-5)
    assert abs(ours.embed(TEXTS, query=True) - ours.embed(TEXTS)).max() > 1e-3


def test_a_small_model_finds_the_description_of_new_pictures(tmp_path):
    draw_table(tmp_path / "data/shapes.jsonl", 600, 0)
    recipe = write_recipe(
        tmp_path,
        sources={"shapes": {"path": "data", "kind": "pairs"}},
        split={"validation": 0.05},
        tokenizer={"type": "bpe"},
        model={"hidden_size": 64, "num_hidden_layers": 1},
        optimizer={"lr": 1e-3},
        train={"steps": 250, "batch_size": 24, "device": "cpu"},
    )
    assert lmcore.run(recipe)["training"]["promoted"]
    assert '<img alt="A picture or clip" src="data:image/jpeg' in (tmp_path / "out/report.html").read_text()

    rng, embedder = random.Random(1), lmcore.Embedder(tmp_path / "out")
    truths = [draw_picture(tmp_path / f"new{n}.png", rng)["text"] for n in range(200)]
    descriptions = [f"a {colour} {shape}" for colour in COLOURS for shape in SHAPES]
    pictures = embedder.embed([{"image": tmp_path / f"new{n}.png"} for n in range(200)])
    found = (pictures @ embedder.embed(descriptions).T).argmax(1)
    assert np.mean([descriptions[index] == truth for index, truth in zip(found, truths, strict=True)]) >= 0.9


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("embedding.dimensions=64", "vectors have 32"),
        ("train.batch_size=1", "nothing to learn from"),
        ("embedding.instruction=" + "very " * 20, "no room for text"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        trainer_for(write_pairs(tmp_path, tree_pairs(20)), override)
