"""A LoRA adapter fits the recipe's base model, however many runs have built on one another."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from lmcore.runs.events import NoteEvent

from tiny_models import (
    NIGHTLY,
    as_released,
    check_adapter_fits,
    read_json,
    train_fixture,  # noqa: F401
    weights,
    write_base,
)


def test_an_adapter_does_not_count_as_parameters(train):
    result = train("train.lora=true")
    assert result["parameters"] == AutoModelForCausalLM.from_pretrained(result["model"]).num_parameters()


def test_every_nights_adapter_fits_the_base(train, tmp_path):
    base = write_base(tmp_path / "base")
    nights = [
        ([], 4),
        ([], 4),
        (["train.lora.rank=6", "train.lora.alpha=5", "train.lora.modules=q_proj"], 6),
        (["train.lora.rank=2", "train.lora.modules=mlp"], 6),
        ([], 6),
    ]
    for changes, rank in nights:
        result = train(*NIGHTLY, *changes, base=base, new_data=True)
        check_adapter_fits(result, base)
        config = read_json(result["model"], "adapter/adapter_config.json")
        assert (config["r"], config["base_model_name_or_path"]) == (rank, str(base))
    still = train(*NIGHTLY, "optimizer.lr=1e-12", base=base, new_data=True)
    torch.testing.assert_close(weights(still), weights(result), rtol=0, atol=1e-6)


def test_a_second_night_with_lora_resumes_bit_for_bit(train, tmp_path):
    base = write_base(tmp_path / "base")
    train(*NIGHTLY, base=base)
    unbroken = train(*NIGHTLY, base=base, new_data=True)
    expected = weights(unbroken)
    shutil.rmtree(unbroken["model"])
    Path(unbroken["path"], "checkpoints/step-00000002.pt").unlink()
    resumed = train(*NIGHTLY, base=base)
    assert resumed["resumed_from"] == 1
    torch.testing.assert_close(weights(resumed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("lost", ["run.json", "model/adapter/adapter_model.safetensors"])
def test_a_second_night_that_lost_a_file_is_saved_as_it_was(train, tmp_path, lost):
    base = write_base(tmp_path / "base")
    first = train(*NIGHTLY, base=base)
    second = train(*NIGHTLY, base=base, new_data=True)
    expected = weights(second)
    Path(second["path"], lost).unlink()
    (tmp_path / "out/model").unlink()
    (tmp_path / "out/model").symlink_to(f"runs/{first['id']}/model")
    again = train(*NIGHTLY, base=base)
    torch.testing.assert_close(weights(again), expected, rtol=0, atol=0)
    check_adapter_fits(again, base)


def test_adapters_of_release_0_1_0_which_each_fit_their_parent_are_added_up(train, tmp_path):
    base = start = write_base(tmp_path / "base")
    for _ in range(2):
        result = train(*NIGHTLY, base=base, new_data=True)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        wrapper = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(start), config)
        wrapper.save_pretrained(f"{result['model']}/adapter")
        wrapper.merge_and_unload().save_pretrained(start := result["model"])
        as_released(result["path"])
    check_adapter_fits(train(*NIGHTLY, base=base, new_data=True), base)


def test_no_adapter_is_saved_on_top_of_a_fully_trained_parent(train, tmp_path):
    base, events = write_base(tmp_path / "base"), []
    parent = train("train.init_from=latest", base=base)
    result = train(*NIGHTLY, base=base, new_data=True, watch=events.append)
    assert result["started_from"] == parent["id"]
    assert not Path(result["model"], "adapter").exists()
    assert any(
        "no adapter can fit model.path" in event.text for event in events if isinstance(event, NoteEvent)
    )
