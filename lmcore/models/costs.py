"""How much work a model is to train, from its shapes alone. A model on the meta device will do."""

from typing import Any, NamedTuple

from torch import nn

from lmcore.models.building import repeated_blocks
from lmcore.models.experts import is_of_experts


class ModelCost(NamedTuple):
    parameters: int
    buffer_bytes: int
    width: int
    layers: int
    vocab_size: int
    block_weights: int  # the weights of the repeated blocks that one token is multiplied by

    def flops_per_token(self, seq_length: int, weights_train: bool = True) -> int:
        """Return the operations of a forward and a backward pass, counted as in the PaLM paper."""
        weights = self.block_weights + self.vocab_size * self.width
        return (6 if weights_train else 4) * weights + 12 * self.layers * self.width * seq_length


def cost_of(model: Any) -> ModelCost:
    config = model.config.get_text_config()
    blocks = repeated_blocks(model)
    vocab_size, width = model.get_input_embeddings().weight.shape
    chosen_experts = getattr(config, "num_experts_per_tok", None) or 1
    block_weights = 0
    for name, weight in nn.ModuleList(blocks).named_parameters():
        block_weights += weight[0].numel() * chosen_experts if is_of_experts(name, weight) else weight.numel()
    return ModelCost(
        parameters=model.num_parameters(),
        buffer_bytes=sum(buffer.nbytes for buffer in model.buffers()),
        width=width,
        layers=len(blocks),
        vocab_size=vocab_size,
        block_weights=block_weights,
    )
