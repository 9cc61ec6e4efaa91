"""A saved model works where it is taken."""

import os
import re
import resource
import shutil
import signal
import stat
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from lmcore import Dataset
from lmcore.base.errors import InputError, LmcoreError
from lmcore.models.generate import Sampler
from lmcore.runs.events import StepEvent

from support import sentences, write_picture
from tiny_models import (
    NIGHTLY,
    read_json,
    train_fixture,  # noqa: F401
    weights,
    write_base,
)


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_modes_follow_the_umask(train, umask):
    earlier = os.umask(umask)
    try:
        run = Path(train("train.lora=true")["path"])
    finally:
        os.umask(earlier)
    assert (run / "model/adapter/adapter_model.safetensors").exists()
    for path in [run, *run.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path


@pytest.mark.parametrize("kind", ["chat", "vision"])
def test_generate_stops_at_the_end_of_a_document_and_of_a_turn(train, tmp_path, kind):
    if kind == "chat":
        folder = train(base=write_base(tmp_path / "base"))["model"]
        model = AutoModelForCausalLM.from_pretrained(folder)
    else:
        write_picture(tmp_path / "pictures/1.png", 1).with_suffix(".txt").write_text("a picture")
        folder = train("vision.path=pictures", "vision.size=32")["model"]
        model = AutoModelForImageTextToText.from_pretrained(folder)
    for end in AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]):
        written = model.generate(torch.tensor([[1, 2]]), max_new_tokens=5, sequence_bias=[[[end], 1e3]])
        assert written.tolist() == [[1, 2, end]]


def test_a_base_whose_generation_settings_disagree_is_still_saved(train, tmp_path):
    base = write_base(tmp_path / "base")
    (base / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6}')
    assert read_json(train(base=base)["model"], "generation_config.json")["temperature"] == 0.6


@pytest.mark.parametrize("vocabulary", ["char", "bpe"])
def test_auto_tokenizer_gives_the_ids_trained_on(train, tmp_path, vocabulary):
    folder = train("model.type=qwen2", f"tokenizer.type={vocabulary}")["model"]
    ours, texts = Dataset.open(tmp_path / "out").tokenizer, [*sentences(30), "e\u0301 床\n\n 1234"]
    for options in ({}, {"trust_remote_code": False}):
        theirs = AutoTokenizer.from_pretrained(folder, **options)
        assert theirs(texts)["input_ids"] == [ours.encode(text) for text in texts]
        assert (theirs.decode(ours.encode(texts[-1])), len(theirs)) == (texts[-1], ours.vocab_size)


def test_a_base_with_too_few_embeddings_grows_or_is_refused_first(train, tmp_path):
    base = write_base(tmp_path / "base", missing_rows=2, extra_tokens=["says", "make"])
    with pytest.raises(InputError, match="none for 'make', 'says'"):
        train("train.lora=true", base=base)
    folder = train(base=base)["model"]
    inputs = AutoTokenizer.from_pretrained(folder)("says make", return_tensors="pt")
    logits = AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits
    assert logits.shape[-1] == Dataset.open(tmp_path / "out").tokenizer.vocab_size


@pytest.mark.parametrize("kind", ["llama4_text", "jamba", "bart"])
def test_unusual_types_train_and_generate(train, kind):
    result = train(f"model.type={kind}", "train.isolate_documents=false")
    model = AutoModelForCausalLM.from_pretrained(result["model"])
    assert model.generate(torch.tensor([[1, 2]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


@pytest.mark.parametrize("loss", ["deleted", "cut short", "no checkpoints either", "tokenizer"])
def test_a_finished_run_that_lost_its_weights_saves_them_again(train, loss):
    first = train()
    file = Path(first["model"], "tokenizer.json" if loss == "tokenizer" else "model.safetensors")
    content = file.read_bytes()
    file.unlink()
    if loss == "cut short":
        file.write_bytes(content[:-9])
    if loss == "no checkpoints either":
        shutil.rmtree(Path(first["path"], "checkpoints"))
    again = train()
    assert (again["id"], again["already_finished"], file.read_bytes()) == (first["id"], False, content)
    assert again["resumed_from"] == (None if loss == "no checkpoints either" else 2)


def test_a_parent_that_lost_its_weights_is_never_passed_over_in_silence(train):
    first = train("train.init_from=latest")
    shutil.rmtree(Path(first["path"], "checkpoints"))
    shutil.rmtree(first["model"])
    events = []
    assert train("train.init_from=latest", new_data=True, watch=events.append)["started_from"] is None
    assert f"run {first['id']}, are missing or cut short. This run starts afresh" in events[0].text


@pytest.mark.parametrize("lora", ["false", "true"])
def test_a_model_is_saved_in_its_bases_dtype_night_after_night(train, tmp_path, lora):
    base = write_base(tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    for _ in range(2):
        result = train(f"train.lora={lora}", "train.init_from=latest", base=base, new_data=True)
        assert {tensor.dtype for tensor in weights(result).values()} == {torch.bfloat16}
        assert AutoModelForCausalLM.from_pretrained(result["model"]).dtype == torch.bfloat16
    assert result["started_from"]
    assert (
        Path(result["model"], "model.safetensors").stat().st_size
        == (base / "model.safetensors").stat().st_size
    )


def test_an_adapter_saved_alone_learns_and_generates_as_a_merged_one_does(train, tmp_path):
    base, results = write_base(tmp_path / "base"), {}
    for night in range(2):
        for merge in ("true", "false"):
            overrides = [
                *NIGHTLY,
                f"train.lora.merge={merge}",
                f"output=merge-{merge}",
                "split.validation=0.3",
            ]
            results[merge] = train(*overrides, base=base, new_data=night and merge == "true")
    assert [path.name for path in Path(results["false"]["model"]).rglob("*.safetensors")] == [
        "adapter_model.safetensors"
    ]
    assert results["false"]["started_from"]
    merged, alone = (result["evaluation"]["after"]["bits_per_byte"] for result in results.values())
    assert alone == pytest.approx(merged, abs=1e-5)
    assert len({Sampler(tmp_path / f"merge-{merge}", 8, 0).complete("Doc") for merge in results}) == 1


@pytest.mark.parametrize("how", [(), ("train.lora.merge=false",)])
def test_the_card_has_the_facts_keeps_names_as_text_and_its_code_loads_the_model(
    train, tmp_path, monkeypatch, how
):
    source = ["sources.docs=null", "sources.<b>|x.path=data", "split.validation=0.3"]
    result = train(*source, *how, base=write_base(tmp_path / "base"))
    card = Path(result["model"], "README.md").read_text()
    before, after = (result["evaluation"][when]["bits_per_byte"] for when in ("before", "after"))
    assert re.search(rf"\| \\<b\\>\\\|x \| \d+ \| {before:.3f} \| {after:.3f} \|", card)
    assert result["dataset"] in card and "lr: 0.02" in card and "/base" in card
    monkeypatch.chdir(result["model"])
    exec(re.search("```python(.*?)```", card, re.DOTALL)[1], names := {})
    assert names["model"](**names["tokenizer"]("Doc", return_tensors="pt")).logits.shape[:2] == (1, 3)


def test_a_full_disk_at_the_last_save_is_explained(train):
    def fill_disk(event):
        if isinstance(event, StepEvent) and event.step == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with pytest.raises(LmcoreError, match="is full"):
            train(watch=fill_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert train()["resumed_from"] == 2
