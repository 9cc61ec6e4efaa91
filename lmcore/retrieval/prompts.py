"""Items as a model's ids. Training, scoring and `lmcore embed` all make them here, so they agree."""

import functools
import math
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmcore.base.errors import InputError
from lmcore.chat.turns import simple_turns
from lmcore.retrieval.items import Item, Medium
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.vision.geometry import Shape
from lmcore.vision.layout import TURN_END, TURN_START, Layout
from lmcore.vision.settings import DEFAULT_INSTRUCTION, EncoderSettings

MAX_CHARS_PER_TOKEN = 64  # text beyond that could not fit, so it is not even tokenized
USER = "user\n"


class Prompt(NamedTuple):
    ids: np.ndarray
    media: tuple[Medium, ...]
    is_cut: bool  # whether the end of its text was left out


class _Frame(NamedTuple):
    """What stands around an item's text."""

    before: list[int]
    lead: str  # is tokenized together with the text, as it would be in one string
    after: list[int]


def as_sentence(instruction: str) -> str:
    """Return an instruction as Qwen3-VL-Embedding takes it, which is with a full stop unless it has a mark."""
    instruction = instruction.strip()
    has_mark = not instruction or unicodedata.category(instruction[-1]).startswith("P")
    return instruction if has_mark else f"{instruction}."


class Prompter:
    """A vision model gets a conversation, with the instruction as its system turn. Any other gets plain text."""

    def __init__(
        self, tokenizer: Tokenizer, max_length: int, end_ids: list[int], vision: EncoderSettings | None
    ) -> None:
        """`end_ids` follow a plain text, and `vision` is None for a model that reads only text."""
        self.tokenizer, self.max_length, self.end_ids = tokenizer, max_length, end_ids
        # The layout is to refuse no length, since text is cut here and pictures do not count.
        self.layout = (
            Layout(tokenizer, vision.model_copy(update={"max_length": math.inf})) if vision else None
        )
        self._frame = functools.lru_cache(maxsize=256)(self._make_frame)

    def encode(self, items: Sequence[Item[Medium]], instruction: str | None = None) -> list[Prompt]:
        bare = self._frame(instruction, ())
        room = self.max_length - len(bare.before) - len(bare.after)
        if room <= len(self.tokenizer.plain.encode(bare.lead, add_special_tokens=False)):
            raise InputError(
                f"The instruction and the model's prompt leave no room for text in {self.max_length:,} tokens. "
                "Shorten the instruction, or train with a higher train.seq_length."
            )
        frames = [self._frame(instruction, tuple(medium.shape for medium in item.media)) for item in items]
        most = room * MAX_CHARS_PER_TOKEN
        texts = [frame.lead + item.text[:most] for frame, item in zip(frames, items, strict=True)]
        encodings = self.tokenizer.plain.encode_batch_fast(texts, add_special_tokens=False)
        return [
            Prompt(
                # A tokenizer may drop every character of a text, and a model needs a token.
                np.array([*frame.before, *encoding.ids[:room], *frame.after] or [0], np.int64),
                item.media,
                len(encoding) > room or len(item.text) > most,
            )
            for item, frame, encoding in zip(items, frames, encodings, strict=True)
        ]

    def _make_frame(self, instruction: str | None, shapes: tuple[Shape, ...]) -> _Frame:
        if not self.layout:
            return _Frame(self.tokenizer.begin_ids, instruction or "", self.end_ids)
        own = self.layout.settings.instruction
        system = as_sentence(instruction or "") or (DEFAULT_INSTRUCTION if own is None else own)
        ids = self.layout.encode(simple_turns(len(shapes), None, None, system), shapes).ids
        end = np.flatnonzero(ids == self.layout.id[TURN_END])[-1]  # of the user's turn, where the text goes
        if shapes:
            return _Frame(ids[:end].tolist(), "", ids[end:].tolist())
        start = np.flatnonzero(ids[:end] == self.layout.id[TURN_START])[-1]
        return _Frame(ids[: start + 1].tolist(), USER, ids[end:].tolist())
