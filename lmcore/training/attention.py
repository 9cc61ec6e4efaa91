"""Attention for training, which is faster than torch's kernel alone in two cases.

A row of packed samples is worked out one sample at a time. A mask alone would cost the square of the row's length.
On a CPU, short windows in bfloat16 take two plain products, since torch's fused kernel is slow in that type.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "lmcore"
ALWAYS_MASKED = "lmcore_masked"  # the same, but given a mask even where it is a plain causal one
MAX_PRODUCT_LENGTH = 512  # beyond it, holding every score costs more than the fused kernel loses


def use_own_attention(model: Any) -> None:
    """Switch a model to it, if it uses torch's attention. Any other keeps its own."""
    if model.config._attn_implementation == "sdpa" and getattr(model, "_supports_attention_backend", False):
        for name, make_mask in ((NAME, sdpa_mask), (ALWAYS_MASKED, _whole_mask)):
            AttentionInterface.register(name, _attend)
            AttentionMaskInterface.register(name, make_mask)
        model.set_attn_implementation(NAME)


def has_own_attention(model: Any) -> bool:
    return model.config._attn_implementation in (NAME, ALWAYS_MASKED)


def _whole_mask(**arguments: Any) -> torch.Tensor | None:
    return sdpa_mask(**arguments | {"allow_is_causal_skip": False})


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    sample_lengths: Sequence[int] = (),
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The tensors are shaped (rows, heads, length, width), and the result (rows, length, heads, width)."""
    if len(sample_lengths) < 2 or attention_mask is None:
        return _attend_whole(module, query, key, value, attention_mask, **others), None
    outputs, start = [], 0
    pieces = (tensor.split(list(sample_lengths), 2) for tensor in (query, key, value))
    for queries, keys, values in zip(*pieces, strict=True):
        span = slice(start, start := start + queries.shape[2])
        # The sample's own corner of the mask still has any sliding window.
        outputs.append(
            _attend_whole(module, queries, keys, values, attention_mask[..., span, span], **others)
        )
    return torch.cat(outputs, 1), None


def _attend_whole(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    /,
    **others: Any,
) -> torch.Tensor:
    if not _suits_products(module, query, key, mask, others):
        return sdpa_attention_forward(module, query, key, value, mask, **others)[0]
    length, width = query.shape[2:]
    if mask is None:
        mask = torch.ones(length, length, dtype=torch.bool).tril()
    bias = torch.zeros_like(mask, dtype=torch.bfloat16).masked_fill_(~mask, torch.finfo(torch.bfloat16).min)
    key, value = (repeat_kv(tensor, query.shape[1] // key.shape[1]) for tensor in (key, value))
    scores = (query * (others.get("scaling") or width**-0.5)) @ key.mT
    weights = torch.dropout(scores.add_(bias).softmax(-1), others.get("dropout", 0.0), train=True)
    return (weights @ value).transpose(1, 2).contiguous()


def _suits_products(
    module: Any, query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, others: dict[str, Any]
) -> bool:
    """Return whether this is short and plain causal attention, in bfloat16 on a CPU."""
    return (
        query.is_cpu
        and torch.is_autocast_enabled("cpu")
        and query.shape[2] == key.shape[2] <= MAX_PRODUCT_LENGTH
        and getattr(module, "is_causal", False)
        and others.get("is_causal") is not False
        and others.get("position_bias") is None
        and others.get("softcap") is None
        and (mask is None or mask.dtype == torch.bool)
    )
