"""The recipe's `model`, `optimizer`, `scheduler` and `train`. Importing this does not load torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from lmcore.settings import OneOrMany, PathOrHubName, Settings, one_of

OPTIMIZERS = ("adam", "adamw", "adafactor", "muon")
SCHEDULERS = ("cosine_with_warmup", "linear", "inverse_sqrt", "wsd")
DEFAULT_PEAK_LR = 3e-4
FINE_TUNING_PEAK_LR = 1e-5
DEFAULT_WARMUP_STEPS = 4000
Beta = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Settings):
    """A transformers model type or a saved model; every other key goes to its config."""

    model_config = ConfigDict(extra="allow")

    type: str = "qwen3"
    path: PathOrHubName | None = None

    @property
    def config_keys(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _type_or_path(self) -> Self:
        if {"type", "path"} <= self.model_fields_set:
            raise ValueError("give type (a new model) or path (a saved one), not both")
        return self


class OptimizerSettings(Settings):
    type: Annotated[str, one_of("optimizer type", OPTIMIZERS)] = "adamw"
    lr: float | None = Field(None, gt=0)
    embedding_lr: float | None = Field(None, gt=0)
    weight_decay: float = Field(0.01, ge=0)
    betas: tuple[Beta, Beta] = (0.9, 0.98)
    eps: float = Field(1e-8, gt=0)


class SchedulerSettings(Settings):
    type: Annotated[str, one_of("scheduler type", SCHEDULERS)] = "cosine_with_warmup"
    warmup_steps: int | None = Field(None, ge=0)
    decay_steps: int | None = Field(None, ge=1)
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
    rank: int = Field(16, ge=1)
    alpha: int | None = Field(None, ge=1)
    dropout: float = Field(0, ge=0, lt=1)
    modules: Annotated[tuple[str, ...], OneOrMany] = ()


class TrainSettings(Settings):
    steps: int = Field(1000, ge=1)
    epochs: float | None = Field(None, gt=0)
    seq_length: int = Field(256, ge=2)
    batch_size: int = Field(16, ge=1)
    seed: int = Field(0, ge=0, lt=2**63)
    max_grad_norm: float = Field(1.0, ge=0)
    eval_every: int = Field(250, ge=1)
    eval_tokens: int = Field(131_072, ge=1)
    device: str = "auto"
    checkpoint_every: int = Field(500, ge=1)
    keep_checkpoints: int = Field(2, ge=1)
    init_from: Literal["latest"] | None = None
    isolate_documents: bool = True
    lora: LoraSettings | None = None
    freeze: Annotated[tuple[str, ...], OneOrMany] = ()
    gradient_checkpointing: bool = False
    micro_batch_size: int | None = Field(None, ge=1)
    processes: int = Field(1, ge=1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool | None = None
    tensorboard: bool = False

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
