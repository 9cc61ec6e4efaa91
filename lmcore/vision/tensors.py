"""Samples as the tensors that Qwen3-VL takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from lmcore.chat.turns import IGNORED
from lmcore.vision.geometry import Visual, patches, positions
from lmcore.vision.layout import Encoded

PIXEL_KEYS = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}


class PadIds(NamedTuple):
    image: int
    video: int
    padding: int


def pixel_values(visuals: Sequence[Visual]) -> torch.Tensor:
    """Return the patches of all the visuals, scaled to run from -1 to 1."""
    pixels = np.concatenate([patches(visual) for visual in visuals])
    return torch.from_numpy(pixels).float().div_(127.5).sub_(1)


@dataclass(frozen=True)
class Sample:
    """One conversation with its pixels. Each tensor is made when it is asked for."""

    encoded: Encoded
    visuals: Sequence[Visual]
    pads: PadIds

    @property
    def input_ids(self) -> torch.Tensor:
        return torch.from_numpy(self.encoded.ids)

    @property
    def attention_mask(self) -> torch.Tensor:
        return torch.ones_like(self.input_ids)

    @property
    def visual_mask(self) -> torch.Tensor:
        return (self.input_ids == self.pads.image) | (self.input_ids == self.pads.video)

    @property
    def position_ids(self) -> torch.Tensor:
        shapes = [visual.shape for visual in self.visuals]
        return torch.from_numpy(positions(self.visual_mask.numpy(), shapes))

    @property
    def labels(self) -> torch.Tensor:
        return self.input_ids.masked_fill(~torch.from_numpy(self.encoded.is_answer), IGNORED)

    @property
    def pixel_values(self) -> torch.Tensor | None:
        return pixel_values(self.visuals) if self.visuals else None

    @property
    def grid_thw(self) -> torch.Tensor | None:
        return torch.tensor([visual.shape.grid for visual in self.visuals]) if self.visuals else None

    def first_exchange(self) -> tuple["Sample", np.ndarray]:
        """Return the sample up to its first answer, and that answer's ids."""
        ids, is_answer = self.encoded
        start = int(is_answer.argmax())
        pads = np.isin(ids[:start], [self.pads.image, self.pads.video]).sum()
        shown = np.cumsum([visual.shape.tokens for visual in self.visuals]) <= pads
        question = Sample(Encoded(ids[:start], is_answer[:start]), self.visuals[: shown.sum()], self.pads)
        return question, ids[start:][: np.append(is_answer[start:], False).argmin()]

    def model_inputs(self) -> dict[str, torch.Tensor]:
        """Return a batch of this sample alone, with no labels."""
        return {name: tensor for name, tensor in collate([self]).items() if name != "labels"}


def collate(samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
    """Return a batch that is padded on the right, with labels as transformers takes them."""
    pads = samples[0].pads

    def stack(rows: list[torch.Tensor], fill: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)

    ids = stack([sample.input_ids for sample in samples], pads.padding)
    batch = {
        "input_ids": ids,
        "attention_mask": stack([sample.attention_mask for sample in samples], 0),
        "position_ids": stack([sample.position_ids.T for sample in samples], 0).permute(2, 0, 1).contiguous(),
        "mm_token_type_ids": (ids == pads.image) + 2 * (ids == pads.video),
        "labels": stack([sample.labels for sample in samples], IGNORED),
    }
    return batch | pixel_inputs([visual for sample in samples for visual in sample.visuals])


def pixel_inputs(visuals: Sequence[Visual]) -> dict[str, torch.Tensor]:
    """Return the model's arguments for a batch's pictures and clips, which are in the order of their tokens."""
    inputs = {}
    for kind, (pixels_key, grid_key) in PIXEL_KEYS.items():
        if of_a_kind := [visual for visual in visuals if visual.shape.kind == kind]:
            inputs[pixels_key] = pixel_values(of_a_kind)
            inputs[grid_key] = torch.tensor([visual.shape.grid for visual in of_a_kind])
    return inputs
