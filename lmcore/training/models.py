"""Making a transformers model from the recipe's `model`, new or saved."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lmcore.base.errors import InputError, LmcoreError, is_storage_client_error, quoted_names, unknown
from lmcore.base.hub import hub_folder, hub_model
from lmcore.models.settings import ModelSettings
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.training.memory import is_out_of_memory
from lmcore.training.vision_model import check_fits_inputs, has_vision, small_vision_config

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


def _config_folder(path: str, revision: str | None) -> Path:
    folder = Path(path) if os.path.isdir(path) else hub_folder(path, ["config.json"], "model", revision)
    if not (folder / "config.json").exists():
        raise InputError(f"model.path: {path} has no config.json, so it is not a transformers model.")
    return folder


def _is_from_storage(error: Exception) -> bool:
    """transformers also raises OSError for a model that is not there, but then with no number."""
    return is_storage_client_error(error) or (isinstance(error, OSError) and error.errno is not None)


@contextmanager
def blaming_settings(what: str) -> Iterator[None]:
    """transformers reports a bad setting through any kind of exception."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LmcoreError) or is_out_of_memory(error) or _is_from_storage(error):
            raise
        raise InputError(f"model: {what}: {' '.join(str(error).split())[:400] or repr(error)}") from None


def build_config(
    settings: ModelSettings, seq_length: int, tokenizer: Tokenizer | None, revision: str | None = None
) -> Any:
    """With no tokenizer yet, this serves to check the settings."""
    keys = settings.config_keys
    if settings.path:
        with blaming_settings(f"cannot load {settings.path}"):
            config = transformers.AutoConfig.from_pretrained(
                _config_folder(settings.path, revision), trust_remote_code=False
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
        **dict.fromkeys(("vocab_size", "unpadded_vocab_size"), vocab_size),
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
    return (
        transformers.AutoModelForImageTextToText if has_vision(config) else transformers.AutoModelForCausalLM
    )


def build_outline(settings: ModelSettings, config: Any) -> Any:
    """Return the model on the meta device, where it has shapes but takes no memory."""
    with blaming_settings(f"these settings do not make a {config.model_type} model"), torch.device("meta"):
        outline = auto_class(config).from_config(copy.deepcopy(config))
    size = count_parameters(outline)
    if not (settings.path or settings.config_keys) and size > MOST_PARAMETERS_UNASKED:
        raise InputError(
            f"model: with no sizes given, {settings.type} has {size:,} parameters. Set its sizes, "
            "or choose a plainer type such as qwen3, llama or gpt2."
        )
    return outline


def build_model(
    settings: ModelSettings, seq_length: int, tokenizer: Tokenizer, revision: str | None = None
) -> Any:
    """`revision` is the commit to take, if the path is a hub name."""
    config = build_config(settings, seq_length, tokenizer, revision)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit < seq_length:
        raise InputError(f"train.seq_length is {seq_length}, but this model takes at most {limit} tokens.")
    if has_vision(config):
        check_fits_inputs(config, tokenizer)
    if settings.path:
        return _load(settings.path, revision, config, tokenizer)
    with blaming_settings(f"these settings do not make a {settings.type} model"):
        return auto_class(config).from_config(config, dtype=torch.float32)


def _load(path: str, revision: str | None, config: Any, tokenizer: Tokenizer) -> Any:
    folder = Path(path) if os.path.isdir(path) else hub_model(path, revision)
    own = load_tokenizer(folder).vocab
    if own != tokenizer.vocab:
        token = min(set(own.items()) ^ set(tokenizer.vocab.items()), key=lambda pair: pair[1])[0]
        raise InputError(
            f"The model {path} has another vocabulary than the dataset: {token!r} is id {own.get(token)} for the "
            f"model and {tokenizer.vocab.get(token)} in the dataset. Remove `tokenizer:` from the recipe, so that "
            "the model's own is used, and prepare again. If the model itself has changed, add --rebuild-vocab."
        )
    with blaming_settings(f"cannot load {path} with these settings"):
        model, report = auto_class(config).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            weights_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"model: {path} has no weights for {quoted_names(missing, 3)}, which would start out random. "
            "Remove the keys that change its shape, or choose a causal language model."
        )
    return model


def count_parameters(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def fit_embeddings(model: Any, tokenizer: Tokenizer, may_grow: bool) -> None:
    """Give the model a row for each of the tokenizer's ids, or refuse it if a document may need a missing one."""
    rows = len(model.get_input_embeddings().weight)
    if rows >= tokenizer.vocab_size:
        return
    if may_grow:
        with blaming_settings(
            f"cannot grow its {rows:,} embeddings to the tokenizer's {tokenizer.vocab_size:,}"
        ):
            model.resize_token_embeddings(tokenizer.vocab_size)
        return
    # Text never gets a special token's id. Gemma 3's text models have one such id too many.
    unused = {id for id, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special}
    unused -= {tokenizer.end_of_text, *tokenizer.begin_ids}
    missing = [
        token
        for token, id in tokenizer.vocab.items()
        if id >= rows and (has_vision(model.config) or id not in unused)
    ]
    if missing:
        raise InputError(
            f"model: its tokenizer has {tokenizer.vocab_size:,} ids, but it has only {rows:,} embeddings, and none for "
            f"{quoted_names(sorted(missing), 3)}. Only a new run without train.lora can add them. Train once "
            "without it, or save the model again after resize_token_embeddings."
        )
