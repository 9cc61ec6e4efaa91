"""Sizes that cannot work are refused quickly, and several processes keep to this machine."""

import ipaddress
import os
import tempfile

import psutil
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from lmcore.base.errors import InputError, LmcoreError
from lmcore.recipe import load_recipe
from lmcore.runs.events import StartEvent
from lmcore.tokenizer.chars import char_tokenizer
from lmcore.training.launch import check_settings

from support import TINY_MODEL, prepare, sentences, train_recipe, write_jsonl, write_recipe


@pytest.fixture
def recipe(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(300))
    train = {"steps": 3, "seq_length": 16, "batch_size": 2, "device": "cpu"}
    return write_recipe(tmp_path, model=TINY_MODEL, train=train, split={"validation": 0})


@pytest.mark.parametrize(
    "overrides",
    [
        "train.epochs=1e30",
        "train.steps=1e15",
        "train.seq_length=1e9",
        "train.batch_size=1e9",
        "train.seq_length=1e6 train.batch_size=1e6",
        "train.batch_size=1e6 train.processes=1e5",
        "train.processes=3",
        "train.lora.rank=1e9",
        "train.lora.modules=layers.[0-999999999999]",
        "train.freeze=layers.[0-999999999999]",
        "optimizer.lr=1e300",
        "scheduler.warmup_steps=1e15",
        "model.num_hidden_layers=1e6",
        "model.type=gpt2 model.n_layer=1000000",
        "model.type=qwen3_vl model.vision_config.depth=1000000",
        "model.type=qwen3_moe model.num_experts=1000000",
        "model.hidden_size=1000000000",
        "model.vocab_size=1e12",
        "tokenizer.vocab_size=1e12",
        "tokenizer.sample_bytes=1e18",
    ],
)
def test_an_absurd_size_is_refused_with_the_recipe(recipe, overrides):
    key = overrides.rpartition("=")[0].rpartition(".")[2]
    with pytest.raises(InputError, match=key):
        load_recipe(recipe, overrides=overrides.split())


@pytest.mark.parametrize("check", [check_settings, train_recipe])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model.hidden_size=1048576", r"parameters needs at least .*model\.hidden_size"),
        ("model.type=gpt2 model.n_positions=1000000000000", r"parameters needs at least .*n_positions"),
        ("train.seq_length=1e7", r"Lower train\.seq_length"),
    ],
)
def test_a_run_that_cannot_fit_in_memory_is_refused_first(recipe, check, overrides, expected):
    prepare(recipe)
    with pytest.raises(InputError, match=expected):
        check(load_recipe(recipe, overrides=overrides.split()))


def test_epochs_that_make_too_many_steps_are_refused(recipe):
    prepare(recipe)
    with pytest.raises(InputError, match=r"train\.epochs is 1e\+06"):
        train_recipe(load_recipe(recipe, overrides=["train.epochs=1e6", "train.seq_length=2"]))


def write_gemma3(folder):
    """With a vision tower, which text never reaches."""
    tokenizer = char_tokenizer(list("Document "))
    sizes = TINY_MODEL | {"intermediate_size": 32}
    text = sizes | {"vocab_size": tokenizer.vocab_size, "head_dim": 16, "num_key_value_heads": 2}
    vision = sizes | {"image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    return folder


def test_two_processes_train_gemma3_on_loopback_and_write_no_password(recipe, tmp_path, monkeypatch):
    addresses, written = set(), []

    def record_sockets_and_files(event):
        if isinstance(event, StartEvent):
            for child in set(psutil.Process().children(recursive=True)) - earlier:
                addresses.update(
                    c.laddr.ip for c in child.net_connections() if c.status == psutil.CONN_LISTEN
                )
            written.extend(path.read_bytes() for path in (tmp_path / "temp").rglob("*") if path.is_file())

    saved = [f"model.path={write_gemma3(tmp_path / 'gemma')}", "tokenizer=null"]
    prepare(recipe, *saved)
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    monkeypatch.setenv("PASSWORD", "open-sesame")
    overrides = [*saved, "train.processes=2", "sources.docs.path=http://me:${PASSWORD}@127.0.0.1/a.jsonl"]
    earlier = set(psutil.Process().children(recursive=True))
    assert train_recipe(load_recipe(recipe, overrides=overrides), record_sockets_and_files)["steps"] == 3
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
    assert written
    assert not any(b"open-sesame" in content for content in written)


def test_when_one_process_is_killed_the_others_end(recipe):
    workers = []

    def kill_one(event):
        if isinstance(event, StartEvent):
            workers.extend(set(psutil.Process().children()) - earlier)
            os.kill(max(worker.pid for worker in workers), 9)

    prepare(recipe)
    earlier = set(psutil.Process().children())
    with pytest.raises(LmcoreError, match="got SIGKILL"):
        train_recipe(load_recipe(recipe, overrides=["train.processes=2", "train.steps=1e6"]), kill_one)
    assert not any(worker.is_running() for worker in workers)
