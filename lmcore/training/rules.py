"""The rules behind `model.size`.

They were fitted with `lmcore sweep`, as docs/sizing.md describes. Each returns settings in the shape of a recipe.
"""

import math

from lmcore.models.costs import ModelCost
from lmcore.models.settings import ConfigKeys
from lmcore.recipe import Recipe
from lmcore.runs.records import RunSettings
from lmcore.runs.settings import lr_for_peak
from lmcore.training.corpus import Corpus

WIDTHS = (32, 48, 64, 80, 96, 128, 160, 192, *range(256, 1024, 64), *range(1024, 16384, 128))
TOKENS_PER_PARAMETER = 5  # the fewest that `size: auto` trains on, not counting the embedding tables
MAX_SEQ_LENGTH = 1024
MAX_EPOCHS = 40  # with `size: auto`
USEFUL_REPEATS = 15  # all further epochs are together worth so many of new data (Muennighoff et al., 2023)
MIN_WEIGHT_DECAY, MAX_DECAY_PER_STEP = 0.1, 0.025
VALIDATION_SHARE = 0.03  # of the run's time


def usual_depth(width: int) -> float:
    """Return the layers that suit a width: 4 at 128, and 12 at 768 as in GPT-2."""
    return 4 * (width / 128) ** 0.62


def shape(width: int, layers: int, is_tied: bool) -> ConfigKeys:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": max(2, width // 64),
        "tie_word_embeddings": is_tied,
        "initializer_range": min(0.02, round(0.55 / width**0.5, 4)),
    }


def has_enough_data(block_parameters: int, tokens: float, corpus: Corpus) -> bool:
    """Return whether a run of so many tokens is long enough, and new enough, to make use of such a model."""
    repeats = max(0.0, tokens / corpus.tokens - 1)
    worth = min(tokens, corpus.tokens * (1 + USEFUL_REPEATS * (1 - math.exp(-repeats / USEFUL_REPEATS))))
    return worth >= TOKENS_PER_PARAMETER * block_parameters


def batch(
    recipe: Recipe, corpus: Corpus, width: int, tokens: float, least_tokens: float, context: int
) -> RunSettings:
    """Return the optimizer and the shape of a step, for a run of so many tokens.

    A step has at least `least_tokens`, and a window at most `context`.
    """
    # Muon's own work grows with the width, and should stay a small part of a step.
    per_step = max(1500 * (tokens / 1e6) ** 0.35, 12 * width, least_tokens)
    # A narrow model gains less from a long window than its attention costs, and a tiny corpus needs short ones.
    longest = min(max(128, min(per_step / 10, 2 * width)), MAX_SEQ_LENGTH, context, corpus.tokens / 8)
    seq_length = 2 ** max(1, int(math.log2(longest)))
    seq_length = recipe.with_derived({"train": {"seq_length": seq_length}}).train.seq_length
    rows = max(1, round(min(per_step, corpus.tokens / 4) / corpus.tokens_per_sample(seq_length)))
    return {"optimizer": {"type": "muon"}, "train": {"seq_length": seq_length, "batch_size": rows}}


def rates(recipe: Recipe, corpus: Corpus, cost: ModelCost, steps: int) -> RunSettings:
    """Return the rates, the decay and the schedule, for a recipe whose optimizer and batch are settled."""
    schedule = {"type": "linear", "warmup_steps": max(1, min(steps // 20, 200))}
    scheduler = recipe.with_derived({"scheduler": schedule}).scheduler
    lr_per_peak = lr_for_peak(1, scheduler, steps)
    lr = recipe.optimizer.lr or _rounded(peak_rate(cost.width, recipe.optimizer.type) * lr_per_peak)
    optimizer = {"lr": lr, "embedding_lr": _rounded(4 * lr)}
    per_step = corpus.tokens_per_step(recipe.train)
    if recipe.optimizer.type != "adam":  # whose decay is of another kind
        decay = _decay_per_step(corpus, cost, steps, per_step) / (lr / lr_per_peak)
        optimizer["weight_decay"] = _rounded(max(MIN_WEIGHT_DECAY, decay))
    # A held-out token takes a third of the time of one that is trained on.
    validation_steps = min(recipe.train.eval_tokens, corpus.validation_tokens) / 3 / per_step
    eval_every = max(1, steps // 20, round(validation_steps / VALIDATION_SHARE))
    return {"optimizer": optimizer, "scheduler": schedule, "train": {"eval_every": eval_every}}


def peak_rate(width: int, optimizer: str) -> float:
    rate = min(1e-2, 5e-3 * (128 / width) ** 0.75)
    return rate if optimizer == "muon" else rate / 6


def _decay_per_step(corpus: Corpus, cost: ModelCost, steps: int, tokens_per_step: float) -> float:
    """Return the share of each weight to take off in a step, which is what holds back overfitting.

    The model then remembers about 1 / share steps. That should be fewer epochs, the more often the data comes round,
    and the larger the model is beside it.
    """
    epochs = steps * tokens_per_step / corpus.tokens
    if epochs <= 1:
        return 0
    epochs_remembered = 3 / epochs**0.5 * (corpus.tokens / cost.parameters) ** 0.4
    return min(MAX_DECAY_PER_STEP, epochs / steps / epochs_remembered)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
