"""Loading a saved model to use it."""

import json
import os
from pathlib import Path
from typing import Any

import torch

from lmcore.base.errors import InputError, quoted_names
from lmcore.base.hub import hub_model
from lmcore.models.building import load_weights
from lmcore.models.configs import as_input_error, build_config
from lmcore.models.devices import choose_device
from lmcore.models.settings import ModelSettings
from lmcore.runs.run import ADAPTER_WEIGHTS


def load_model(folder: Path, dtype: torch.dtype | str = torch.float32, needs_head: bool = True) -> Any:
    """Return the model in a folder. If the folder holds only an adapter, that is merged into its base."""
    weights = weights_folder(folder)
    model = _load_weights(weights, folder, dtype, needs_head)
    if weights != folder:
        model = merge_adapter(model, folder / "adapter")
        model.name_or_path = str(folder)
    return model


def load_on(device_name: str, folder: Path, needs_head: bool = True) -> Any:
    """Return a folder's model on a device, in its saved precision. Most CPUs only emulate any but float32."""
    device = choose_device(device_name)
    return load_model(folder, torch.float32 if device.type == "cpu" else "auto", needs_head).to(device)


def weights_folder(folder: Path) -> Path:
    """Return the folder that has a model's weights: its own, or if it holds only an adapter, its base's."""
    if not (folder / "adapter" / ADAPTER_WEIGHTS).exists() or any(folder.glob("*.safetensors")):
        return folder
    saved = json.loads((folder / "adapter/adapter_config.json").read_bytes())
    base = saved["base_model_name_or_path"]
    return Path(base) if os.path.isdir(base) else hub_model(base, saved["revision"])


def _load_weights(weights: Path, folder: Path, dtype: torch.dtype | str, needs_head: bool) -> Any:
    config = build_config(ModelSettings(path=str(folder)), 0, None)
    with as_input_error(f"cannot load {weights}"):
        model, missing = load_weights(weights, config, dtype, needs_head)
        if weights != folder:
            model.generation_config = type(model.generation_config).from_pretrained(folder)
    if missing:
        raise InputError(
            f"{weights} is no causal language model: it has no weights for {quoted_names(missing, 3)}."
        )
    return model


def merge_adapter(model: Any, adapter: Path) -> Any:
    import peft

    with as_input_error(f"the adapter in {adapter} does not fit its base"):
        return peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
