"""Making a transformers model from the recipe's `model`, and saving one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lmcore.errors import InputError, listing, unknown
from lmcore.hub import hub_folder
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.training.settings import ModelSettings
from lmcore.training.vision_model import check_fits_inputs, sees, small_vision_config
from lmcore.vision.processor_files import processor_files
from lmcore.vision.settings import EncoderSettings

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

DEFAULT_WIDTH, DEFAULT_LAYERS, DEFAULT_CONTEXT = 128, 4, 1024
MOST_PARAMETERS_UNASKED = 100_000_000
FEED_FORWARD_KEYS = (
    "intermediate_size",
    "ffn_dim",
    "ffn_hidden_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "intermediate_size_mlp",
)
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name).device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # whose random state a checkpoint then holds
        return device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"The device {name!r} cannot be used here ({cause}). Try auto or cpu.") from None


def model_folder(path: str) -> Path:
    patterns = ["*.json", "*.safetensors", "*.jinja", "merges.txt"]
    folder = Path(path) if os.path.isdir(path) else hub_folder(path, patterns, "model")
    if not (folder / "config.json").exists():
        raise InputError(f"model.path: {path} has no config.json, so it is not a transformers model.")
    return folder


@contextmanager
def blaming_settings(what: str) -> Iterator[None]:
    """transformers reports a bad setting through any kind of exception."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"model: {what}: {' '.join(str(error).split())[:400] or repr(error)}") from None


def build_config(settings: ModelSettings, seq_length: int, tokenizer: Tokenizer | None) -> Any:
    """With no tokenizer yet, this serves to check the settings."""
    keys = settings.config_keys
    if settings.path:
        with blaming_settings(f"cannot load {settings.path}"):
            config = transformers.AutoConfig.from_pretrained(
                model_folder(settings.path), trust_remote_code=False
            )
            _check_keys(config, keys)
            config.update(keys)
        return config
    if settings.type == "qwen3_vl":
        with blaming_settings("these settings do not make a qwen3_vl model"):
            return small_vision_config(
                keys, tokenizer, lambda part, given: small_text_config(part, given, seq_length, tokenizer)
            )
    if settings.type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        problem = unknown(
            "model type", settings.type, sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "qwen3_vl"])
        )
        raise InputError(f"model.type: {problem}")
    with blaming_settings(f"these settings do not make a {settings.type} model"):
        default = transformers.AutoConfig.for_model(
            settings.type
        ).get_text_config()  # of a multimodal type too
        return type(default)(**small_text_config(default, keys, seq_length, tokenizer))


def small_text_config(
    default: Any, given: dict[str, Any], seq_length: int, tokenizer: Tokenizer | None
) -> dict:
    """`given`, with sizes that suit it in place of the defaults, which make billions of parameters."""
    _check_keys(default, given)

    def own_name(key: str) -> str:
        return default.attribute_map.get(key, key)

    given = {own_name(key): value for key, value in given.items()}
    width = given.get(own_name("hidden_size"), DEFAULT_WIDTH)
    heads = given.get(own_name("num_attention_heads")) or (
        width // 64 if width % 64 == 0 and width > 256 else 4
    )
    vocab_size = tokenizer.vocab_size if tokenizer else 1
    if given.get("vocab_size", vocab_size) < vocab_size:
        raise InputError(
            f"model.vocab_size is {given['vocab_size']}, but the dataset has {vocab_size} ids. Leave it out."
        )
    keys = {
        "hidden_size": width,
        "word_embed_proj_dim": width,
        "num_hidden_layers": DEFAULT_LAYERS,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "max_position_embeddings": max(seq_length, DEFAULT_CONTEXT),
        "tie_word_embeddings": True,
        "is_decoder": True,
        "vocab_size": vocab_size,
        **dict.fromkeys(FEED_FORWARD_KEYS, 3 * width),
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
        "num_experts_per_tok": 2,
        "output_router_logits": True,
        "attention_types": [[["global"], given.get(own_name("num_hidden_layers"), DEFAULT_LAYERS)]],
        **dict.fromkeys(TOKEN_KEYS),  # a pad id would freeze that token's embedding
    }
    if tokenizer:
        keys |= {"eos_token_id": tokenizer.end_of_text, "bos_token_id": next(iter(tokenizer.begin_ids), None)}
    stored = default.to_dict()
    return {own_name(key): value for key, value in keys.items() if own_name(key) in stored} | given


def _check_keys(config: Any, keys: dict[str, Any]) -> None:
    """A config takes any key without complaint, so a typo would quietly train another model."""
    known = [key for key in (*config.to_dict(), *config.attribute_map) if not key.startswith("_")]
    for key in keys:
        if key not in known and not (key in ("rope_theta", "rope_scaling") and "rope_parameters" in known):
            raise InputError(f"model: {unknown(f'{config.model_type} key', key, sorted(known))}")


def auto_class(config: Any) -> Any:
    return transformers.AutoModelForImageTextToText if sees(config) else transformers.AutoModelForCausalLM


def build_model(settings: ModelSettings, seq_length: int, tokenizer: Tokenizer) -> Any:
    config = build_config(settings, seq_length, tokenizer)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit < seq_length:
        raise InputError(f"train.seq_length is {seq_length}, but this model takes at most {limit} tokens.")
    kind = auto_class(config)
    if sees(config):
        check_fits_inputs(config, tokenizer)
    if settings.path:
        return _load(kind, settings.path, config, tokenizer)
    with blaming_settings(f"these settings do not make a {settings.type} model"):
        if not settings.config_keys:
            with torch.device("meta"):
                size = count_parameters(kind.from_config(config))
            if size > MOST_PARAMETERS_UNASKED:
                raise InputError(
                    f"model: with no sizes given, {settings.type} has {size:,} parameters. Set its sizes, "
                    "or choose a plainer type such as qwen3, llama or gpt2."
                )
        return kind.from_config(config, dtype=torch.float32)


def _load(kind: Any, path: str, config: Any, tokenizer: Tokenizer) -> Any:
    folder = model_folder(path)
    own = load_tokenizer(folder).vocab
    if own != tokenizer.vocab:
        token = min(set(own.items()) ^ set(tokenizer.vocab.items()), key=lambda pair: pair[1])[0]
        raise InputError(
            f"The model {path} has another vocabulary than the dataset: {token!r} is id {own.get(token)} for the "
            f"model and {tokenizer.vocab.get(token)} in the dataset. Remove `tokenizer:` from the recipe, so that "
            "the model's own is used, and prepare again."
        )
    with blaming_settings(f"cannot load {path} with these settings"):
        model, report = kind.from_pretrained(
            folder, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model: {path} has no weights for {listing(missing, 3)}, which would start out random. "
            "Remove the keys that change its shape, or choose a causal language model."
        )
    return model


def count_parameters(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def save_model(model: Any, tokenizer: Tokenizer, vision: EncoderSettings | None, folder: str) -> None:
    model.save_pretrained(folder)
    for name, content in tokenizer.files().items():
        Path(folder, name).write_bytes(content)
    if sees(model.config):
        for name, text in processor_files(
            vision or EncoderSettings(), tokenizer.config.get("chat_template")
        ).items():
            Path(folder, name).write_text(text, encoding="utf-8")
