"""Turning the recipe's `model` into a transformers config."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lmcore.base.errors import InputError, LmcoreError, is_storage_client_error, unknown_name
from lmcore.base.hub import hub_folder
from lmcore.models.devices import is_out_of_memory
from lmcore.models.settings import ConfigKeys, ModelSettings
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.vision.layout import PADS, TURN_END, VISION_END, VISION_START

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# A key of config.json: the longest window that a model from random weights has trained on. It is poor beyond that.
TRAINED_LENGTH = "lmcore_trained_length"
CONVENTIONS = "lmcore_embedding"  # another: how the inputs of a model that was trained on pairs are made
DEFAULT_WIDTH = 128
DEFAULT_LAYERS = 4
DEFAULT_CONTEXT = 1024
FEED_FORWARD_KEYS = (
    "intermediate_size",
    "ffn_dim",
    "ffn_hidden_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "intermediate_size_mlp",
)
VISION_TOKENS = {
    "image_token_id": PADS["image"],
    "video_token_id": PADS["video"],
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}
PATCH_GEOMETRY = {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3}


@contextmanager
def as_input_error(what: str) -> Iterator[None]:
    """Turn an error into an InputError, since transformers reports a bad setting through any kind of exception."""
    try:
        yield
    except Exception as error:
        # transformers also raises OSError for a model that is not there, but then with no errno.
        from_disk = isinstance(error, OSError) and error.errno is not None
        from_storage = from_disk or is_storage_client_error(error)
        if from_storage or isinstance(error, LmcoreError) or is_out_of_memory(error):
            raise
        raise InputError(f"model: {what}: {' '.join(str(error).split())[:400] or repr(error)}") from None


def context_of(config: Any) -> float:
    """Return the most tokens that a model takes, which is infinite if it states none."""
    return max(0, getattr(config.get_text_config(), "max_position_embeddings", None) or 0) or math.inf


def has_vision(config: Any) -> bool:
    return config.model_type in ("qwen3_vl", "qwen3_vl_moe")


def build_config(
    settings: ModelSettings, seq_length: int, tokenizer: Tokenizer | None, revision: str | None = None
) -> Any:
    """Return the model's config. Without a tokenizer it is good only for checking the settings."""
    keys = settings.config_keys
    if settings.path:
        with as_input_error(f"cannot load {settings.path}"):
            folder = _config_folder(settings.path, revision)
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            _check_keys(config, keys)
            config.update(keys)
        return config
    known_types = sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "qwen3_vl"])
    if settings.type not in known_types:
        raise InputError(f"model.type: {unknown_name('model type', settings.type, known_types)}")
    with as_input_error(f"these settings do not make a {settings.type} model"):
        default = transformers.AutoConfig.for_model(settings.type)
        if settings.type == "qwen3_vl":
            return _small_vision_config(default, keys, seq_length, tokenizer)
        default = default.get_text_config()  # other multimodal types train only their text part
        return type(default)(**_with_small_sizes(default, keys, seq_length, tokenizer))


def unset_keys(settings: ModelSettings, keys: ConfigKeys) -> ConfigKeys:
    """Return those of `keys` that a new model's type has, and that the settings give under none of their names."""
    if settings.type not in transformers.CONFIG_MAPPING:  # which build_config reports
        return {}
    with as_input_error(f"these settings do not make a {settings.type} model"):
        default = transformers.AutoConfig.for_model(settings.type).get_text_config()
    given = [*settings.config_keys, *(settings.config_keys.get("text_config") or ())]
    free = default.to_dict().keys() - {default.attribute_map.get(key, key) for key in given}
    return {key: value for key, value in keys.items() if default.attribute_map.get(key, key) in free}


def _config_folder(path: str, revision: str | None) -> Path:
    folder = Path(path) if os.path.isdir(path) else hub_folder(path, ["config.json"], "model", revision)
    if not (folder / "config.json").exists():
        raise InputError(f"model.path: {path} has no config.json, so it is not a transformers model.")
    return folder


def _check_keys(config: Any, keys: ConfigKeys) -> None:
    """Refuse unknown keys. A config takes any key without complaint, so a typo would train another model."""
    known = [key for key in (*config.to_dict(), *config.attribute_map) if not key.startswith("_")]
    for key in keys:
        if key not in known and not (key in ("rope_theta", "rope_scaling") and "rope_parameters" in known):
            raise InputError(f"model: {unknown_name(f'{config.model_type} key', key, sorted(known))}")


def _with_small_sizes(
    default: Any, keys: ConfigKeys, seq_length: int, tokenizer: Tokenizer | None
) -> ConfigKeys:
    """Return `keys` with the missing sizes filled in. transformers' defaults make billions of parameters."""
    _check_keys(default, keys)

    def native(key: str) -> str:
        return default.attribute_map.get(key, key)

    keys = {native(key): value for key, value in keys.items()}
    width = keys.get(native("hidden_size"), DEFAULT_WIDTH)
    heads = keys.get(native("num_attention_heads"))
    if not heads:
        heads = width // 64 if width % 64 == 0 and width > 256 else 4
    vocab_size = tokenizer.vocab_size if tokenizer else 1
    if keys.get("vocab_size", vocab_size) < vocab_size:
        raise InputError(
            f"model.vocab_size is {keys['vocab_size']}, but the dataset has {vocab_size} ids. Leave it out."
        )
    small = {
        "hidden_size": width,
        "word_embed_proj_dim": width,
        "num_hidden_layers": DEFAULT_LAYERS,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "max_position_embeddings": max(seq_length, DEFAULT_CONTEXT),
        "tie_word_embeddings": True,
        "is_decoder": True,
        **dict.fromkeys(("vocab_size", "unpadded_vocab_size"), vocab_size),
        **dict.fromkeys(FEED_FORWARD_KEYS, 3 * width),
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
        "num_experts_per_tok": 2,
        "output_router_logits": True,
        "attention_types": [[["global"], keys.get(native("num_hidden_layers"), DEFAULT_LAYERS)]],
        "bos_token_id": next(iter(tokenizer.begin_ids), None) if tokenizer else None,
        "eos_token_id": tokenizer.end_of_text if tokenizer else None,
        "pad_token_id": None,  # a pad id would freeze that token's embedding
    }
    known = default.to_dict()
    return {native(key): value for key, value in small.items() if native(key) in known} | keys


def _small_vision_config(default: Any, keys: ConfigKeys, seq_length: int, tokenizer: Tokenizer | None) -> Any:
    """Return a Qwen3-VL config. Keys outside `vision_config` and `text_config` go to the text part."""
    keys = dict(keys)
    vision_keys = keys.pop("vision_config", None) or {}
    text_keys = keys.pop("text_config", None) or {}
    tied = keys.pop("tie_word_embeddings", True)

    text = _with_small_sizes(default.text_config, keys | text_keys, seq_length, tokenizer)
    frequencies = text["head_dim"] // 2
    spatial = frequencies * 5 // 16  # the published models' share for each of height and width
    rope = {"rope_type": "default", "rope_theta": text.pop("rope_theta", 10_000.0), "mrope_interleaved": True}
    rope["mrope_section"] = [frequencies - 2 * spatial, spatial, spatial]
    text["rope_parameters"] = rope | (text.pop("rope_scaling", None) or text.get("rope_parameters") or {})

    sizes = {"hidden_size": 64}
    if "num_hidden_layers" not in vision_keys:
        sizes["depth"] = 2
    vision = _with_small_sizes(default.vision_config, sizes | vision_keys, seq_length, tokenizer)
    vision = {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": [0]} | vision
    token_ids = {}
    if tokenizer:
        token_ids = {key: tokenizer.token_id(token) for key, token in VISION_TOKENS.items()}
        text["eos_token_id"] = tokenizer.token_id(TURN_END)
    return type(default)(text_config=text, vision_config=vision, tie_word_embeddings=tied, **token_ids)


def check_vision_config(config: Any, tokenizer: Tokenizer) -> None:
    """Refuse a vision model whose patches or control tokens are not those of the dataset's inputs."""
    required = {f"vision_config.{key}": value for key, value in PATCH_GEOMETRY.items()}
    required |= {key: tokenizer.token_id(token) for key, token in VISION_TOKENS.items()}
    for key, value in required.items():
        if (actual := attrgetter(key)(config)) != value:
            raise InputError(f"model: {key} is {actual}, but the dataset's inputs need {value}.")
