"""A mixture of experts, whose weights transformers stacks into one tensor for each layer."""

import functools

import torch


def is_of_experts(name: str, weight: torch.Tensor) -> bool:
    """Return whether a parameter is shaped (experts, rows, columns)."""
    return weight.ndim == 3 and "experts." in name


@functools.cache
def autocast_experts(device_type: str) -> None:
    """Have autocast cover the experts' product, which torch leaves in float32."""
    if device_type in ("cpu", "cuda"):
        torch.library.register_autocast("aten::_grouped_mm", device_type, torch.bfloat16)
