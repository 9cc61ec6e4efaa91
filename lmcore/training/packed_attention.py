"""Attention over a row of packed samples, worked out one sample at a time.

A mask alone isolates the samples, but costs the square of the row's length. This costs the sum of the samples' squares.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "lmcore_packed"


def use_packed_attention(model: Any) -> None:
    """Switch a model to it, if it uses torch's attention. Any other keeps going by the mask."""
    if model.config._attn_implementation == "sdpa" and getattr(model, "_supports_attention_backend", False):
        AttentionInterface.register(NAME, _attend)
        AttentionMaskInterface.register(NAME, sdpa_mask)
        model.set_attn_implementation(NAME)


def is_used_by(model: Any) -> bool:
    return model.config._attn_implementation == NAME


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    sample_lengths: Sequence[int] = (),
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The tensors are shaped (1, heads, length, width), and the result (1, length, heads, width)."""
    if len(sample_lengths) < 2 or attention_mask is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **others)
    outputs, start = [], 0
    for own in zip(*(tensor.split(list(sample_lengths), 2) for tensor in (query, key, value)), strict=True):
        span = slice(start, start := start + own[0].shape[2])
        # The sample's own corner of the mask still has any sliding window.
        outputs.append(sdpa_attention_forward(module, *own, attention_mask[..., span, span], **others)[0])
    return torch.cat(outputs, 1), None
