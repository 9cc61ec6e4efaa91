"""A model's last hidden state for each of several prompts, in one forward pass with next to no padding.

Prompts are laid end to end in rows as long as the longest, and their positions keep them apart. What is left of a
row is filled on the right, where no real token can see it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from lmcore.base.arrays import pack
from lmcore.base.errors import InputError
from lmcore.models.configs import has_vision
from lmcore.models.devices import is_out_of_memory
from lmcore.models.isolation import LENGTH, Leaks, find_leaks
from lmcore.retrieval.prompts import Prompt
from lmcore.vision.geometry import positions
from lmcore.vision.tensors import pixel_inputs

NOT_CAUSAL = (
    "This model lets a token see later ones, as BERT does, so its last token does not stand for the whole input. "
    "lmcore embeds with causal models. For this one, use sentence-transformers."
)


def unit_vectors(states: torch.Tensor, dimensions: int | None = None) -> torch.Tensor:
    """Return the first `dimensions` of each state, scaled to a length of 1."""
    return F.normalize(states[:, :dimensions].float(), dim=1)


class LastStates(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.has_vision = has_vision(model.config)
        was_training = model.training
        model.eval()
        self.packs = self._can_pack()
        if not self.packs and self._leaks(packed=False).sees_later_tokens:
            raise InputError(NOT_CAUSAL)
        with torch.no_grad():
            self.width = self([Prompt(np.zeros(1, np.int64), (), False)]).shape[1]
        model.train(was_training)

    def forward(self, prompts: Sequence[Prompt]) -> torch.Tensor:
        """Return the states, shaped (prompts, width)."""
        lengths = [len(prompt.ids) for prompt in prompts]
        rows = pack(lengths, max(lengths)) if self.packs else [[index] for index in range(len(prompts))]
        last = np.empty(len(prompts), np.int64)  # counted through all the rows
        for number, row in enumerate(rows):
            last[row] = number * max(lengths) + np.cumsum([lengths[index] for index in row]) - 1
        states = self._states([[prompts[index] for index in row] for row in rows], max(lengths), self.packs)
        return states.flatten(0, 1)[torch.from_numpy(last).to(states.device)]

    def batches(self, prompts: Sequence[Prompt], tokens: int, most: int | None = None) -> Iterator[list[int]]:
        """Yield the indices of prompts of like length, the longest first. A batch has `tokens` and `most` at most."""
        batch: list[int] = []
        size = 0
        for index in sorted(range(len(prompts)), key=lambda index: -len(prompts[index].ids)):
            # Unless it is packed, a prompt is padded to the batch's first.
            length = len(prompts[batch[0] if batch and not self.packs else index].ids)
            if batch and (size + length > tokens or len(batch) == most):
                yield batch
                batch, size, length = [], 0, len(prompts[index].ids)
            batch.append(index)
            size += length
        if batch:
            yield batch

    def _states(self, rows: Sequence[Sequence[Prompt]], length: int, with_positions: bool) -> torch.Tensor:
        ids = np.zeros((len(rows), length), np.int64)
        # Qwen3-VL finds the prompts from the first of four rows of positions, before time, height and width.
        places = np.zeros((4 if self.has_vision else 1, len(rows), length), np.int64)
        for number, row in enumerate(rows):
            start = 0
            for prompt in row:
                end = start + len(prompt.ids)
                ids[number, start:end] = prompt.ids
                # To the row's end, so that the padding carries on the last prompt.
                places[:, number, start:] = np.arange(length - start)
                if prompt.media:
                    places[1:, number, start:end] = self._visual_positions(prompt)
                start = end
        inputs = {"input_ids": torch.from_numpy(ids)}
        if with_positions or self.has_vision:
            inputs["position_ids"] = torch.from_numpy(places if self.has_vision else places[0])
        inputs |= pixel_inputs([medium.load() for row in rows for prompt in row for medium in prompt.media])
        on_device = {name: tensor.to(self.model.device) for name, tensor in inputs.items()}
        return self.model.base_model(**on_device, use_cache=False)[0]

    def _visual_positions(self, prompt: Prompt) -> np.ndarray:
        is_visual = np.isin(prompt.ids, [self.model.config.image_token_id, self.model.config.video_token_id])
        return positions(is_visual, [medium.shape for medium in prompt.media])

    def _can_pack(self) -> bool:
        try:
            return not any(self._leaks(packed=True))
        except Exception as error:  # each type of model that takes no positions refuses them in its own way
            if is_out_of_memory(error):
                raise
            return False

    def _leaks(self, packed: bool) -> Leaks:
        def states(documents: np.ndarray) -> torch.Tensor:
            return self._states([[Prompt(ids, (), False) for ids in documents]], 3 * LENGTH, packed)[0]

        return find_leaks(states, len(self.model.get_input_embeddings().weight))
