"""Choosing the model and the steps that `model.size` and `train.minutes` stand for, by the rules in rules.py."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from lmcore.base.errors import InputError
from lmcore.base.recipe_layers import merge
from lmcore.models.building import build_meta_model
from lmcore.models.configs import build_config, unset_keys
from lmcore.models.costs import ModelCost, cost_of
from lmcore.models.settings import ConfigKeys, ModelSettings
from lmcore.recipe import Recipe
from lmcore.runs.records import RunSettings
from lmcore.runs.run import Run
from lmcore.runs.settings import MAX_STEPS
from lmcore.training import rules
from lmcore.training.compiling import pays_to_compile
from lmcore.training.corpus import Corpus
from lmcore.training.memory import has_room
from lmcore.training.speed import DeviceSpeed, estimate_step

SPARE_SHARE = 0.05  # of a run's time, for checkpoints, plots and steps that are slower than those timed
GPU_STEP_TOKENS = 16_384  # with fewer, a GPU mostly waits


class Choice(NamedTuple):
    derived: RunSettings  # the settings that it adds to the recipe
    recipe: Recipe  # with them
    cost: ModelCost
    steps: int

    def describe(self) -> str:
        train, optimizer = self.recipe.train, self.recipe.optimizer
        return (
            f"The model has {self.cost.layers} layers of width {self.cost.width:,}. It trains with {optimizer.type} "
            f"on batches of {train.batch_size:,} x {train.seq_length:,}, "
            f"with a weight decay of {optimizer.weight_decay:g}."
        )


@dataclass(frozen=True)
class Sizer:
    recipe: Recipe
    corpus: Corpus
    device: torch.device
    processes: int
    speed: DeviceSpeed | None = None  # needed with train.minutes
    revision: str | None = None  # of a model on the hub

    def choose(self, model_keys: ConfigKeys | None = None) -> Choice:
        """`model_keys` is the shape that an earlier run has fixed, if this one carries on from it."""
        size = self.recipe.model.size
        if model_keys is not None or not size:
            return self._for_model(model_keys or {})
        return self._for_model(self._largest_with_enough_data() if size == "auto" else self._nearest_to(size))

    def recorded(self, derived: RunSettings) -> Choice:
        """Return the choice that a run has recorded."""
        recipe, cost = self.recipe.with_derived(derived), self.cost(derived.get("model", {}))
        steps = recipe.train.steps if recipe.train.minutes else self._count_steps(recipe, cost)
        return Choice(derived, recipe, cost, steps)

    def timed(self, choice: Choice, step_seconds: float, seconds: float) -> Choice:
        """Return a choice with the steps that fill `seconds`, now that one has been timed."""
        steps = self._steps_within(seconds, step_seconds, choice.recipe)
        return self._with_steps(choice.derived, choice.cost, steps)

    def slower_by(self, factor: float) -> Self:
        assert self.speed
        return replace(self, speed=DeviceSpeed(*(seconds * factor for seconds in self.speed)))

    def step_seconds(self, recipe: Recipe, cost: ModelCost) -> float:
        """Return an estimate, which times nothing of the model itself."""
        assert self.speed
        tokens = self.corpus.tokens_per_step(recipe.train) / self.processes
        return estimate_step(self.speed, cost, recipe, tokens, self.device)

    def cost(self, model_keys: ConfigKeys) -> ModelCost:
        model = self.recipe.with_derived({"model": model_keys}).model
        sized = model
        if not model.path:
            sized = model.model_copy(update=unset_keys(model, {"vocab_size": self.corpus.vocab_size}))
        return cost_of(
            build_meta_model(model, build_config(sized, self.recipe.train.seq_length, None, self.revision))
        )

    def _shape(self, width: int, layers: float | None = None) -> ConfigKeys:
        """Return the keys of a shape, without those that the recipe gives or its model type lacks."""
        model = self.recipe.model
        depth = max(1, round(rules.usual_depth(width) if layers is None else layers))
        # An untied head learns better in the same time, but a fixed size is better spent on layers.
        keys = rules.shape(width, depth, is_tied=model.size != "auto")
        if shared := _given_count(model, "num_key_value_heads"):  # each serves a whole number of heads
            counts = range(shared, max(shared, keys["num_attention_heads"]) + 1, shared)
            keys["num_attention_heads"] = max((n for n in counts if width % (2 * n) == 0), default=shared)
        if not unset_keys(model, {"hidden_size": width}):
            del keys["num_attention_heads"]  # which must divide the recipe's own width
        return unset_keys(model, keys)

    @property
    def _widths(self) -> list[int]:
        """The usual widths, rounded so that the recipe's own heads get an even share, as rotary positions need."""
        heads = _given_count(self.recipe.model, "num_attention_heads", "n_head", "num_key_value_heads") or 1
        return sorted({-(-width // (2 * heads)) * 2 * heads for width in rules.WIDTHS})

    def _nearest_to(self, size: int) -> ConfigKeys:
        """Take the usual shapes on either side of the size, and adjust their depth to meet it."""
        widths = self._widths
        above = _first_true(len(widths), lambda n: self.cost(self._shape(widths[n])).parameters >= size)
        candidates = []
        for width in widths[max(0, above - 1) : above + 1]:
            one, two = (self.cost(self._shape(width, layers)).parameters for layers in (1, 2))
            usual = rules.usual_depth(width)
            layers = 1 + (size - one) / (two - one) if two > one else usual
            candidates.append(self._shape(width, min(max(layers, usual / 1.5), usual * 1.5)))
        keys = min(candidates, key=lambda keys: abs(self.cost(keys).parameters - size))
        if (least := self.cost(keys).parameters) > 2 * size and not self.recipe.model.config_keys:
            raise InputError(
                f"model.size is {size:,}, but the smallest model with a vocabulary of {self.corpus.vocab_size:,} "
                f"has {least:,} parameters. Raise it, or lower tokenizer.vocab_size."
            )
        return keys

    def _largest_with_enough_data(self) -> ConfigKeys:
        widths = self._widths

        def is_too_large(index: int) -> bool:
            choice = self._for_model(self._shape(widths[index]))
            tokens = choice.steps * self.corpus.tokens_per_step(choice.recipe.train)
            if not rules.has_enough_data(choice.cost.block_weights, tokens, self.corpus):
                return True
            return not has_room(choice.cost, choice.recipe, self.device, self.processes)

        return self._shape(widths[max(0, _first_true(len(widths), is_too_large) - 1)])

    def _for_model(self, model_keys: ConfigKeys) -> Choice:
        recipe, cost = self.recipe, self.cost(model_keys)
        # A run of a fixed length is the same on every device.
        least = GPU_STEP_TOKENS * self.processes if recipe.train.minutes and self.device.type == "cuda" else 0
        longest = _given_count(recipe.model, "max_position_embeddings", "n_positions") or rules.MAX_SEQ_LENGTH
        derived: RunSettings = {}
        tokens = float(self.corpus.tokens)
        for _ in range(4):  # the batch follows from the run's tokens, which in turn depend on the batch
            if recipe.model.size:
                derived = {"model": model_keys} | rules.batch(
                    recipe, self.corpus, cost.width, tokens, least, longest
                )
                derived["train"]["batch_size"] = self._shared_evenly(derived["train"]["batch_size"])
            settled = recipe.with_derived(derived)
            steps = self._count_steps(settled, cost)
            tokens = steps * self.corpus.tokens_per_step(settled.train)
        if recipe.train.minutes:  # which is timed with or without it, so it cannot be left to the steps
            compiles = not self.corpus.samples and pays_to_compile(cost, tokens / self.processes, self.device)
            derived = merge(derived, {"train": {"compile": compiles}})
        return self._with_steps(derived, cost, steps)

    def _shared_evenly(self, rows: int) -> int:
        if self.recipe.train.minutes:
            return -(-rows // self.processes) * self.processes
        return max(rows, self.processes)

    def _count_steps(self, recipe: Recipe, cost: ModelCost) -> int:
        train = recipe.train
        if train.minutes:
            return self._steps_within(60 * train.minutes, self.step_seconds(recipe, cost), recipe)
        if train.epochs:
            return max(1, round(train.epochs * self.corpus.tokens / self.corpus.tokens_per_step(train)))
        return train.steps

    def _steps_within(self, seconds: float, step_seconds: float, recipe: Recipe) -> int:
        steps = seconds / step_seconds * (1 - rules.VALIDATION_SHARE - SPARE_SHARE)
        if recipe.model.size == "auto":
            steps = min(
                steps, rules.MAX_EPOCHS * self.corpus.tokens / self.corpus.tokens_per_step(recipe.train)
            )
        return max(1, min(int(steps), MAX_STEPS))

    def _with_steps(self, derived: RunSettings, cost: ModelCost, steps: int) -> Choice:
        if self.recipe.train.minutes:
            derived = merge(derived, {"train": {"steps": steps}})
        if self.recipe.model.size:
            batched = self.recipe.with_derived(
                {"optimizer": {"type": "muon"}, "train": derived.get("train", {})}
            )
            derived = merge(derived, rules.rates(batched, self.corpus, cost, steps))
        derived = self.recipe.not_given(derived)
        return Choice(derived, self.recipe.with_derived(derived), cost, steps)


def inherited_shape(run: Run) -> ConfigKeys | None:
    """Return the keys that `model.size` stood for in the run that this one carries on from."""
    parent = Run.load(run.store, run.record.started_from) if run.record.started_from else None
    return parent.record.derived.get("model") if parent else None


def _given_count(model: ModelSettings, *keys: str) -> int | None:
    """Return the first of these keys that is a count. Building the model reports any other value."""
    values = (model.config_keys.get(key) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _first_true(count: int, test: Callable[[int], bool]) -> int:
    """Return the first index that passes, or `count`. It looks at small ones first, since large models build slowly."""
    end = 1
    while end < count and not test(end):
        end *= 2
    return bisect_left(range(min(end, count)), True, lo=end // 2, key=test)
