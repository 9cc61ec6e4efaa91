"""Faster matrix products for a forward pass on a CPU.

On x86, torch gives float32 products to MKL, which on AMD's processors runs at half the speed of oneDNN.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

MIN_PARAMETERS = 10**7  # in a smaller model, looking at every call costs more than it saves


def faster_products(model: Any, min_parameters: int = MIN_PARAMETERS) -> AbstractContextManager[object]:
    """Return a context to run the model in, without gradients."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if has_both and model.device.type == "cpu" and model.num_parameters() >= min_parameters:
        return _OneDnnProducts()
    return nullcontext()


class _OneDnnProducts(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is F.linear and not keywords and _suits(*arguments[:2]):
            return _linear(*arguments)
        if function is torch.addmm and not keywords and arguments[0].dim() == 1 and _suits(*arguments[1:]):
            bias, inputs, weight = arguments  # as GPT-2's layers call it
            return _linear(inputs, weight.T, bias)
        return function(*arguments, **(keywords or {}))


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """This is the operator that torch.compile emits. The public way, `to_mkldnn`, copies the inputs and the result."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _suits(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    return (
        inputs.dtype == weight.dtype == torch.float32
        and weight.dim() == 2
        and inputs.dim() > 1
        and inputs.numel() > 0
    )


def has_fast_bfloat16() -> bool:
    """Return whether this CPU multiplies bfloat16 itself. Most others emulate it, many times more slowly."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
