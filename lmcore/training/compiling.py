"""Deciding whether to compile a run's steps, and compiling them before the first one."""

from typing import Any

import torch

from lmcore.base.machine import available_cores
from lmcore.models.costs import ModelCost, cost_of
from lmcore.models.devices import is_out_of_memory
from lmcore.runs.events import Listener, NoteEvent
from lmcore.runs.settings import TrainSettings
from lmcore.training.attention import ALWAYS_MASKED, has_own_attention
from lmcore.training.compiled_blocks import CompiledBlocks
from lmcore.training.data import TokenBatch, TokenBatches
from lmcore.training.loss import NextTokenLoss
from lmcore.training.trainer import Trainer

# On a CPU, compiling saves a fixed time for each number that passes between blocks. With this many for each core,
# it saves about twice what it costs.
ACTIVATIONS_PER_CORE = 3e9


def pays_to_compile(cost: ModelCost, tokens: float, device: torch.device) -> bool:
    """Return whether compiling shortens a run in which each process trains on so many tokens."""
    if device.type != "cpu":
        return device.type == "cuda"
    return tokens * cost.width * cost.layers >= ACTIVATIONS_PER_CORE * available_cores()


def compile_if_it_pays(
    trainer: Trainer[TokenBatch], objective: NextTokenLoss, batches: TokenBatches, on_event: Listener
) -> None:
    settings, group, model = trainer.settings, trainer.group, objective.model
    if batches.order.chats or len(batches.order.samples):
        if settings.compile:
            on_event(
                NoteEvent(text="Nothing is compiled, since each batch of samples has a shape of its own.")
            )
        return
    wanted = settings.compile
    if wanted is None:
        tokens = batches.steps * settings.batch_size * settings.seq_length / group.size
        wanted = bool(group.sum([pays_to_compile(cost_of(model), tokens, group.device)])[0])
    for attention in _attentions_to_try(model, settings) if wanted else ():
        try:
            _warm_up(trainer, objective, attention)
            return
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())[:200]
            on_event(
                NoteEvent(text=f"Compiling with {attention} attention failed, so it is not used: {cause}")
            )
            objective.use_compiled(None)
            torch.compiler.reset()
            # FSDP is still in the middle of the pass.
            if reset := getattr(objective, "reset_iter_state", None):
                reset()
        finally:
            model.zero_grad()


def _warm_up(trainer: Trainer[TokenBatch], objective: NextTokenLoss, attention: str) -> None:
    """Take the first step's gradients, so that a failure shows now and nothing compiles later."""
    batches = trainer.micro_batches(1)
    if trainer.settings.isolate_documents and attention != ALWAYS_MASKED:
        # A batch gets another kind of mask, and so another graph, if it has a boundary between documents.
        batches = [_with_documents(batch, count) for batch in batches for count in (1, 2)]
    compiled = CompiledBlocks(objective.model, attention)
    objective.use_compiled(compiled)
    # Without DDP's wrapper, so that a process whose compiler fails leaves no other waiting.
    objective.backward(objective, [batch.to(objective.device) for batch in batches], 1, trainer.parallelism)
    compiled.is_warm = True


def _with_documents(batch: TokenBatch, count: int) -> TokenBatch:
    positions = batch.inputs["position_ids"].clone()
    length = positions.shape[-1]
    positions[:] = torch.arange(length) % -(-length // count)
    return batch._replace(inputs=batch.inputs | {"position_ids": positions})


def _attentions_to_try(model: Any, settings: TrainSettings) -> list[str]:
    """Return them with the fastest first. Only running one shows whether it suits a model and a GPU."""
    usual = model.config._attn_implementation
    if not settings.isolate_documents:
        return [usual]
    if has_own_attention(model):
        usual = ALWAYS_MASKED  # or a batch with no boundary between documents would need a graph of its own
    # Flex attention skips the blocks that a document mask hides, where the usual kernel takes a dense mask.
    return ["flex_attention", usual] if model.device.type == "cuda" else [usual]
