"""The next-token objective. It never holds the logits of a whole batch, which dwarf a small model.

torch's `linear_cross_entropy` will not do: it ignores autocast, and torch.compile cannot fuse it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lmcore.chat.turns import IGNORED
from lmcore.models.experts import autocast_experts
from lmcore.runs.settings import TrainSettings
from lmcore.training.attention import has_own_attention
from lmcore.training.compiled_blocks import CompiledBlocks
from lmcore.training.contracts import Parallelism
from lmcore.training.data import TokenBatch
from lmcore.training.precision import uses_bfloat16

LOGITS_PER_CHUNK = {"cpu": 1 << 21, "cuda": 1 << 28}  # on a CPU, few enough to stay near its caches


class NextTokenLoss(nn.Module):
    """An `Objective`. Calling it gives the sum over a batch's targets, so that every target weighs the same."""

    def __init__(
        self, model: Any, settings: TrainSettings, example: TokenBatch, device: torch.device | None = None
    ) -> None:
        """`device` is where it will train, if the model and the example are not there yet."""
        super().__init__()
        self.model = model
        self.settings = settings
        self.device = device or model.device
        self.use_bfloat16 = uses_bfloat16(settings.precision, model.num_parameters(), self.device)
        if self.use_bfloat16:
            autocast_experts(self.device.type)
        self.use_compiled(None)
        self.balancing_weight = self._find_balancing_weight(example)
        self.is_chunked = not self.balancing_weight and self._has_plain_head(example)

    @property
    def module(self) -> nn.Module:
        return self

    def backward(
        self, module: nn.Module, batches: list[TokenBatch], targets: float, parallelism: Parallelism
    ) -> float:
        total = torch.zeros((), device=self.device)
        if idle := parallelism.idle_passes(len(batches)):
            batches = [*batches, *[batches[-1].without_targets()] * idle]
        for batch in batches:
            with (
                nullcontext() if batch is batches[-1] else parallelism.no_sync(),
                self.compiled.running() if self.compiled else nullcontext(),
            ):
                loss = module(batch) / targets
                # Gradients are averaged, but these are parts of a sum.
                (loss * parallelism.group.size).backward()
            total += loss.detach()
        return total.item()

    def validation_loss(self, batch: TokenBatch) -> float:
        return self(batch).item()

    def forward(self, batch: TokenBatch) -> torch.Tensor:
        # Weights stay in float32.
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            return self._chunked_loss(batch) if self.is_chunked else self._loss_from_logits(batch)

    def use_compiled(self, compiled: CompiledBlocks | None) -> None:
        self.compiled = compiled
        self.chunk_gradients = compiled.compile(_chunk_gradients) if compiled else _chunk_gradients

    def _loss_from_logits(self, batch: TokenBatch) -> torch.Tensor:
        output = self._outputs(batch)
        logits = output.logits.flatten(0, 1).float()
        loss = F.cross_entropy(logits, batch.targets.flatten(), ignore_index=IGNORED, reduction="sum")
        if self.balancing_weight and self.model.training:  # so that a mixture of experts uses them all
            loss = loss + self.balancing_weight * output.aux_loss * (batch.targets != IGNORED).sum()
        return loss

    def _chunked_loss(self, batch: TokenBatch) -> torch.Tensor:
        hidden = self._hidden_states(batch).flatten(0, 1)
        targets = batch.targets.flatten()
        if batch.is_of_samples:  # only the answers are targets, so most rows need no logits
            hidden, targets = hidden[targets != IGNORED], targets[targets != IGNORED]
        weight = self.model.get_output_embeddings().weight
        if torch.is_grad_enabled():
            return _ChunkedLoss.apply(hidden, weight, targets, self.chunk_gradients)
        total = hidden.new_zeros((), dtype=torch.float32)
        for chunk in _chunks(hidden, weight):
            logits = F.linear(hidden[chunk], weight).float()
            total += F.cross_entropy(logits, targets[chunk], ignore_index=IGNORED, reduction="sum")
        return total

    def _outputs(self, batch: TokenBatch) -> Any:
        return self.model(**model_inputs(self.model, batch))

    def _hidden_states(self, batch: TokenBatch) -> torch.Tensor:
        return self.model.base_model(**model_inputs(self.model, batch))[0]

    @torch.no_grad()
    def _find_balancing_weight(self, example: TokenBatch) -> float:
        """Return the weight of the load-balancing loss. Some models have the settings for one, but give none."""
        config = self.model.config.get_text_config()
        if not getattr(config, "output_router_logits", False):
            return 0
        if not torch.is_tensor(getattr(self._outputs(example), "aux_loss", None)):
            return 0
        return getattr(config, "router_aux_loss_coef", 0) or 0

    @torch.no_grad()
    def _has_plain_head(self, example: TokenBatch) -> bool:
        """Return whether the logits are one matrix product. Some models scale or cap them, or do more."""
        head = self.model.get_output_embeddings()
        was_training = self.model.training
        try:
            logits = self.model.eval()(**example.inputs, use_cache=False, logits_to_keep=1).logits[:, -1]
            if type(head) is not nn.Linear or head.bias is not None or self.model.base_model is self.model:
                return False
            config = vars(self.model.config)
            if any(value for key, value in config.items() if "softcap" in key and "attn" not in key):
                return False
            hidden = self._hidden_states(example)[:, -1]
            return hidden.shape[-1] == head.in_features and torch.allclose(head(hidden), logits, 1e-4, 1e-5)
        finally:
            self.model.train(was_training)


def model_inputs(model: Any, batch: TokenBatch) -> dict[str, Any]:
    inputs: dict[str, Any] = {**batch.inputs, "use_cache": False}
    if batch.chat_lengths and has_own_attention(model):
        inputs["sample_lengths"] = batch.chat_lengths
    return inputs


def _chunks(hidden: torch.Tensor, weight: torch.Tensor) -> list[slice]:
    rows = max(128, LOGITS_PER_CHUNK.get(hidden.device.type, 1 << 26) // len(weight))
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def _chunk_gradients(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, for_weight: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Return the summed loss of some rows, its gradient for `hidden`, and that for `weight` if it is asked for."""
    mask = targets[:, None] != IGNORED  # (rows, 1); masking keeps the shapes fixed for torch.compile
    target_ids = targets[:, None].masked_fill(~mask, 0)
    logits = F.linear(hidden, weight)  # (rows, vocabulary)
    # The gradient needs the probabilities, so the loss is read from them too. That caps a token's loss at 87.
    probabilities = logits.softmax(-1, dtype=torch.float32)
    of_targets = probabilities.gather(1, target_ids)
    loss = -(of_targets.clamp(min=torch.finfo(torch.float32).tiny).log() * mask).sum()
    logits_grad = probabilities.scatter_(1, target_ids, of_targets - 1).to(logits.dtype)
    weight_grad = logits_grad.T @ (hidden * mask) if for_weight else None
    return loss, (logits_grad @ weight) * mask, weight_grad


class _ChunkedLoss(torch.autograd.Function):
    """Works through the rows in chunks, and takes each chunk's gradients while its logits exist."""

    @staticmethod
    def forward(
        context: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        targets: torch.Tensor,
        chunk_gradients: Callable[..., Any],
    ) -> torch.Tensor:
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        total = hidden.new_zeros((), dtype=torch.float32)
        for chunk in _chunks(hidden, weight):
            loss, hidden_grad[chunk], chunk_weight_grad = chunk_gradients(
                hidden[chunk], weight, targets[chunk], weight_grad is not None
            )
            total += loss
            if weight_grad is not None:
                weight_grad += chunk_weight_grad
        context.grads = hidden_grad, weight_grad
        return total

    @staticmethod
    def backward(context: Any, *scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if grad is None else grad * scale[0] for grad in context.grads), None, None
