"""Fine-tuning within one card: freezing, LoRA and gradient checkpointing."""

import re
from fnmatch import fnmatchcase
from typing import Any

import torch

from lmcore.base.errors import InputError, quoted_names
from lmcore.runs.settings import NUMBER_RANGE, TrainSettings
from lmcore.training.models import blaming_settings

OTHER_NAMES = {"vision": "visual"}


def adapt(model: Any, settings: TrainSettings) -> Any:
    """Changes `model` in place. With LoRA, returns peft's wrapper around it, which saves and merges."""
    wrapper = None
    frozen = _named(model, settings.freeze)
    if settings.gradient_checkpointing:
        with blaming_settings("this model has no gradient checkpointing"):
            model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
    if lora := settings.lora:
        import peft
        from transformers.pytorch_utils import Conv1D

        within = _named(model, lora.modules) if lora.modules else set(model.modules())
        targets = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
            and module in within
            and module not in frozen
            and module is not model.get_output_embeddings()
        }
        for pattern in lora.modules:
            if _named(model, (pattern,)).isdisjoint(targets.values()):
                raise InputError(
                    f"train.lora.modules: {pattern!r} has no unfrozen linear layer other than the head."
                )
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * lora.rank,
            lora_dropout=lora.dropout,
            target_modules=list(targets),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
        )
        with blaming_settings("LoRA cannot be applied"):
            wrapper = peft.get_peft_model(model, config)
    for module in frozen:
        module.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("train.freeze leaves nothing to train.")
    return wrapper


def _expand(pattern: str, numbers: set[int]) -> list[str]:
    """Return a pattern for each of `numbers` in each range. A glob would read [0-11] as the digits 0 and 1."""
    if not (found := NUMBER_RANGE.search(pattern)):
        return [pattern]
    before, endings = pattern[: found.start()], _expand(pattern[found.end() :], numbers)
    return [f"{before}{n}{end}" for n in numbers if int(found[1]) <= n <= int(found[2]) for end in endings]


def _named(model: torch.nn.Module, patterns: tuple[str, ...]) -> set[torch.nn.Module]:
    """The modules whose dotted names end as a pattern does, and all within them."""
    modules, found = dict(model.named_modules()), set[torch.nn.Module]()
    numbers = {int(digits) for name in modules for digits in re.findall(r"\d+", name)}
    for pattern in patterns:
        endings = _expand(OTHER_NAMES.get(pattern, pattern), numbers)
        matches = [
            module
            for name, module in modules.items()
            if any(fnmatchcase(f".{name}", f"*.{one}") for one in endings)
        ]
        if not matches:
            known = dict.fromkeys(
                last for name in modules if (last := name.rpartition(".")[2]) and not last.isdigit()
            )
            raise InputError(f"train: the model has no module {pattern!r}. It has {quoted_names(known, 40)}.")
        found.update(inner for module in matches for inner in module.modules())
    return found
