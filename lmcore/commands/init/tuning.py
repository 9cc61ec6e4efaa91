"""The part of a recipe that fine-tunes a given model, sized for this machine."""

import math
from typing import Any, NamedTuple

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDS_A_MODEL = (
    "it holds conversations, which need a model to fine-tune. Run `lmcore init` again with --model NAME. "
    f"A small one that trains on a CPU is {SMALL_MODEL}"
)
USABLE_MEMORY = 0.6  # the rest is for activations and other programs
BATCH_SIZE, EPOCHS = 8, 3
PAIR_BATCH_SIZE = 32  # the other pairs of a step are its negatives
MIN_STEPS, MAX_EPOCHS = 40, 12  # a few examples have to be seen more often


class Tuning(NamedTuple):
    sections: dict[str, dict[str, Any]]  # as they are written in the recipe
    note: str


def choose_tuning(model: str, conversations: float, has_pairs: bool = False) -> Tuning:
    """`conversations` is 0 for a recipe of text."""
    import torch

    from lmcore.models.building import build_meta_model
    from lmcore.models.configs import build_config
    from lmcore.models.settings import ModelSettings
    from lmcore.training.memory import TRAINED_BYTES, WEIGHT_BYTES, machine_bytes

    settings = ModelSettings(path=model)
    parameters = build_meta_model(settings, build_config(settings, 2, None, None)).num_parameters()
    on_gpu = torch.cuda.is_available()
    memory = torch.cuda.get_device_properties(0).total_memory if on_gpu else machine_bytes()
    place = f"{'the GPU' if on_gpu else 'this machine'}'s {memory / 1e9:.0f} GB"
    train: dict[str, Any] = {"epochs": 1, "batch_size": PAIR_BATCH_SIZE if has_pairs else BATCH_SIZE}
    if has_pairs:
        train["epochs"] = EPOCHS
    if conversations:
        train["epochs"] = min(MAX_EPOCHS, max(EPOCHS, math.ceil(MIN_STEPS * BATCH_SIZE / conversations)))
    rate = 1e-4 if parameters < 5e8 else 2e-5  # smaller models take higher rates
    note = f"all {parameters / 1e6:,.0f}M parameters are trained, which fits in {place}"
    if parameters * TRAINED_BYTES["adamw"] > USABLE_MEMORY * memory:
        train |= {"lora": True, "gradient_checkpointing": True}
        rate = 2e-4
        note = (
            f"LoRA is used, since training all {parameters / 1e6:,.0f}M parameters would not fit in {place}"
        )
    if parameters * WEIGHT_BYTES > memory:
        note = f"its {parameters / 1e6:,.0f}M parameters do not fit in {place}, so run this recipe on a larger machine"
    return Tuning({"optimizer": {"type": "adamw", "lr": rate}, "train": train}, note)
