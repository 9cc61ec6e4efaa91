"""The rules behind `model.size`. Importing this does not load torch.

They were fitted with `lmcore sweep`, as docs/sizing.md describes. Each returns settings in the shape of a recipe.
"""

import math
from typing import NamedTuple, Self

from lmcore.dataset.manifest import Manifest, TokenFile
from lmcore.models.settings import ConfigKeys
from lmcore.recipe import Recipe
from lmcore.runs.records import RunSettings
from lmcore.runs.settings import TrainSettings, lr_for_peak

WIDTHS = (32, 64, 96, 128, 160, 192, *range(256, 1024, 64), *range(1024, 16384, 128))
TOKENS_PER_PARAMETER = 8  # the fewest that `size: auto` trains on, not counting the embedding tables
MAX_EPOCHS = 40  # with `size: auto`
USEFUL_REPEATS = 15  # all further epochs are together worth so many of new data (Muennighoff et al., 2023)
VALIDATION_SHARE = 0.03  # of the run's time


class Corpus(NamedTuple):
    """What the rules need to know of a dataset's training split."""

    vocab_size: int
    text_tokens: int
    samples: int = 0  # chats, pairs and vision samples, which are not cut into windows
    sample_tokens: int = 0
    validation_tokens: int = 0

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        files = [file for _, entry, files in manifest.by_source() if entry.weight != 0 for file in files]
        text = [file for file in files if file.split == "train" and isinstance(file, TokenFile)]
        others = [file for file in files if file.split == "train" and not isinstance(file, TokenFile)]
        return cls(
            manifest.vocabulary.size,
            sum(file.tokens for file in text),
            sum(file.rows for file in others),
            sum(file.tokens for file in others),
            sum(file.tokens for file in manifest.shards("validation")),
        )

    @property
    def tokens(self) -> int:
        return max(1, self.text_tokens + self.sample_tokens)

    def tokens_per_sample(self, seq_length: int) -> float:
        samples = self.text_tokens / seq_length + self.samples
        return self.tokens / samples if samples else seq_length

    def tokens_per_step(self, train: TrainSettings) -> float:
        return train.batch_size * self.tokens_per_sample(train.seq_length)


def usual_depth(width: int) -> float:
    """Return the layers that suit a width: 4 at 128, and 12 at 768 as in GPT-2."""
    return 4 * (width / 128) ** 0.62


def shape(width: int, layers: int) -> ConfigKeys:
    heads = width // (64 if width % 64 == 0 and width > 64 else 32)
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": max(1, heads),
        "initializer_range": min(0.02, round(0.55 / width**0.5, 4)),
    }


def has_enough_data(block_parameters: int, tokens: float, corpus: Corpus) -> bool:
    """Return whether a run of so many tokens is long enough, and new enough, to make use of such a model."""
    repeats = max(0.0, tokens / corpus.tokens - 1)
    worth = min(tokens, corpus.tokens * (1 + USEFUL_REPEATS * (1 - math.exp(-repeats / USEFUL_REPEATS))))
    return worth >= TOKENS_PER_PARAMETER * block_parameters


def batch(recipe: Recipe, corpus: Corpus, width: int, tokens: float, least_tokens: float = 0) -> RunSettings:
    """Return the optimizer and the shape of a step, for a run of so many tokens."""
    # Muon's own work grows with the width, and should stay a small part of a step.
    per_step = max(1500 * (tokens / 1e6) ** 0.35, 12 * width, least_tokens)
    seq_length = min(max(2 ** round(math.log2(per_step / 12)), 128), 1024)
    seq_length = min(seq_length, 2 ** int(math.log2(max(2, corpus.tokens / 8))))
    seq_length = recipe.with_derived({"train": {"seq_length": seq_length}}).train.seq_length
    rows = max(1, round(min(per_step, corpus.tokens / 4) / corpus.tokens_per_sample(seq_length)))
    return {"optimizer": {"type": "muon"}, "train": {"seq_length": seq_length, "batch_size": rows}}


def rates(recipe: Recipe, corpus: Corpus, width: int, steps: int) -> RunSettings:
    """Return the rates, the decay and the schedule, for a recipe whose optimizer and batch are settled."""
    per_step = corpus.tokens_per_step(recipe.train)
    peak = 5e-3 * (128 / width) ** 0.5
    if recipe.optimizer.type != "muon":
        peak /= 2
    schedule = {"type": "linear", "warmup_steps": max(1, min(steps // 20, 200))}
    scheduler = recipe.with_derived({"scheduler": schedule}).scheduler
    optimizer = {"lr": _rounded(lr_for_peak(peak, scheduler, steps))}
    peak *= (recipe.optimizer.lr or optimizer["lr"]) / optimizer["lr"]
    # Weight decay makes the model forget over 1 / (lr * weight_decay) steps. Forgetting an epoch by the time
    # that it comes round again is what holds back overfitting.
    memory = min(steps, corpus.tokens / per_step)
    if recipe.optimizer.type != "adam":  # whose decay is of another kind
        optimizer["weight_decay"] = _rounded(1 / (peak * max(memory, 100)))
    # A held-out token takes a third of the time of one that is trained on.
    validation_steps = min(recipe.train.eval_tokens, corpus.validation_tokens) / 3 / per_step
    eval_every = max(50, steps // 20, round(validation_steps / VALIDATION_SHARE))
    return {"optimizer": optimizer, "scheduler": schedule, "train": {"eval_every": eval_every}}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
