"""The recipe's `tokenizer`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from lmcore.base.settings import PathOrHubName, RecipePath, Settings, one_of

END_OF_TEXT = "<|endoftext|>"
# Every vocabulary built here has these, in Qwen3-VL's order, so that any of them can serve a vision model.
RESERVED_TOKENS = (
    END_OF_TEXT,
    "<|im_start|>",
    "<|im_end|>",
    "<|object_ref_start|>",
    "<|object_ref_end|>",
    "<|box_start|>",
    "<|box_end|>",
    "<|quad_start|>",
    "<|quad_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
MIN_VOCAB_SIZE = 256 + len(RESERVED_TOKENS)
MAX_VOCAB_SIZE = 1 << 22
DEFAULT_BPE_SIZE = 32768
Engine = Literal["auto", "reference"]


class TokenizerSettings(Settings):
    type: Annotated[str, one_of("tokenizer type", ("bpe", "char", "pretrained"))] = "bpe"
    path: PathOrHubName | None = None
    vocab_size: int | None = Field(None, ge=MIN_VOCAB_SIZE, le=MAX_VOCAB_SIZE)
    sample_bytes: int = Field(64 << 20, ge=1024, le=1 << 40)
    seed: int = Field(0, ge=0)
    end_of_text: str | None = None
    chat_template: RecipePath | None = None
    keep: bool = False
    engine: Engine = "auto"

    @model_validator(mode="after")
    def _check_keys_for_type(self) -> Self:
        if self.type == "pretrained" and not self.path:
            raise ValueError("type: pretrained needs path, a tokenizer's folder or hub name")
        if self.type == "bpe" and self.path:
            raise ValueError("path needs type: pretrained, or type: char for a vocab.txt")
        if self.path and self.vocab_size:
            raise ValueError("vocab_size cannot change the vocabulary that path names; remove one of them")
        if self.end_of_text and self.type != "pretrained":
            raise ValueError(f"end_of_text is for type: pretrained; one built here uses {END_OF_TEXT}")
        return self
