"""Using a dataset from Python and from other tools."""

import sys

import datasets
import duckdb
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM

from lmcore import Dataset
from lmcore.base.errors import InputError

from support import TINY_MODEL, prepare, sentences, write_jsonl, write_recipe


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    write_jsonl(folder / "data/a.jsonl", sentences(400))
    prepare(write_recipe(folder, split={"validation": 0.1}))
    return folder / "out"


@pytest.fixture
def dataset(output):
    return Dataset.open(output)


def test_stats_count_documents_and_tokens(dataset):
    stats = dataset.stats().set_index("split")
    assert stats["documents"].sum() == 400
    assert stats["tokens"].sum() == sum(len(text) + 1 for text in sentences(400))
    assert stats.loc["validation", "documents"] == len(list(dataset.documents("validation")))


def test_wrong_names_are_errors_not_empty_results(dataset, tmp_path):
    with pytest.raises(InputError, match="Did you mean 'validation'"):
        list(dataset.documents("valid"))
    with pytest.raises(InputError, match="no dataset"):
        Dataset.open(tmp_path)


def test_batches_go_straight_into_a_transformers_model(dataset):
    batch = next(iter(dataset.batches(seq_length=100, batch_size=32)))
    assert {name: (value.shape, value.dtype) for name, value in batch.items()} == dict.fromkeys(
        ("input_ids", "labels", "position_ids"), ((32, 100), torch.long)
    )
    follows_end = batch["input_ids"][:, :-1] == dataset.tokenizer.end_of_text
    assert torch.equal(batch["labels"][:, 1:], batch["input_ids"][:, 1:].masked_fill(follows_end, -100))
    assert torch.equal(batch["position_ids"][:, 1:] == 0, follows_end)
    config = AutoConfig.for_model(
        "llama", **TINY_MODEL, intermediate_size=8, vocab_size=dataset.tokenizer.vocab_size
    )
    loss = AutoModelForCausalLM.from_config(config)(**batch, use_cache=False).loss
    assert loss.item() == pytest.approx(np.log(config.vocab_size), abs=0.2)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_loader_workers_give_each_batch_once(dataset):
    batches = dataset.batches(seq_length=50, batch_size=7)
    alone = [batch["input_ids"].tolist() for batch in batches]
    shared = [batch["input_ids"].tolist() for batch in DataLoader(batches, batch_size=None, num_workers=3)]
    assert shared == alone
    assert len(alone) == len(batches)
    assert sum(map(len, alone)) == dataset.manifest.token_count("train") // 50


def test_a_keras_model_fits_on_tf_data(dataset):
    import keras
    import tensorflow as tf

    assert [text.decode() for text in dataset.doc_ds().as_numpy_iterator()] == list(dataset.documents())
    pairs = dataset.tokens_ds(seq_length=20, batch_size=16)
    assert isinstance(pairs, tf.data.Dataset)
    inputs, targets = next(pairs.as_numpy_iterator())
    assert inputs.shape == targets.shape == (16, 20)
    assert np.array_equal(inputs[:, 1:], targets[:, :-1])
    size = dataset.tokenizer.vocab_size
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Embedding(size, 16), keras.layers.Dense(size)])
    model.compile(keras.optimizers.Adam(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert model.fit(pairs, epochs=2, verbose=0).history["loss"][-1] < 2


def test_without_tensorflow_the_error_names_the_extra(dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.delitem(sys.modules, "lmcore.dataset.tf_datasets", raising=False)
    with pytest.raises(ImportError, match=r"lmcore\[tf\]"):
        dataset.doc_ds()


def test_other_tools_read_the_shards_as_they_are(dataset, output, tmp_path):
    expected = [row["input_ids"].tolist() for row in dataset.rows("train")]
    folder = output / "dataset/tokens/train"
    assert [ids.tolist() for ids in pd.read_parquet(folder)["input_ids"]] == expected
    assert [
        ids for (ids,) in duckdb.sql(f"select input_ids from '{folder}/*.parquet'").fetchall()
    ] == expected
    loaded = datasets.Dataset.from_parquet(f"{folder}/*.parquet", cache_dir=str(tmp_path))
    assert list(loaded["input_ids"]) == expected
