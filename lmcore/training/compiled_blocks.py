"""torch.compile for a model's repeated blocks.

One block's graph serves them all, so compiling takes no longer for a deep model. Masks are made outside it, where
transformers can still see that a plain causal one needs no tensor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lmcore.models.building import repeated_blocks

DYNAMO_SETTINGS = {
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # or gradient checkpointing breaks the graph
    "recompile_limit": 256,  # the trials of a sweep share a process, and each may have other shapes
}


class CompiledBlocks:
    """Outside `running`, the model is as it was, for validating and saving."""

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
                torch._dynamo.config.patch(DYNAMO_SETTINGS),
            ):
                yield
        finally:
            self.config._attn_implementation = self.usual_attention
            for block in self.forwards:
                del block.forward
