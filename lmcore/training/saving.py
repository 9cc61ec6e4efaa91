"""Saving a model so that it works wherever it is taken."""

import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from lmcore.tokenizer.loading import TURN_ENDS
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.training.memory import is_out_of_memory
from lmcore.training.trainer import Trainer
from lmcore.training.vision_model import has_vision
from lmcore.vision.layout import TURN_END
from lmcore.vision.processor_files import processor_files
from lmcore.vision.settings import EncoderSettings


def save_model(trainer: Trainer, folder: Path) -> None:
    """Write the model with its tokenizer. LoRA is merged into a CPU copy, so any tool can load it."""
    model, tokenizer = trainer.model, trainer.dataset.tokenizer
    if model.config._attn_implementation != trainer.usual_attention:
        model.set_attn_implementation(trainer.usual_attention)  # as whoever loads it will run it
    with _raising_os_errors():
        if trainer.lora:
            if trainer.saves_adapter:
                trainer.lora.save(folder / "adapter", trainer.base)
            model = copy.deepcopy(trainer.lora.wrapper.cpu()).merge_and_unload()
        _save_with_generation_config(model, tokenizer, folder)
    _save_tokenizer(tokenizer, model.config, folder)
    if has_vision(model.config):
        settings = trainer.vision or EncoderSettings()
        for name, text in processor_files(settings, tokenizer.config.get("chat_template")).items():
            (folder / name).write_text(text, encoding="utf-8")
    for path in filter(Path.is_file, folder.rglob("*")):
        if path.stat().st_mode != (folder / "config.json").stat().st_mode:
            shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask
        with path.open("rb") as file:
            os.fsync(file.fileno())  # run.json is about to say that the model is there


@contextmanager
def _raising_os_errors() -> Iterator[None]:
    """safetensors hides a full disk, or any other failed write, in an error of its own."""
    try:
        yield
    except SafetensorError as error:
        if not (found := re.search(r"os error (\d+)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1]))) from None


def _end_ids(model: Any, tokenizer: Tokenizer) -> list[int]:
    """Return the ids that `generate` stops on: the model's own, a turn's end and a document's end."""
    own = model.generation_config.eos_token_id
    ids = list(own) if isinstance(own, list | tuple) else [own]
    template = str(tokenizer.config.get("chat_template"))
    tokens = [tokenizer.config.get("eos_token"), *(token for token in TURN_ENDS if token in template)]
    if has_vision(model.config):
        tokens.append(TURN_END)
    ids += [*(tokenizer.vocab.get(token) for token in tokens if token), tokenizer.end_of_text]
    return [id for id in dict.fromkeys(ids) if id is not None]


def _generates_with_cache(model: Any) -> bool:
    """Some types cannot at a small size, such as a Jamba with too few layers to have one with attention."""
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    try:
        model.eval().generate(ids, min_new_tokens=2, max_new_tokens=2, do_sample=False)
    except Exception as error:
        return is_out_of_memory(error)
    return True


def _save_with_generation_config(model: Any, tokenizer: Tokenizer, folder: Path) -> None:
    own = model.generation_config
    generation = copy.deepcopy(own)
    ids = _end_ids(model, tokenizer)
    generation.eos_token_id = ids if len(ids) > 1 else ids[0]
    generation._from_model_config = False
    if not _generates_with_cache(model):
        generation.use_cache = False
    # Once they are changed, save_pretrained refuses settings that many published models have, such as a
    # temperature with no sampling.
    model.generation_config = transformers.GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own
    generation.to_json_file(folder / "generation_config.json")


def _save_tokenizer(tokenizer: Tokenizer, config: Any, folder: Path) -> None:
    files = tokenizer.files()
    if not _loads_as_it_is(files, config):
        # For some model types, such as qwen2, AutoTokenizer insists on a class that splits text by its own rules.
        # In this file, the key only makes that class take tokenizer.json as it is. It lets no code run.
        keys = {"unk_token": None} | json.loads(files["tokenizer_config.json"]) | {"trust_remote_code": True}
        files["tokenizer_config.json"] = json.dumps(keys, indent=2, sort_keys=True).encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _loads_as_it_is(files: dict[str, bytes], config: Any) -> bool:
    """Try it away from the output's disk, since transformers takes a file that it cannot reach for a missing one."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        loaded = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    return type(loaded) is transformers.PreTrainedTokenizerFast
