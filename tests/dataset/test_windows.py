from collections import Counter

import numpy as np
import pytest

from lmcore import Dataset
from lmcore.dataset import windows
from lmcore.preparation import token_shards

from support import prepare, write_jsonl, write_recipe


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    """Two sources of 200 and 50 documents, ten tokens each, in many row groups and blocks."""
    monkeypatch.setattr(token_shards, "ROW_GROUP_TOKENS", 70)
    monkeypatch.setattr(windows, "BLOCK_TOKENS", 300)
    write_jsonl(tmp_path / "a/1.jsonl", [f"aaaaaa{n:03}" for n in range(200)])
    write_jsonl(tmp_path / "b/1.jsonl", [f"bbbbbb{n:03}" for n in range(50)])

    def make(a=None, b=None):
        sources = {"a": {"path": "a", "weight": a}, "b": {"path": "b", "weight": b}}
        prepare(write_recipe(tmp_path, sources=sources, split={"validation": 0}))
        return Dataset.open(tmp_path / "out")

    return make


def test_an_epoch_is_every_token_once_in_an_order_set_by_the_seed(dataset):
    data = dataset()
    mixture = data.windows("train", 10, seed=0)
    epoch = [data.tokenizer.decode(row[:-1]) for row in mixture.take(0, mixture.per_epoch).ids]
    assert sorted(epoch) == sorted(data.documents()) != epoch
    assert {text[0] for text in epoch[:125]} == {"a", "b"}
    first = mixture.take(0, 20).ids
    assert not np.array_equal(first, mixture.take(250, 20).ids)
    assert not np.array_equal(first, data.windows("train", 10, seed=1).take(0, 20).ids)


@pytest.mark.parametrize("weights", [(), (1, 3)])
def test_any_window_can_be_reached_directly(dataset, weights):
    data = dataset(*weights)
    replayed = data.windows("train", 7, seed=5).take(0, 1000)
    for first in (0, 41, 355, 990):
        direct = data.windows("train", 7, seed=5).take(first, 10)
        assert np.array_equal(direct.ids, replayed.ids[first : first + 10])
        assert np.array_equal(direct.starts, replayed.starts[first : first + 10])


@pytest.mark.parametrize("at_once", [1, 100, 10_000])
def test_batches_are_the_same_however_many_are_made_at_once(dataset, monkeypatch, at_once):
    monkeypatch.setattr("lmcore.dataset.torch_batches.TOKENS_AT_ONCE", at_once)
    data = dataset(1, 3)
    batches = data.batches(7, 3, epochs=2)
    for batch in batches:
        batch["input_ids"].zero_()  # which must not reach the next pass
    mixture, sizes = data.windows("train", 7, seed=0), [len(batch["labels"]) for batch in batches]
    expected = mixture.take(0, 2 * mixture.per_epoch)
    assert set(sizes[:-1]) == {3} and len(sizes) == len(batches)
    assert np.array_equal(np.concatenate([batch["input_ids"] for batch in batches]), expected.ids[:, :-1])
    assert np.array_equal(np.concatenate([batch["position_ids"] for batch in batches]), expected.positions)


def test_positions_restart_after_each_document(dataset):
    data = dataset()
    taken = data.windows("train", 23, seed=0).take(100, 50)
    for ids, positions in zip(taken.ids, taken.positions, strict=True):
        expected = [0]
        for id in ids[:-2]:
            expected.append(0 if id == data.tokenizer.end_of_text else expected[-1] + 1)
        assert positions.tolist() == expected


@pytest.mark.parametrize("weights", [(1, 3), (None, 0.75)])
def test_sources_mix_by_weight(dataset, weights):
    data = dataset(*weights)
    rows = data.windows("train", 10, seed=0).take(0, 400).ids
    assert Counter("b" in data.tokenizer.decode(row) for row in rows) == {True: 300, False: 100}
