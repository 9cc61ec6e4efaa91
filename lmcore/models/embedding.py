"""Turning items into vectors with a model."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from lmcore.base import stopping
from lmcore.base.errors import InputError
from lmcore.base.machine import reuse_freed_memory
from lmcore.models.configs import CONVENTIONS, TRAINED_LENGTH, context_of, has_vision
from lmcore.models.embedding_files import check_pools_last_token, query_prompt
from lmcore.models.kernels import faster_products
from lmcore.models.loading import load_on
from lmcore.models.pooling import LastStates, unit_vectors
from lmcore.retrieval.prompts import Prompt, Prompter
from lmcore.retrieval.settings import MAX_LENGTH, Conventions
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.vision.processor_files import SETTINGS_FILE
from lmcore.vision.settings import EncoderSettings

TOKENS_PER_BATCH = {"cpu": 512, "cuda": 32_768}
# In its hidden states. A narrow model takes more tokens, and still stays in a CPU's caches.
NUMBERS_PER_BATCH = 1 << 19


def conventions_of(config: Any) -> Conventions:
    """Return those that a model was trained with, or for any other model the defaults, within its context."""
    if saved := getattr(config, CONVENTIONS, None):
        return Conventions(**saved)
    return Conventions(
        max_length=min(getattr(config, TRAINED_LENGTH, None) or context_of(config), MAX_LENGTH)
    )


def prompter_for(config: Any, tokenizer: Tokenizer, vision: EncoderSettings | None = None) -> Prompter:
    """Return what makes a model's inputs. `vision` is for a model that was trained here to answer about pictures."""
    conventions, end_ids = conventions_of(config), tokenizer.end_ids
    if getattr(config, CONVENTIONS, None) and tokenizer.end_of_text is not None:
        end_ids = [tokenizer.end_of_text]
    return Prompter(
        tokenizer,
        vision.max_length if vision else conventions.max_length,
        end_ids,
        (vision or conventions.encoder) if has_vision(config) else None,
    )


class EmbeddingModel:
    """A model with the way in which its inputs are made."""

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        conventions, vision = conventions_of(model.config), None
        self.query_instruction = conventions.instruction
        # The folder of a model that was not trained on pairs here may say how it embeds.
        if model.name_or_path and not getattr(model.config, CONVENTIONS, None):
            folder = Path(model.name_or_path)
            check_pools_last_token(folder)
            self.query_instruction = query_prompt(folder)
            if (folder / SETTINGS_FILE).exists():
                vision = EncoderSettings(**json.loads((folder / SETTINGS_FILE).read_bytes()))
        self.states = LastStates(model.eval())
        self.prompter = prompter_for(model.config, tokenizer, vision)
        # How its pictures and clips are decoded, or None if it reads only text.
        self.media_settings = (vision or conventions.encoder) if has_vision(model.config) else None
        least = TOKENS_PER_BATCH.get(model.device.type, 8192)
        self.batch_tokens = max(least, NUMBERS_PER_BATCH // self.states.width)
        self._kernels = faster_products(model, min_parameters=0)  # even a small one gets large batches

    @classmethod
    def load(cls, folder: Path, device_name: str = "auto") -> Self:
        reuse_freed_memory()
        return cls(load_on(device_name, folder, needs_head=False), load_tokenizer(folder))

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 1 <= dimensions <= self.states.width:
            raise InputError(
                f"This model's vectors have 1 to {self.states.width:,} dimensions, and not {dimensions:,}."
            )

    def instruction_for(self, is_query: bool, given: str | None) -> str | None:
        return self.query_instruction if is_query and given is None else given

    @torch.no_grad()
    def vectors(
        self,
        prompts: Sequence[Prompt],
        dimensions: int | None = None,
        on_progress: Callable[[int], None] = lambda prompts: None,
    ) -> np.ndarray:
        """Return unit vectors, shaped (prompts, dimensions). `on_progress` is told how many more are done."""
        vectors = np.empty((len(prompts), dimensions or self.states.width), np.float32)
        for batch in self.states.batches(prompts, self.batch_tokens):
            stopping.check()
            with self._kernels:
                states = self.states([prompts[index] for index in batch])
            vectors[batch] = unit_vectors(states, dimensions).cpu().numpy()
            on_progress(len(batch))
        return vectors
