"""A conversation as Qwen3-VL's ids. Its text can never become a control token."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmcore.base.errors import InputError
from lmcore.chat.turns import Turn, texts_of
from lmcore.tokenizer.settings import END_OF_TEXT
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.vision.geometry import Shape, timestamp
from lmcore.vision.settings import DEFAULT_INSTRUCTION, TOKEN_SIDE, EncoderSettings

PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}  # the model puts pixels in their place
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"
CONTROL_TOKENS = (*PADS.values(), VISION_START, VISION_END, TURN_START, TURN_END)
TURN_OVERHEAD = 16  # the most tokens that a turn's marks and role take
MIN_TEXT_TOKENS = 512  # reserved beside any clip, so that editing a short caption does not change its frames


class Encoded(NamedTuple):
    ids: np.ndarray
    is_answer: np.ndarray  # true for what the assistant says, through its <|im_end|>


class TooLongError(InputError):
    """A sample has more tokens than max_length. It is never truncated, since that could cut a picture."""


def with_instruction(turns: list[Turn], settings: EncoderSettings) -> list[Turn]:
    """Add a system turn if there is none. The default instruction is only for a sample with no prompt."""
    instruction = settings.instruction
    if instruction is None and not list(texts_of([turn for turn in turns if turn.role == "user"])):
        instruction = DEFAULT_INSTRUCTION
    return [Turn("system", [instruction]), *turns] if instruction and turns[0].role != "system" else turns


def max_picture_pixels(settings: EncoderSettings) -> int:
    return settings.size**2 if settings.size else settings.max_pixels


def max_clip_tokens(turns: Sequence[Turn], kinds: Sequence[str], settings: EncoderSettings) -> int:
    """Return the tokens that each clip may take. Text counts as a token a byte, so no tokenizer is needed."""
    text = sum(len(piece.encode()) for piece in texts_of(turns)) + TURN_OVERHEAD * (len(turns) + 1)
    text = max(text, min(MIN_TEXT_TOKENS, settings.max_length // 4))
    pictures = kinds.count("image") * max_picture_pixels(settings) // TOKEN_SIDE**2
    max_tokens = max(settings.max_length - text - pictures - 2 * len(kinds), settings.max_length // 16)
    return max_tokens // max(1, kinds.count("video"))


class Layout:
    def __init__(self, tokenizer: Tokenizer, settings: EncoderSettings) -> None:
        needed = [*CONTROL_TOKENS, *([END_OF_TEXT] if settings.append_end_of_text else [])]
        if missing := [token for token in needed if tokenizer.backend.token_to_id(token) is None]:
            raise InputError(
                f"The tokenizer has no {', '.join(missing)}, which Qwen3-VL inputs need. Use a Qwen3-VL "
                "tokenizer, or a vocabulary built here (type bpe or char)."
            )
        self.tokenizer, self.settings = tokenizer, settings
        self.id = {token: tokenizer.token_id(token) for token in needed}

    def encode(self, turns: Sequence[Turn], shapes: Sequence[Shape]) -> Encoded:
        """Return a conversation's ids. One that ends on the user's turn gets the start of the assistant's."""
        ids: list[int] = []
        answers = []
        for role, content, trained in turns:
            start = len(ids) + 1
            pieces = self._content(content, shapes)
            ids += self._ids([self.id[TURN_START], f"{role}\n", *pieces, self.id[TURN_END]])
            if role == "assistant" and trained:
                # The answer's first token may have merged with the line break before it.
                header = self._ids([f"{role}\n"])
                skip = next((n for n, id in enumerate(header) if ids[start + n] != id), len(header))
                answers.append(slice(start + skip, len(ids)))
            ids += self._ids(["\n"])
        if turns[-1].role != "assistant":
            ids += self._ids([self.id[TURN_START], "assistant\n"])
        if self.settings.append_end_of_text:
            ids.append(self.id[END_OF_TEXT])
        if len(ids) > self.settings.max_length:
            pads = sum(shape.tokens for shape in shapes)
            raise TooLongError(
                f"the sample has {len(ids)} tokens ({pads} for pictures), but max_length is "
                f"{self.settings.max_length}. Raise max_length, or lower max_pixels, size or groups"
            )
        is_answer = np.zeros(len(ids), bool)
        for answer in answers:
            is_answer[answer] = True
        return Encoded(np.array(ids, np.int64), is_answer)

    def _content(self, content: Sequence[str | int], shapes: Sequence[Shape]) -> Iterator[str | int]:
        """Yield a turn's text, and the ids of the control tokens that stand for its media."""
        for piece in content:
            if isinstance(piece, str):
                yield piece
                continue
            shape = shapes[piece]
            start, pad, end = self.id[VISION_START], self.id[PADS[shape.kind]], self.id[VISION_END]
            if shape.kind == "video" and self.settings.timestamps:
                for seconds in shape.times:
                    yield timestamp(seconds)
                    yield from (start, *[pad] * shape.tokens_per_group, end)
            else:
                yield from (start, *[pad] * shape.tokens, end)

    def _ids(self, pieces: Sequence[str | int]) -> list[int]:
        """Encode the texts among `pieces`. Neighbours are joined first, as in transformers' single string."""
        ids: list[int] = []
        text = ""
        for piece in pieces:
            if isinstance(piece, str):
                text += piece
                continue
            ids += [*self._text(text), piece]
            text = ""
        return ids + self._text(text)

    def _text(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, parse_special=False) if text else []
