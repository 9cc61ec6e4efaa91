"""Muon for hidden matrices and AdamW for all else, as one optimizer with one schedule and one state.

`torch.optim.Muon` will not do: it iterates only in bfloat16, which is far slower on a CPU that emulates it.
"""

from collections.abc import Callable
from typing import Any

import torch

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAMW_UPDATE_RMS = 0.2  # scaling to this lets both halves share one learning rate


class Muon(torch.optim.AdamW):
    """Groups whose `role` is "matrix" take Muon's step, and the others AdamW's."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = self.param_groups
        for group in groups:
            if group["role"] == "matrix":
                self._matrix_step(group)
        self.param_groups = [group for group in groups if group["role"] != "matrix"]
        try:
            super().step()
        finally:
            self.param_groups = groups
        return loss

    def _matrix_step(self, group: dict[str, Any]) -> None:
        by_shape: dict[tuple[object, ...], list[torch.Tensor]] = {}
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_shape.setdefault((parameter.shape, parameter.device), []).append(parameter)
        for parameters in by_shape.values():
            updates = []
            for parameter in parameters:
                state, grad = self.state[parameter], parameter.grad
                assert grad is not None
                if not state:
                    # AdamW expects a step in every state that it loads.
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
                updates.append(grad.lerp(state["momentum"].lerp_(grad, 1 - MOMENTUM), MOMENTUM))
            rate = group["lr"] * ADAMW_UPDATE_RMS * max(parameters[0].shape) ** 0.5
            for parameter, update in zip(parameters, orthogonalize(torch.stack(updates)), strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(update.to(parameter.dtype), alpha=rate)


def orthogonalize(matrices: torch.Tensor) -> torch.Tensor:
    """Return a stack of matrices, (count, rows, columns), with their singular values pushed towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).to(torch.bfloat16 if matrices.is_cuda else torch.float32)
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
