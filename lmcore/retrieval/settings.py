"""The recipe's `embedding`, and what a model keeps of it."""

from typing import Annotated, ClassVar

from pydantic import Field

from lmcore.base.settings import OneOrMany, Settings
from lmcore.vision.settings import DEFAULT_INSTRUCTION, MAX_SIDE, TOKEN_SIDE, EncoderSettings

PIXEL_KEYS = {"max_pixels", "size", "fps"}  # these shape the dataset, and the other keys shape a run
MAX_LENGTH = 8192  # tokens, for a model that was not trained here and takes more


class EmbeddingEncoderSettings(EncoderSettings):
    for_embedding: ClassVar[bool] = True


class EmbeddingSettings(Settings):
    """The defaults for pictures and clips are those of Qwen3-VL-Embedding."""

    instruction: str | None = None  # for queries
    dimensions: Annotated[tuple[Annotated[int, Field(ge=1)], ...], OneOrMany] = ()  # Matryoshka sizes
    temperature: float = Field(0.05, gt=0, le=100)
    max_pixels: int = Field(1800 * TOKEN_SIDE**2, ge=TOKEN_SIDE**2, le=MAX_SIDE**2)
    size: int | None = Field(None, ge=TOKEN_SIDE, le=MAX_SIDE, multiple_of=TOKEN_SIDE)
    fps: float = Field(1, gt=0, le=1000)

    @property
    def encoder(self) -> EncoderSettings:
        """Return the settings that lay out a vision model's inputs. They refuse no clip for its length."""
        return EmbeddingEncoderSettings(
            **self.model_dump(include=PIXEL_KEYS),
            instruction=DEFAULT_INSTRUCTION,
            append_end_of_text=True,
            max_length=1 << 24,
        )


class Conventions(EmbeddingSettings):
    """How a model's inputs are made. One that was trained on pairs has these in its config.json."""

    max_length: int = MAX_LENGTH  # of an input's tokens, not counting its pictures and clips
