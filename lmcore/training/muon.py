"""Muon for hidden matrices and AdamW for all else, as one optimizer with one schedule and one state.

`torch.optim.Muon` will not do: it iterates only in bfloat16, which is far slower on a CPU that emulates it.
"""

from collections.abc import Callable
from typing import Any

import torch

from lmcore.training.sharded_tensors import is_sharded, on_whole_matrices, own_rows

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAMW_UPDATE_RMS = 0.2  # scaling to this lets both halves share one learning rate
NUMBERS_PER_STACK = 1 << 23  # matrices of one shape are worked on together, up to this size


class Muon(torch.optim.AdamW):
    """Groups whose `role` is "matrix" take Muon's step, and the others AdamW's."""

    in_bfloat16 = False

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
        for alike in by_shape.values():
            processes = torch.distributed.get_world_size() if is_sharded(alike[0]) else 1
            count = processes * max(1, NUMBERS_PER_STACK // alike[0].numel())
            rate = group["lr"] * ADAMW_UPDATE_RMS * max(alike[0].shape[-2:]) ** 0.5
            for first in range(0, len(alike), count):
                parameters = alike[first : first + count]
                for parameter, update in zip(parameters, self._updates(parameters), strict=True):
                    own_rows(parameter).mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)

    def _updates(self, parameters: list[torch.Tensor]) -> torch.Tensor:
        """Return this process's rows of the update of each parameter. They all have one shape."""
        directions = []
        for parameter in parameters:
            state, grad = self.state[parameter], own_rows(parameter.grad)
            if not state:
                # AdamW expects a step in every state that it loads.
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
            directions.append(grad.lerp(own_rows(state["momentum"]).lerp_(grad, 1 - MOMENTUM), MOMENTUM))
        stack = torch.stack(directions).to(torch.bfloat16 if self.in_bfloat16 else torch.float32)
        if parameters[0].ndim == 3:  # experts, of which each process has whole ones
            return orthogonalize(stack.flatten(0, 1)).reshape(stack.shape)
        if is_sharded(parameters[0]):
            return on_whole_matrices(orthogonalize, stack, len(parameters[0]))
        return orthogonalize(stack)


def orthogonalize(matrices: torch.Tensor) -> torch.Tensor:
    """Return a stack of matrices, (count, rows, columns), with their singular values pushed towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
