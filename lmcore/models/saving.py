"""Saving a model so that it works wherever it is taken."""

import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from lmcore.base.errors import InputError
from lmcore.chat.encoder import ChatEncoder, template_of
from lmcore.models.building import eos_token_ids
from lmcore.models.configs import has_vision
from lmcore.models.devices import is_out_of_memory
from lmcore.models.embedding import conventions_of
from lmcore.models.embedding_files import embedding_files
from lmcore.models.lora import Lora
from lmcore.tokenizer.loading import TURN_ENDS
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.vision.layout import TURN_END
from lmcore.vision.processor_files import processor_files
from lmcore.vision.settings import EncoderSettings


@dataclass(frozen=True)
class ModelBundle:
    """A model with everything that is saved beside it."""

    model: Any
    parameters: int  # without a LoRA adapter's
    tokenizer: Tokenizer
    lora: Lora | None
    vision: EncoderSettings  # how its pictures and clips are encoded, if it takes any
    attention: str  # the implementation that it was built with, which training may replace
    dtype: torch.dtype  # to save its weights in: its base's
    adapter_only: bool
    trained_on_chats: bool = False
    embedding_width: int | None = None  # of its vectors, if it is trained on pairs


def save_model(bundle: ModelBundle, folder: Path) -> None:
    """Write the model with its tokenizer. LoRA is merged into a CPU copy, so any tool can load it."""
    model, tokenizer = bundle.model, bundle.tokenizer
    if model.config._attn_implementation != bundle.attention:
        model.set_attn_implementation(bundle.attention)  # as whoever loads it will run it
    generation = _generation_config(model, tokenizer)
    if bundle.embedding_width:
        tokenizer = tokenizer.ending_texts()
    with _raising_os_errors():
        if bundle.lora and bundle.lora.fits_base:
            bundle.lora.save(folder / "adapter")
        if bundle.lora and bundle.lora.fits_base and bundle.adapter_only:
            config = copy.deepcopy(model.config)
            config.dtype = bundle.dtype
            config.save_pretrained(folder)
        elif bundle.lora:
            _save_weights(copy.deepcopy(bundle.lora.wrapper.cpu()).merge_and_unload(), bundle.dtype, folder)
        else:
            _save_weights(model, bundle.dtype, folder)
    generation.to_json_file(folder / "generation_config.json")
    _save_tokenizer(tokenizer, model.config, folder)
    for name, text in _input_files(bundle).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    for path in filter(Path.is_file, folder.rglob("*")):
        if path.stat().st_mode != (folder / "config.json").stat().st_mode:
            shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask
        with path.open("rb") as file:
            os.fsync(file.fileno())  # run.json is about to say that the model is there


def _input_files(bundle: ModelBundle) -> dict[str, str]:
    """Return the files from which other libraries make the model's inputs as training did."""
    config, files = bundle.model.config, {}
    if has_vision(config):
        files = processor_files(
            bundle.vision, bundle.tokenizer.config.get("chat_template"), bundle.trained_on_chats
        )
    if bundle.embedding_width:
        files |= embedding_files(conventions_of(config), bundle.embedding_width, has_vision(config))
    return files


@contextmanager
def _raising_os_errors() -> Iterator[None]:
    """Raise a failed write, such as to a full disk, as the OSError that safetensors hides in its own error."""
    try:
        yield
    except SafetensorError as error:
        if not (match := re.search(r"os error (\d+)", str(error))):
            raise
        raise OSError(int(match[1]), os.strerror(int(match[1]))) from None


def _end_ids(model: Any, tokenizer: Tokenizer) -> list[int]:
    """Return the ids that `generate` stops on: the model's own, a turn's end and a document's end."""
    turn_ends: list[int] = []
    if template := template_of(tokenizer):
        with suppress(InputError):  # the template of a model that is trained on text may be of any kind
            turn_ends = ChatEncoder(tokenizer, template).end_ids
    tokens = [tokenizer.config.get("eos_token")]
    if not turn_ends:
        tokens += [token for token in TURN_ENDS if token in str(tokenizer.config.get("chat_template"))]
    if has_vision(model.config):
        tokens.append(TURN_END)
    named = [tokenizer.vocab.get(token) for token in tokens if token]
    ids = [*eos_token_ids(model), *named, *turn_ends, tokenizer.end_of_text]
    return [id for id in dict.fromkeys(ids) if id is not None]


def _generates_with_cache(model: Any) -> bool:
    """Return whether generating with a cache works. It fails for a Jamba too small to have an attention layer."""
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    try:
        model.eval().generate(ids, min_new_tokens=2, max_new_tokens=2, do_sample=False)
    except Exception as error:
        return is_out_of_memory(error)
    return True


def _generation_config(model: Any, tokenizer: Tokenizer) -> Any:
    generation = copy.deepcopy(model.generation_config)
    ids = _end_ids(model, tokenizer)
    generation.eos_token_id = ids if len(ids) > 1 else ids[0]
    generation._from_model_config = False
    if not _generates_with_cache(model):
        generation.use_cache = False
    return generation


def _save_weights(model: Any, dtype: torch.dtype, folder: Path) -> None:
    """Write the weights as `dtype`, and leave the model as it was."""
    generation = model.generation_config
    weights = [
        (parameter, parameter.data) for parameter in model.parameters() if parameter.is_floating_point()
    ]
    # Once they are changed, save_pretrained refuses settings that many published models have, such as a
    # temperature with no sampling.
    model.generation_config = transformers.GenerationConfig()
    try:
        for parameter, data in weights:
            parameter.data = data.to("cpu", dtype)
        model.save_pretrained(folder)
    finally:
        model.generation_config = generation
        for parameter, data in weights:
            parameter.data = data


def _save_tokenizer(tokenizer: Tokenizer, config: Any, folder: Path) -> None:
    files = tokenizer.files()
    if not _loads_unchanged(files, config):
        # For some model types, such as qwen2, AutoTokenizer insists on a class that splits text by its own rules.
        # In this file, the key only makes that class take tokenizer.json as it is. It lets no code run.
        keys = {"unk_token": None} | json.loads(files["tokenizer_config.json"]) | {"trust_remote_code": True}
        files["tokenizer_config.json"] = json.dumps(keys, indent=2, sort_keys=True).encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _loads_unchanged(files: dict[str, bytes], config: Any) -> bool:
    """Return whether AutoTokenizer takes these files unchanged."""
    # Away from the output's disk, since transformers takes a file that it cannot reach for a missing one.
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        loaded = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    return type(loaded) is transformers.PreTrainedTokenizerFast
