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


def faster_products(model: Any) -> AbstractContextManager[object]:
    """Return a context to run the model in, without gradients."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    if has_both and model.device.type == "cpu" and model.num_parameters() >= MIN_PARAMETERS:
        return _OneDnnProducts()
    return nullcontext()


class _OneDnnProducts(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is F.linear and not keywords and _suits(*arguments[:2]):
            return F.linear(arguments[0].to_mkldnn(), *arguments[1:]).to_dense()
        if function is torch.addmm and not keywords and arguments[0].dim() == 1 and _suits(*arguments[1:]):
            bias, inputs, weight = arguments  # as GPT-2's layers call it
            return F.linear(inputs.to_mkldnn(), weight.T, bias).to_dense()
        return function(*arguments, **(keywords or {}))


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
