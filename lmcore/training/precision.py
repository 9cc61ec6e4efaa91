"""Whether a run's products are taken in bfloat16. Its weights always stay in float32."""

import torch

from lmcore.models.kernels import has_fast_bfloat16

# On a CPU. In a smaller model, converting the numbers takes longer than the products gain.
BFLOAT16_PARAMETERS = 300_000


def uses_bfloat16(precision: str, parameters: int, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and has_fast_bfloat16() and parameters >= BFLOAT16_PARAMETERS
