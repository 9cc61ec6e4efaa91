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
from lmcore.runs.events import Listener, NoteEvent
from lmcore.runs.settings import TrainSettings
from lmcore.training import packed_attention
from lmcore.training.contracts import Parallelism
from lmcore.training.data import TokenBatch
from lmcore.training.precision import uses_bfloat16

LOGITS_PER_CHUNK = {"cpu": 1 << 22, "cuda": 1 << 28}  # on a CPU, few enough to stay near its caches


class NextTokenLoss(nn.Module):
    """An `Objective`. Calling it gives the sum over a batch's targets, so that every target weighs the same."""

    def __init__(self, model: Any, settings: TrainSettings, example: TokenBatch) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.device = example.targets.device
        self.use_bfloat16 = uses_bfloat16(settings, model)
        self._set_compiled(False)
        self.balancing_weight = self._find_balancing_weight(example)
        self.is_chunked = not self.balancing_weight and self._has_plain_head(example)

    @property
    def module(self) -> nn.Module:
        return self

    def backward(
        self, module: nn.Module, batches: list[TokenBatch], targets: float, parallelism: Parallelism
    ) -> float:
        total = torch.zeros((), device=self.device)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else parallelism.no_sync():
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

    def compile_if_it_works(self, example: TokenBatch, on_event: Listener) -> None:
        """Compile with the fastest attention that works. Only running it shows which suit a model and a GPU."""
        on_cuda = self.device.type == "cuda"
        wanted = self.settings.compile
        if wanted is None:  # batches of samples all differ in shape, so nothing compiled would be reused
            wanted = on_cuda and not example.is_of_samples
        if not wanted:
            return
        attentions = [self.model.config._attn_implementation]
        if on_cuda and self.settings.isolate_documents:
            # Flex attention skips the blocks that a document mask hides, where the usual kernel takes a dense mask.
            attentions.insert(0, "flex_attention")
        for attention in attentions:
            try:
                self.model.set_attn_implementation(attention)
                self._set_compiled(True)
                self(example).backward()
                return
            except torch.OutOfMemoryError:
                return  # the first step will run into it too, and explain it
            except Exception as error:
                text = f"Compiling with {attention} attention failed, so it is not used: {str(error)[:200]}"
                on_event(NoteEvent(text=text))
                torch.compiler.reset()
            finally:
                self.model.zero_grad()
        self._set_compiled(False)

    def _set_compiled(self, compiled: bool) -> None:
        functions: list[Callable[..., Any]] = [self._outputs, self._hidden_states, _chunk_loss]
        if compiled:
            functions = [torch.compile(function) for function in functions]
        self.outputs, self.hidden_states, self.chunk_loss = functions

    def _loss_from_logits(self, batch: TokenBatch) -> torch.Tensor:
        output = self.outputs(batch)
        logits = output.logits.flatten(0, 1).float()
        loss = F.cross_entropy(logits, batch.targets.flatten(), ignore_index=IGNORED, reduction="sum")
        if self.balancing_weight and self.model.training:  # so that a mixture of experts uses them all
            loss = loss + self.balancing_weight * output.aux_loss * (batch.targets != IGNORED).sum()
        return loss

    def _chunked_loss(self, batch: TokenBatch) -> torch.Tensor:
        hidden = self.hidden_states(batch).flatten(0, 1)
        targets = batch.targets.flatten()
        if batch.is_of_samples:  # only the answers are targets, so most rows need no logits
            hidden, targets = hidden[targets != IGNORED], targets[targets != IGNORED]
        weight = self.model.get_output_embeddings().weight
        return _ChunkedLoss.apply(hidden, weight, targets, torch.is_grad_enabled(), self.chunk_loss)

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
    if batch.chat_lengths and packed_attention.is_used_by(model):
        inputs["sample_lengths"] = batch.chat_lengths
    return inputs


def _chunk_loss(
    hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, for_hidden: bool, for_weight: bool
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Return the summed loss of some rows, and its gradients for `hidden` and `weight` if they are asked for."""
    mask = targets[:, None] != IGNORED  # (rows, 1); masking keeps the shapes fixed for torch.compile
    target_ids = targets[:, None].masked_fill(~mask, 0)
    logits = F.linear(hidden, weight)  # (rows, vocabulary)
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    loss = -(log_probabilities.gather(1, target_ids) * mask).sum()
    if not for_hidden:
        return loss, None, None
    logits_grad = log_probabilities.exp_().scatter_add_(1, target_ids, -mask.float()).to(logits.dtype)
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
        needs_grad: bool,
        chunk_loss: Callable[..., Any],
    ) -> torch.Tensor:
        rows = max(64, LOGITS_PER_CHUNK.get(hidden.device.type, 1 << 26) // len(weight))
        hidden_grad = torch.empty_like(hidden) if needs_grad else None
        weight_grad = torch.zeros_like(weight) if needs_grad and context.needs_input_grad[1] else None
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            loss, chunk_hidden_grad, chunk_weight_grad = chunk_loss(
                hidden[chunk], weight, targets[chunk], needs_grad, weight_grad is not None
            )
            total += loss
            if hidden_grad is not None:
                hidden_grad[chunk] = chunk_hidden_grad
            if weight_grad is not None:
                weight_grad += chunk_weight_grad
        context.grads = hidden_grad, weight_grad
        return total

    @staticmethod
    def backward(context: Any, *scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if grad is None else grad * scale[0] for grad in context.grads), None, None, None
