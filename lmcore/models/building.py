"""Making a transformers model from the recipe's `model`, new or saved."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from lmcore.base.errors import InputError, quoted_names
from lmcore.base.hub import hub_model
from lmcore.models.configs import as_input_error, build_config, check_vision_config, has_vision
from lmcore.models.settings import ModelSettings
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.tokenizer.tokenizer import Tokenizer

MAX_DEFAULT_PARAMETERS = 100_000_000  # for a new model whose recipe gives no sizes


def auto_class(config: Any) -> Any:
    if has_vision(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build_meta_model(settings: ModelSettings, config: Any) -> Any:
    """Return the model on the meta device, where it has shapes but takes no memory."""
    with as_input_error(f"these settings do not make a {config.model_type} model"), torch.device("meta"):
        model = auto_class(config).from_config(copy.deepcopy(config))
    size = model.num_parameters()
    if not (settings.path or settings.config_keys) and size > MAX_DEFAULT_PARAMETERS:
        raise InputError(
            f"model: with no sizes given, {settings.type} has {size:,} parameters. Set its sizes, "
            "or choose a plainer type such as qwen3, llama or gpt2."
        )
    return model


def build_model(
    settings: ModelSettings,
    seq_length: int,
    tokenizer: Tokenizer,
    revision: str | None = None,
    needs_head: bool = True,
) -> Any:
    """Return a new or a pretrained model in float32. `revision` is the commit to load from the hub."""
    config = build_config(settings, seq_length, tokenizer, revision)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and 0 < limit < seq_length:
        raise InputError(f"train.seq_length is {seq_length}, but this model takes at most {limit} tokens.")
    if has_vision(config):
        check_vision_config(config, tokenizer)
    if settings.path:
        return _load_pretrained(settings.path, revision, config, tokenizer, needs_head)
    with as_input_error(f"these settings do not make a {settings.type} model"):
        return auto_class(config).from_config(config, dtype=torch.float32)


def _load_pretrained(
    path: str, revision: str | None, config: Any, tokenizer: Tokenizer, needs_head: bool
) -> Any:
    folder = Path(path) if os.path.isdir(path) else hub_model(path, revision)
    vocab = load_tokenizer(folder).vocab
    if vocab != tokenizer.vocab:
        token, _ = min(vocab.items() ^ tokenizer.vocab.items(), key=lambda entry: entry[1])
        raise InputError(
            f"The model {path} has another vocabulary than the dataset: {token!r} is id {vocab.get(token)} for the "
            f"model and {tokenizer.vocab.get(token)} in the dataset. Remove `tokenizer:` from the recipe, so that "
            "the model's own is used, and prepare again. If the model itself has changed, add --rebuild-vocab."
        )
    with as_input_error(f"cannot load {path} with these settings"):
        model, missing = load_weights(folder, config, torch.float32, needs_head)
    if missing:
        raise InputError(
            f"model: {path} has no weights for {quoted_names(missing, 3)}, which would start out random. "
            "Remove the keys that change its shape, or choose a causal language model."
        )
    return model


def load_weights(
    folder: Path, config: Any, dtype: torch.dtype | str, needs_head: bool
) -> tuple[Any, list[str]]:
    """Return a saved model, and the names of the weights that it lacks. An embedding model may have no head."""
    model, loading_info = auto_class(config).from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        weights_only=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    missing = sorted(loading_info["missing_keys"])
    return model, [name for name in missing if needs_head or name.startswith(f"{model.base_model_prefix}.")]


def repeated_blocks(model: Any) -> list[torch.nn.Module]:
    """Return the layers of the model's text part, which every forward pass runs."""
    names = model._no_split_modules or ()
    return [
        block
        for layers in model.get_decoder().modules()
        if isinstance(layers, torch.nn.ModuleList)
        for block in layers
        if isinstance(block, GradientCheckpointingLayer) or type(block).__name__ in names
    ]


def eos_token_ids(model: Any) -> list[int | None]:
    """Return the ids that the model's generation config stops on, which may hold one id or several."""
    ids = model.generation_config.eos_token_id
    return list(ids) if isinstance(ids, list | tuple) else [ids]


def fit_embeddings(model: Any, tokenizer: Tokenizer, may_grow: bool) -> None:
    """Give the model a row for each of the tokenizer's ids, or refuse it if a document may need a missing one."""
    rows = len(model.get_input_embeddings().weight)
    if rows >= tokenizer.vocab_size:
        return
    if may_grow:
        with as_input_error(
            f"cannot grow its {rows:,} embeddings to the tokenizer's {tokenizer.vocab_size:,}"
        ):
            model.resize_token_embeddings(tokenizer.vocab_size)
        return
    missing = [token for token, id in tokenizer.vocab.items() if id >= rows]
    if not has_vision(model.config):
        # Text never gets a special token's id. Gemma 3's text models have one such id too many.
        unused = {id for id, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special}
        unused -= {tokenizer.end_of_text, *tokenizer.begin_ids}
        missing = [token for token in missing if tokenizer.vocab[token] not in unused]
    if missing:
        raise InputError(
            f"model: its tokenizer has {tokenizer.vocab_size:,} ids, but it has only {rows:,} embeddings, and none for "
            f"{quoted_names(sorted(missing), 3)}. Only a new run without train.lora can add them. Train once "
            "without it, or save the model again after resize_token_embeddings."
        )
