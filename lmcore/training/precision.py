"""Whether a run's products are taken in bfloat16. Its weights always stay in float32."""

from typing import Any

import torch

from lmcore.models.kernels import has_fast_bfloat16
from lmcore.runs.settings import TrainSettings

# On a CPU. In a smaller model, converting the numbers takes longer than the products gain.
BFLOAT16_PARAMETERS = 10**7


def uses_bfloat16(settings: TrainSettings, model: Any) -> bool:
    if settings.precision != "auto":
        return settings.precision == "bfloat16"
    if model.device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        model.device.type == "cpu" and has_fast_bfloat16() and model.num_parameters() >= BFLOAT16_PARAMETERS
    )
