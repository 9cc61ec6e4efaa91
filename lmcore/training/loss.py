"""Next-token loss that never holds the logits of a whole batch, which dwarf a small model."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lmcore.chat.turns import IGNORED
from lmcore.training.data import Batch

LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 28}  # on a CPU, few enough to stay near its caches


class SummedLoss(nn.Module):
    """The sum over a batch's targets, so that batches of any size can be weighted by their real tokens."""

    def __init__(self, model: Any, example: Batch) -> None:
        super().__init__()
        self.model = model
        self.use_compiler(False)
        self.balancing = self._balancing_weight(example)
        self.plain_head = not self.balancing and self._has_plain_head(example)

    def use_compiler(self, on: bool) -> None:
        functions: list[Callable[..., Any]] = [self._outputs, self._hidden_states, _chunk_loss]
        self.outputs, self.hidden_states, self.chunk_loss = map(torch.compile, functions) if on else functions

    def forward(self, batch: Batch) -> torch.Tensor:
        targets = batch.targets.flatten()
        if not self.plain_head:
            output = self.outputs(batch)
            loss = F.cross_entropy(
                output.logits.flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum"
            )
            if self.balancing and self.model.training:  # so that a mixture of experts uses them all
                loss = loss + self.balancing * output.aux_loss * (targets != IGNORED).sum()
            return loss
        hidden = self.hidden_states(batch).flatten(0, 1)
        if "attention_mask" in batch.inputs:  # padded samples, of which only the answers are targets
            hidden, targets = hidden[targets != IGNORED], targets[targets != IGNORED]
        weight = self.model.get_output_embeddings().weight
        return _HeadLoss.apply(hidden, weight, targets, torch.is_grad_enabled(), self.chunk_loss)

    def _outputs(self, batch: Batch) -> Any:
        return self.model(**batch.inputs, use_cache=False)

    def _hidden_states(self, batch: Batch) -> torch.Tensor:
        return self.model.base_model(**batch.inputs, use_cache=False)[0]

    @torch.no_grad()
    def _balancing_weight(self, example: Batch) -> float:
        """Return the weight of the load-balancing loss. Some models have the settings for one, but give none."""
        config = self.model.config.get_text_config()
        if not getattr(config, "output_router_logits", False):
            return 0
        if not torch.is_tensor(getattr(self._outputs(example), "aux_loss", None)):
            return 0
        return getattr(config, "router_aux_loss_coef", 0) or 0

    @torch.no_grad()
    def _has_plain_head(self, example: Batch) -> bool:
        """Some models scale or cap their logits, or do more in their head than one product."""
        head = self.model.get_output_embeddings()
        training = self.model.training
        logits = self.model.eval()(**example.inputs, use_cache=False, logits_to_keep=1).logits[:, -1]
        plain = type(head) is nn.Linear and head.bias is None and self.model.base_model is not self.model
        plain = plain and not any(
            "softcap" in key and value for key, value in vars(self.model.config).items() if "attn" not in key
        )
        if plain:
            hidden = self.hidden_states(example)[:, -1]
            plain = hidden.shape[-1] == head.in_features and torch.allclose(head(hidden), logits, 1e-4, 1e-5)
        self.model.train(training)
        return plain


def _chunk_loss(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, for_hidden: bool, for_weight: bool
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """The summed loss of some rows, and the gradients asked for."""
    real = targets[:, None] != IGNORED
    wanted = targets[:, None] * real
    logits = F.linear(hidden, weight)
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    loss = -(log_probabilities.gather(1, wanted) * real).sum()
    if not for_hidden:
        return loss, None, None
    grad = log_probabilities.exp_().scatter_add_(1, wanted, -real.float()).to(logits.dtype)
    return loss, (grad @ weight) * real, grad.T @ (hidden * real) if for_weight else None


class _HeadLoss(torch.autograd.Function):
    """Works through the rows in chunks, and takes each chunk's gradients while its logits exist."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        learning: bool,
        chunk_loss: Callable[..., Any],
    ) -> torch.Tensor:
        rows = max(64, LOGITS_AT_ONCE.get(hidden.device.type, 1 << 26) // len(weight))
        hidden_grad = torch.empty_like(hidden) if learning else None
        weight_grad = torch.zeros_like(weight) if learning and context.needs_input_grad[1] else None
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            loss, by_hidden, by_weight = chunk_loss(
                hidden[chunk], weight, targets[chunk], learning, weight_grad is not None
            )
            total += loss
            if hidden_grad is not None:
                hidden_grad[chunk] = by_hidden
            if weight_grad is not None:
                weight_grad += by_weight
        context.grads = hidden_grad, weight_grad
        return total

    @staticmethod
    def backward(context: Any, *scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if grad is None else grad * scale[0] for grad in context.grads), None, None, None
