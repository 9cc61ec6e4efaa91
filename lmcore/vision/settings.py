"""The recipe's `vision`."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from lmcore.base.settings import RecipePath, Settings, one_of
from lmcore.chat.turns import COLUMNS
from lmcore.sources.settings import FileSettings

VISION = "vision"  # the name that its samples have as a source
TOKEN_SIDE = 32  # pixels
MAX_SIDE = 1 << 14
DEFAULT_INSTRUCTION = "Represent the user's input."


class EncoderSettings(Settings):
    max_pixels: int = Field(768 * 768, ge=TOKEN_SIDE**2, le=MAX_SIDE**2)
    size: int | None = Field(None, ge=TOKEN_SIDE, le=MAX_SIDE, multiple_of=TOKEN_SIDE)
    fps: float = Field(2, gt=0, le=1000)
    groups: int | None = Field(None, le=1 << 16)
    timestamps: bool = True
    max_length: int = Field(8192, ge=1, le=1 << 24)
    instruction: str | None = None
    append_end_of_text: bool = False
    for_embedding: ClassVar[bool] = False  # whether Qwen3-VL-Embedding's limits apply, in place of Qwen3-VL's

    @model_validator(mode="after")
    def _at_least_one_group(self) -> Self:
        if self.groups is not None and self.groups < 1:
            raise ValueError(f"a video needs at least 1 group of two frames, but groups is {self.groups}")
        return self

    def for_encoder(self) -> dict[str, object]:
        return self.model_dump(include=set(EncoderSettings.model_fields))


class VisionSettings(FileSettings, EncoderSettings):
    root: RecipePath | None = None
    columns: dict[Annotated[str, one_of("column", COLUMNS)], str] = Field(default_factory=dict)
    weight: float | None = Field(None, gt=0, lt=1)
    filters: bool = False  # rules that were chosen for documents would drop most captions
    split: ClassVar[None] = None  # unlike a text source, it cannot be pinned to one split
