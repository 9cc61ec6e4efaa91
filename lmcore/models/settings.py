"""The recipe's `model`. Importing this does not load torch."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, model_validator

from lmcore.base.settings import PathOrHubName, Settings
from lmcore.runs.settings import MAX_LAYERS

ConfigKeys = dict[str, Any]  # keyword arguments of a transformers config
MODEL_LIMITS = {
    r"(num|n)_(\w+_)?(layers?|blocks)|depth|(en|de)coder_layers": MAX_LAYERS,
    r"(num|n)_(\w+_)?(heads?|experts)": 4096,
    r"\w+_(size|dim)|d_\w+|n_(embd|inner)": 1 << 24,
}
SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?) ?([kmb]?)", re.IGNORECASE)
SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
MIN_SIZE, MAX_SIZE = 10**4, 10**11


def _parse_size(given: object) -> int | str:
    if given == "auto":
        return "auto"
    if match := SIZE.fullmatch(str(given).strip()):
        size = float(match[1].replace("_", "")) * SIZE_UNITS[match[2].lower()]
        if MIN_SIZE <= size <= MAX_SIZE:
            return round(size)
    raise ValueError(
        f"should be auto or a number of parameters from 10K to 100B, such as 20M, but is {given!r}"
    )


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
    size: Annotated[int | Literal["auto"], BeforeValidator(_parse_size)] | None = None  # in parameters

    @property
    def config_keys(self) -> ConfigKeys:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if {"type", "path"} <= self.model_fields_set:
            raise ValueError("give type (a new model) or path (a saved one), not both")
        if self.path and self.size:
            raise ValueError("size is for a new model, and path names a saved one. Remove one of them")
        _check_sizes(self.config_keys)
        return self

    def for_pairs_with_media(self) -> Self:
        """Return these settings, with a type that can see pictures unless they name a model themselves."""
        return (
            self if {"type", "path"} & self.model_fields_set else self.model_copy(update={"type": "qwen3_vl"})
        )
