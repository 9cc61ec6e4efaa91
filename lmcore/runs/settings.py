"""The recipe's `optimizer`, `scheduler`, `train` and `promote`. Importing this does not load torch."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from lmcore.base.recipe_layers import LENGTH_KEYS
from lmcore.base.settings import OneOrMany, Settings, one_of

OPTIMIZERS = ("adam", "adamw", "adafactor", "muon")
SCHEDULERS = ("cosine_with_warmup", "linear", "inverse_sqrt", "wsd")
PROMOTION_RULES = ("no_worse", "always", "never")
SHARDING_IS_FOR = "train.sharding is for text and chats, with adam, adamw or muon"
DEFAULT_PEAK_LR = 3e-4
FINE_TUNING_PEAK_LR = 1e-5
DEFAULT_WARMUP_STEPS = 4000
TOKENS_PER_MICRO_BATCH = 16_384  # unless train.micro_batch_size says otherwise
# Far above what any real run uses, and low enough that checking the settings is quick.
MAX_STEPS = 10**9
MAX_TOKENS_PER_STEP = 1 << 27
MAX_MINUTES = 10**6
MAX_RATE = 1e12
MAX_LAYERS = 1024
NUMBER_RANGE = re.compile(r"\[(\d+)-(\d+)\]")
Beta = Annotated[float, Field(ge=0, lt=1)]


def _check_ranges(pattern: str) -> str:
    for first, last in NUMBER_RANGE.findall(pattern):
        if not int(first) <= int(last) <= MAX_LAYERS:
            raise ValueError(f"the range in {pattern!r} should rise, and end at {MAX_LAYERS:,} or below")
    return pattern


ModulePatterns = Annotated[tuple[Annotated[str, AfterValidator(_check_ranges)], ...], OneOrMany]


class OptimizerSettings(Settings):
    type: Annotated[str, one_of("optimizer type", OPTIMIZERS)] = "adamw"
    lr: float | None = Field(None, gt=0, le=MAX_RATE)
    embedding_lr: float | None = Field(None, gt=0, le=MAX_RATE)
    weight_decay: float = Field(0.01, ge=0, le=MAX_RATE)
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    eps: float = Field(1e-8, gt=0, le=MAX_RATE)


class SchedulerSettings(Settings):
    type: Annotated[str, one_of("scheduler type", SCHEDULERS)] = "cosine_with_warmup"
    warmup_steps: int | None = Field(None, ge=0, le=MAX_STEPS)
    decay_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    min_lr: float = Field(1e-6, ge=0)

    def warmup(self, steps: int | None) -> int:
        if self.warmup_steps is not None:
            return self.warmup_steps
        if steps is None:
            return DEFAULT_WARMUP_STEPS
        return max(1, min(DEFAULT_WARMUP_STEPS, steps // 10))

    @model_validator(mode="after")
    def _check_warmup(self) -> Self:
        if self.type == "inverse_sqrt" and self.warmup_steps == 0:
            raise ValueError("inverse_sqrt needs warmup_steps of 1 or more")
        return self


class LoraSettings(Settings):
    rank: int = Field(16, ge=1, le=4096)
    alpha: int | None = Field(None, ge=1, le=10**6)
    dropout: float = Field(0, ge=0, lt=1)
    modules: ModulePatterns = ()
    merge: bool = True  # whether to save the merged weights beside the adapter


class TrainSettings(Settings):
    steps: int = Field(1000, ge=1, le=MAX_STEPS)
    epochs: float | None = Field(None, gt=0, le=10**6)
    minutes: float | None = Field(None, gt=0, le=MAX_MINUTES)
    seq_length: int = Field(256, ge=2, le=1 << 24)
    batch_size: int = Field(16, ge=1, le=1 << 20)
    seed: int = Field(0, ge=0, lt=2**63)
    max_grad_norm: float = Field(1.0, ge=0)
    eval_every: int = Field(250, ge=1)
    eval_tokens: int = Field(131_072, ge=1, le=10**15)
    device: str = "auto"
    checkpoint_every: int = Field(500, ge=1)
    keep_checkpoints: int = Field(2, ge=1)
    init_from: Literal["latest"] | None = None
    isolate_documents: bool = True
    lora: LoraSettings | None = None
    freeze: ModulePatterns = ()
    gradient_checkpointing: bool = False
    micro_batch_size: int | None = Field(None, ge=1)
    processes: int = Field(1, ge=1, le=64)
    sharding: Literal["none", "full"] = "none"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool | None = None
    tensorboard: bool = False

    @property
    def micro_batch_rows(self) -> int:
        """The most windows in one forward pass."""
        return min(
            self.batch_size, self.micro_batch_size or max(1, TOKENS_PER_MICRO_BATCH // self.seq_length)
        )

    @model_validator(mode="after")
    def _check_batch_size(self) -> Self:
        if (tokens := self.batch_size * self.seq_length) > MAX_TOKENS_PER_STEP:
            raise ValueError(
                f"batch_size times seq_length should be at most {MAX_TOKENS_PER_STEP:,}, but is {tokens:,}"
            )
        if self.batch_size < self.processes:
            raise ValueError(f"batch_size is {self.batch_size}, too few for {self.processes} processes")
        return self

    @model_validator(mode="after")
    def _check_one_length(self) -> Self:
        if len(given := [key for key in LENGTH_KEYS if key in self.model_fields_set]) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        return self

    @field_validator("lora", mode="before")
    @classmethod
    def _accept_boolean_lora(cls, lora: object) -> object:
        if isinstance(lora, bool):
            return {} if lora else None
        return lora


class PromoteSettings(Settings):
    """When a finished run becomes the model. `promote: always` is short for `promote: {when: always}`."""

    when: Annotated[str, one_of("rule", PROMOTION_RULES)] = "no_worse"
    max_regression: float = Field(0.02, ge=0)  # as a share of a set's bits per byte, or in NDCG

    @model_validator(mode="before")
    @classmethod
    def _rule_alone(cls, given: object) -> object:
        if isinstance(given, bool):
            raise ValueError("should be always, never or settings such as {max_regression: 0.02}")
        return {"when": given} if isinstance(given, str) else given


def lr_for_peak(peak: float, scheduler: SchedulerSettings, steps: int | None) -> float:
    """Return the `lr` with which the schedule's highest rate is `peak`."""
    return peak * scheduler.warmup(steps) ** 0.5 if scheduler.type == "inverse_sqrt" else peak
