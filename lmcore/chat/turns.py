"""A conversation is a list of turns. Pictures and clips are parts of a turn."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

IGNORED = -100

COLUMNS = ("image", "video", "prompt", "text", "instruction", "messages")

Kind = Literal["image", "video"]


class Turn(NamedTuple):
    role: str
    content: list[str | int]  # text, or the number of one of the sample's pictures and clips
    trained: bool = True  # false for an answer that is only context


def simple_turns(media: int, prompt: str | None, answer: str | None, instruction: str | None) -> list[Turn]:
    turns = [Turn("system", [instruction])] if instruction else []
    turns.append(Turn("user", [*range(media), *([prompt] if prompt else [])]))
    return [*turns, Turn("assistant", [answer])] if answer else turns


def texts_of(turns: Sequence[Turn]) -> Iterator[str]:
    return (piece for turn in turns for piece in turn.content if isinstance(piece, str))
