"""The recipe's `model`. Importing this does not load torch."""

import re
from typing import Any, Self

from pydantic import ConfigDict, model_validator

from lmcore.base.settings import PathOrHubName, Settings
from lmcore.runs.settings import MAX_LAYERS

ConfigKeys = dict[str, Any]  # keyword arguments of a transformers config
MODEL_LIMITS = {
    r"(num|n)_(\w+_)?(layers?|blocks)|depth|(en|de)coder_layers": MAX_LAYERS,
    r"(num|n)_(\w+_)?(heads?|experts)": 4096,
    r"\w+_(size|dim)|d_\w+|n_(embd|inner)": 1 << 24,
}


def _check_sizes(keys: ConfigKeys, prefix: str = "") -> None:
    for key, value in keys.items():
        if isinstance(value, dict):
            _check_sizes(value, f"{prefix}{key}.")
        elif isinstance(value, int | float):
            for pattern, limit in MODEL_LIMITS.items():
                if re.fullmatch(pattern, str(key)) and not value <= limit:
                    raise ValueError(f"{prefix}{key} should be at most {limit:,}, but is {value}")


class ModelSettings(Settings):
    """A transformers model type or a saved model; every other key goes to its config."""

    model_config = ConfigDict(extra="allow")

    type: str = "qwen3"
    path: PathOrHubName | None = None

    @property
    def config_keys(self) -> ConfigKeys:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if {"type", "path"} <= self.model_fields_set:
            raise ValueError("give type (a new model) or path (a saved one), not both")
        _check_sizes(self.config_keys)
        return self

    def for_pairs_with_media(self) -> Self:
        """Return these settings, with a type that can see pictures unless they name a model themselves."""
        return (
            self if {"type", "path"} & self.model_fields_set else self.model_copy(update={"type": "qwen3_vl"})
        )
