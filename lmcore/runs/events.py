"""What a run reports while it trains and is scored. Worker processes print these as lines of JSON."""

import json
from collections.abc import Callable
from typing import Literal

from pydantic import Field

from lmcore.storage.store import Stored


class SourceScore(Stored):
    loss: float
    bits_per_byte: float | None


class StepMetrics(Stored):
    """A line of metrics.jsonl."""

    step: int
    loss: float
    lr: float
    grad_norm: float
    tokens_per_second: int
    utilization: float | None = Field(None, exclude_if=lambda share: share is None)  # of the GPUs' peak
    validation_loss: float | None = None
    validation: dict[str, SourceScore] | None = None  # by source; None if this step did not validate


class StartEvent(Stored):
    event: Literal["start"] = "start"
    id: str
    device: str
    resumed_from: int | None
    steps: int
    parameters: int
    peak_lr: float
    epochs: dict[str, float]


class StepEvent(StepMetrics):
    event: Literal["step"] = "step"


class ScoringEvent(Stored):
    event: Literal["scoring"] = "scoring"
    model: str  # in words
    done: int  # bytes
    total: int


class NoteEvent(Stored):
    event: Literal["note"] = "note"
    text: str


class ErrorEvent(Stored):
    """How a worker failed. The process that started it raises this again, so no listener sees it."""

    event: Literal["error"] = "error"
    text: str
    status: int
    errno: int | None = None


Event = StartEvent | StepEvent | ScoringEvent | NoteEvent
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    pass


def json_line(record: Event | ErrorEvent | StepMetrics) -> bytes:
    """Return a record as a line of JSON, without the optional fields that do not apply to it."""
    fields = record.model_dump(include={"event"}) | record.model_dump()  # with `event` first
    if isinstance(record, StepMetrics) and record.validation is None:
        del fields["validation"], fields["validation_loss"]
    if isinstance(record, ErrorEvent) and record.errno is None:
        del fields["errno"]
    return f"{json.dumps(fields)}\n".encode()
