"""A conversation is a list of turns. Pictures and clips are parts of a turn."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

IGNORED = -100  # the label of a token that gets no loss, as in torch's cross_entropy

# What a table's columns can hold. The recipe's vision.columns maps these to the table's own names.
COLUMNS = ("image", "video", "prompt", "text", "instruction", "messages")

Kind = Literal["image", "video"]


class Turn(NamedTuple):
    role: str
    content: list[str | int]  # text, or the index of one of the sample's pictures and clips
    trained: bool = True  # false for an answer that is only context


def simple_turns(
    num_media: int, prompt: str | None, answer: str | None, instruction: str | None
) -> list[Turn]:
    """Return one exchange, in which the user shows all of the media and then gives the prompt."""
    content: list[str | int] = list(range(num_media))
    if prompt:
        content.append(prompt)
    turns = [Turn("system", [instruction])] if instruction else []
    turns.append(Turn("user", content))
    if answer:
        turns.append(Turn("assistant", [answer]))
    return turns


def texts_of(turns: Sequence[Turn]) -> Iterator[str]:
    return (piece for turn in turns for piece in turn.content if isinstance(piece, str))
