"""One text, picture or clip as Qwen3-VL inputs."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from PIL import Image

from lmcore.base.errors import InputError
from lmcore.base.settings import parse
from lmcore.chat.turns import Turn, simple_turns
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.vision.geometry import MediaError, Visual
from lmcore.vision.layout import PADS, TURN_END, Layout, max_clip_tokens, with_instruction
from lmcore.vision.pictures import load_picture
from lmcore.vision.settings import DEFAULT_INSTRUCTION, EncoderSettings
from lmcore.vision.tensors import PadIds, Sample
from lmcore.vision.videos import load_clip

Source = str | os.PathLike[str] | bytes


class VisionEncoder:
    """Turns a text, picture or clip into a sample. `settings` are keys of the recipe's `vision`."""

    def __init__(self, tokenizer: Tokenizer | str | os.PathLike[str], **settings: Any) -> None:
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
        self.settings = _parse_settings(settings)
        self._layout = Layout(self.tokenizer, self.settings)
        self.pads = pad_ids(self.tokenizer)

    def text(self, text: str, instruction: str | None = None) -> Sample:
        default = DEFAULT_INSTRUCTION if self.settings.instruction is None else self.settings.instruction
        return self._sample(simple_turns(0, text, None, default if instruction is None else instruction), [])

    def image(
        self,
        source: Source | Image.Image,
        prompt: str | None = None,
        answer: str | None = None,
        instruction: str | None = None,
    ) -> Sample:
        turns = with_instruction(simple_turns(1, prompt, answer, instruction), self.settings)
        if isinstance(source, Image.Image):
            return self._sample(turns, [load_picture(source, self.settings).visual])
        with _open_source(source) as file:
            return self._sample(turns, [load_picture(file, self.settings).visual])

    def video(
        self,
        source: Source,
        groups: int | None = None,
        prompt: str | None = None,
        answer: str | None = None,
        instruction: str | None = None,
    ) -> Sample:
        """Encode a clip. `groups` takes twice that many evenly spaced frames, in place of the settings' choice."""
        settings = self.settings
        if groups is not None:
            settings = _parse_settings(settings.for_encoder() | {"groups": groups})
        turns = with_instruction(simple_turns(1, prompt, answer, instruction), settings)
        with _open_source(source) as file:
            clip = load_clip(file, settings, max_clip_tokens(turns, ["video"], settings))
            return self._sample(turns, [clip.visual])

    def _sample(self, turns: list[Turn], visuals: list[Visual]) -> Sample:
        return Sample(self._layout.encode(turns, [visual.shape for visual in visuals]), visuals, self.pads)


def pad_ids(tokenizer: Tokenizer) -> PadIds:
    padding = tokenizer.token_id(TURN_END) if tokenizer.end_of_text is None else tokenizer.end_of_text
    return PadIds(tokenizer.token_id(PADS["image"]), tokenizer.token_id(PADS["video"]), padding)


def _parse_settings(settings: dict[str, Any]) -> EncoderSettings:
    return parse(EncoderSettings, settings, "The vision settings are wrong")


@contextmanager
def _open_source(source: Source) -> Iterator[IO[bytes]]:
    name = "The given bytes" if isinstance(source, bytes) else source
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            yield file
    except MediaError as error:
        raise MediaError(f"{name}: {error}.") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
