"""The recipe's `model`, `optimizer`, `scheduler` and `train`. Importing this does not load torch."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from lmcore.base.settings import OneOrMany, Settings, one_of
from lmcore.models.settings import MOST_LAYERS

OPTIMIZERS = ("adam", "adamw", "adafactor", "muon")
SCHEDULERS = ("cosine_with_warmup", "linear", "inverse_sqrt", "wsd")
DEFAULT_PEAK_LR = 3e-4
FINE_TUNING_PEAK_LR = 1e-5
DEFAULT_WARMUP_STEPS = 4000
TOKENS_AT_ONCE = 16_384  # unless train.micro_batch_size says otherwise
# Far above what any real run uses, and low enough that checking the settings is quick.
MOST_STEPS = 10**9
MOST_TOKENS_IN_A_STEP = 1 << 27
MOST_RATE = 1e12
NUMBER_RANGE = re.compile(r"\[(\d+)-(\d+)\]")
Beta = Annotated[float, Field(ge=0, lt=1)]


def _check_ranges(pattern: str) -> str:
    for first, last in NUMBER_RANGE.findall(pattern):
        if not int(first) <= int(last) <= MOST_LAYERS:
            raise ValueError(f"the range in {pattern!r} should rise, and end at {MOST_LAYERS:,} or below")
    return pattern


ModulePatterns = Annotated[tuple[Annotated[str, AfterValidator(_check_ranges)], ...], OneOrMany]


class OptimizerSettings(Settings):
    type: Annotated[str, one_of("optimizer type", OPTIMIZERS)] = "adamw"
    lr: float | None = Field(None, gt=0, le=MOST_RATE)
    embedding_lr: float | None = Field(None, gt=0, le=MOST_RATE)
    weight_decay: float = Field(0.01, ge=0, le=MOST_RATE)
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    eps: float = Field(1e-8, gt=0, le=MOST_RATE)


class SchedulerSettings(Settings):
    type: Annotated[str, one_of("scheduler type", SCHEDULERS)] = "cosine_with_warmup"
    warmup_steps: int | None = Field(None, ge=0, le=MOST_STEPS)
    decay_steps: int | None = Field(None, ge=1, le=MOST_STEPS)
    min_lr: float = Field(1e-6, ge=0)

    def warmup(self, steps: int | None) -> int:
        if self.warmup_steps is not None:
            return self.warmup_steps
        if steps is None:
            return DEFAULT_WARMUP_STEPS
        return max(1, min(DEFAULT_WARMUP_STEPS, steps // 10))

    @model_validator(mode="after")
    def _inverse_sqrt_warms_up(self) -> Self:
        if self.type == "inverse_sqrt" and self.warmup_steps == 0:
            raise ValueError("inverse_sqrt needs warmup_steps of 1 or more")
        return self


class LoraSettings(Settings):
    rank: int = Field(16, ge=1, le=4096)
    alpha: int | None = Field(None, ge=1, le=10**6)
    dropout: float = Field(0, ge=0, lt=1)
    modules: ModulePatterns = ()


class TrainSettings(Settings):
    steps: int = Field(1000, ge=1, le=MOST_STEPS)
    epochs: float | None = Field(None, gt=0, le=10**6)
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
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool | None = None
    tensorboard: bool = False

    @property
    def rows_at_once(self) -> int:
        """The most windows in one forward pass."""
        return min(self.batch_size, self.micro_batch_size or max(1, TOKENS_AT_ONCE // self.seq_length))

    @model_validator(mode="after")
    def _a_step_can_be_taken(self) -> Self:
        if (tokens := self.batch_size * self.seq_length) > MOST_TOKENS_IN_A_STEP:
            raise ValueError(
                f"batch_size times seq_length should be at most {MOST_TOKENS_IN_A_STEP:,}, but is {tokens:,}"
            )
        if self.batch_size < self.processes:
            raise ValueError(f"batch_size is {self.batch_size}, too few for {self.processes} processes")
        return self

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if {"steps", "epochs"} <= self.model_fields_set:
            raise ValueError("give steps or epochs, not both")
        return self

    @field_validator("lora", mode="before")
    @classmethod
    def _lora_as_a_switch(cls, lora: object) -> object:
        return {} if lora is True else None if lora is False else lora


def lr_that_peaks_at(peak: float, scheduler: SchedulerSettings, steps: int | None) -> float:
    return peak * scheduler.warmup(steps) ** 0.5 if scheduler.type == "inverse_sqrt" else peak
