"""Qwen3-VL's config, which has a text part and a vision part."""

from collections.abc import Callable
from typing import Any

import transformers

from lmcore.base.errors import InputError
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.vision.layout import PADS, TURN_END, VISION_END, VISION_START

TOKEN_KEYS = {
    "image_token_id": PADS["image"],
    "video_token_id": PADS["video"],
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}
FIXED_BY_THE_INPUTS = {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3}


def has_vision(config: Any) -> bool:
    return config.model_type in ("qwen3_vl", "qwen3_vl_moe")


def small_vision_config(
    given: dict[str, Any], tokenizer: Tokenizer | None, fill: Callable[[Any, dict[str, Any]], dict[str, Any]]
) -> Any:
    """Keys outside `vision_config` and `text_config` go to the text part. `fill` gives a part its small sizes."""
    given = dict(given)
    vision_keys, text_keys = given.pop("vision_config", None) or {}, given.pop("text_config", None) or {}
    tied = given.pop("tie_word_embeddings", True)
    default = transformers.AutoConfig.for_model("qwen3_vl")

    text = fill(default.text_config, given | text_keys)
    frequencies = text["head_dim"] // 2
    across = frequencies * 5 // 16  # the published models' share for each of height and width
    rope = {"rope_type": "default", "rope_theta": text.pop("rope_theta", 10_000.0), "mrope_interleaved": True}
    rope["mrope_section"] = [frequencies - 2 * across, across, across]
    text["rope_parameters"] = rope | (text.pop("rope_scaling", None) or text.get("rope_parameters") or {})

    sizes = {"hidden_size": 64} | ({} if "num_hidden_layers" in vision_keys else {"depth": 2})
    vision = fill(default.vision_config, sizes | vision_keys)
    vision = {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": [0]} | vision
    tokens = {key: tokenizer.token_id(token) for key, token in TOKEN_KEYS.items()} if tokenizer else {}
    if tokenizer:
        text["eos_token_id"] = tokenizer.token_id(TURN_END)
    return type(default)(text_config=text, vision_config=vision, tie_word_embeddings=tied, **tokens)


def check_fits_inputs(config: Any, tokenizer: Tokenizer) -> None:
    expected = {
        f"vision_config.{key}": (getattr(config.vision_config, key), v)
        for key, v in FIXED_BY_THE_INPUTS.items()
    }
    expected |= {key: (getattr(config, key), tokenizer.token_id(token)) for key, token in TOKEN_KEYS.items()}
    for key, (found, needed) in expected.items():
        if found != needed:
            raise InputError(f"model: {key} is {found}, but the dataset's inputs need {needed}.")
