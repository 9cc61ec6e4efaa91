"""Making a model ready to train: freezing, LoRA and gradient checkpointing."""

import re
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lmcore.base.errors import InputError, quoted_names
from lmcore.models.configs import as_input_error
from lmcore.runs.settings import NUMBER_RANGE, LoraSettings, TrainSettings

MODULE_ALIASES = {"vision": "visual"}


def adapt(model: Any, settings: TrainSettings) -> Any:
    """Apply the settings to `model` in place. Return peft's wrapper around it with LoRA, and otherwise None."""
    frozen = _matching_modules(model, settings.freeze)
    if settings.gradient_checkpointing:
        with as_input_error("this model has no gradient checkpointing"):
            model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
    wrapper = _add_lora(model, settings.lora, frozen) if settings.lora else None
    for module in frozen:
        module.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("train.freeze leaves nothing to train.")
    return wrapper


def _add_lora(model: Any, lora: LoraSettings, frozen: set[nn.Module]) -> Any:
    import peft
    from transformers.pytorch_utils import Conv1D

    candidates = _matching_modules(model, lora.modules) if lora.modules else set(model.modules())
    candidates -= {*frozen, model.get_output_embeddings()}
    targets = {
        name: module
        for name, module in model.named_modules()
        if module in candidates and isinstance(module, nn.Linear | Conv1D)
    }
    for pattern in lora.modules:
        if _matching_modules(model, (pattern,)).isdisjoint(targets.values()):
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
    with as_input_error("LoRA cannot be applied"):
        return peft.get_peft_model(model, config)


def _expand_ranges(pattern: str, numbers: set[int]) -> list[str]:
    """Return a pattern for each of `numbers` in each range. A glob would read [0-11] as the digits 0 and 1."""
    if not (match := NUMBER_RANGE.search(pattern)):
        return [pattern]
    in_range = [number for number in numbers if int(match[1]) <= number <= int(match[2])]
    endings = _expand_ranges(pattern[match.end() :], numbers)
    return [f"{pattern[: match.start()]}{number}{ending}" for number in in_range for ending in endings]


def _matching_modules(model: nn.Module, patterns: tuple[str, ...]) -> set[nn.Module]:
    """Return the modules whose dotted names end in one of the patterns, with all their submodules."""
    modules = dict(model.named_modules())
    numbers = {int(digits) for name in modules for digits in re.findall(r"\d+", name)}
    selected: set[nn.Module] = set()
    for pattern in patterns:
        globs = [f"*.{ending}" for ending in _expand_ranges(MODULE_ALIASES.get(pattern, pattern), numbers)]
        matches = [name for name in modules if any(fnmatchcase(f".{name}", glob) for glob in globs)]
        if not matches:
            short_names = dict.fromkeys(name.rpartition(".")[2] for name in modules)
            known = [name for name in short_names if name and not name.isdigit()]
            raise InputError(f"train: the model has no module {pattern!r}. It has {quoted_names(known, 40)}.")
        for name in matches:
            selected.update(modules[name].modules())
    return selected
