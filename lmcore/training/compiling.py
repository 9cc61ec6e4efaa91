"""torch.compile for a model's repeated blocks.

One block's graph serves them all, so compiling takes no longer for a deep model. Masks are made outside it, where
transformers can still see that a plain causal one needs no tensor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lmcore.base.machine import available_cores
from lmcore.models.building import repeated_blocks
from lmcore.models.costs import ModelCost
from lmcore.runs.settings import TrainSettings
from lmcore.training.attention import ALWAYS_MASKED, has_own_attention

# On a CPU, compiling saves a fixed time for each number that passes between blocks. With this many for each core,
# it saves about twice what it costs.
ACTIVATIONS_PER_CORE = 1.5e9


def pays_to_compile(cost: ModelCost, tokens: float, device: torch.device) -> bool:
    """Return whether compiling shortens a run in which each process trains on so many tokens."""
    if device.type != "cpu":
        return device.type == "cuda"
    return tokens * cost.width * cost.layers >= ACTIVATIONS_PER_CORE * available_cores()


def attentions_to_try(model: Any, settings: TrainSettings) -> list[str]:
    """Return them with the fastest first. Only running one shows whether it suits a model and a GPU."""
    usual = model.config._attn_implementation
    if not settings.isolate_documents:
        return [usual]
    if has_own_attention(model):
        usual = ALWAYS_MASKED  # or a batch with no boundary between documents would need a graph of its own
    # Flex attention skips the blocks that a document mask hides, where the usual kernel takes a dense mask.
    return ["flex_attention", usual] if model.device.type == "cuda" else [usual]


class Compiler:
    """Holds the compiled blocks. Outside `running`, the model is as it was, for validating and saving."""

    def __init__(self, model: Any, attention: str) -> None:
        self.config = model.config
        self.attention, self.usual_attention = attention, model.config._attn_implementation
        model.set_attn_implementation(attention)  # which raises if the model lacks it
        model.set_attn_implementation(self.usual_attention)
        self.forwards = {block: self.compile(block.forward) for block in repeated_blocks(model)}
        self.is_warm = False  # from then on, a shape that it has not seen runs uncompiled

    @staticmethod
    def compile(function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, dynamic=False)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.config._attn_implementation = self.attention
        for block, forward in self.forwards.items():
            block.forward = forward
        try:
            with (
                torch.compiler.set_stance("eager_on_recompile" if self.is_warm else "default"),
                # Otherwise gradient checkpointing breaks the graph.
                torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True),
            ):
                yield
        finally:
            self.config._attn_implementation = self.usual_attention
            for block in self.forwards:
                del block.forward
