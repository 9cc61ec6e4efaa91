"""Tiny base models, and a fixture that trains on them."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from lmcore.base.hashing import digest
from lmcore.recipe import load_recipe
from lmcore.runs.events import StepEvent
from lmcore.tokenizer.chars import char_tokenizer

from support import TINY_MODEL, prepare, sentences, train_recipe, write_jsonl, write_recipe

NIGHTLY = ("train.lora.rank=4", "train.init_from=latest")


class Killed(BaseException):
    pass


def write_base(folder, seed=0, missing_rows=0, extra_tokens=()):
    """A chat model, whose turns end in another token than its documents."""
    tokenizer = char_tokenizer(list("Document 0123456789"))
    tokenizer.backend.add_tokens(list(extra_tokens))
    tokenizer.config["eos_token"] = "<|im_end|>"
    sizes = TINY_MODEL | {"intermediate_size": 32, "vocab_size": tokenizer.vocab_size - missing_rows}
    config = AutoConfig.for_model("llama", **sizes, eos_token_id=tokenizer.token_id("<|im_end|>"))
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(name="train")
def train_fixture(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", sentences(30))
    settings = {"steps": 2, "seq_length": 24, "batch_size": 4, "checkpoint_every": 1, "device": "cpu"}
    keys = {"train": settings, "split": {"validation": 0}, "optimizer": {"lr": 0.02}}
    recipe = write_recipe(tmp_path, model=TINY_MODEL, **keys)

    def train(*overrides, base=None, new_data=False, killed_at=None, watch=lambda event: None):
        def report(event):
            watch(event)
            if isinstance(event, StepEvent) and event.step == killed_at:
                raise Killed

        if new_data:
            number = len(list((tmp_path / "data").iterdir()))
            write_jsonl(tmp_path / f"data/{number}.jsonl", sentences(3, start=100 * number))
        if base:
            overrides = (f"model.path={base}", "tokenizer=null", *overrides)
        prepare(recipe, *overrides)
        try:
            return train_recipe(load_recipe(recipe, overrides=overrides), report)
        except Killed:
            return None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lmcore.training.metrics.plot", lambda rows: b"")  # which takes longer than these runs
        yield train


def read_json(*path):
    return json.loads(Path(*path).read_text())


def weights(result):
    return load_file(f"{result['model']}/model.safetensors")


def check_adapter_fits(result, base):
    adapted = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), f"{result['model']}/adapter"
    )
    merged = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(
        {name: merged[name] for name in weights(result)}, weights(result), rtol=0, atol=1e-5
    )


def as_released(run):
    """Give a run's folder the record and id that release 0.1.0 would have."""
    record = read_json(run, "run.json")
    for holder, key in ((record["settings"], "revision"), (record, "format"), (record, "weights")):
        holder.pop(key, None)
    record["id"] = digest(record["dataset"], record["settings"])[:12]
    Path(run, "run.json").write_text(json.dumps(record))
    return Path(run).rename(Path(run).with_name(record["id"])).name
