"""An item is what gets one vector: a text, pictures, clips, or a mixture of them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import xxhash

from lmcore.documents.parts import SPACES
from lmcore.vision.geometry import Shape, Visual

M = TypeVar("M")  # how a picture or clip is held: as a row gives it, as an index, or as a Medium
N = TypeVar("N")
SHOWN_CHARS = 300


class Medium(NamedTuple):
    """A decoded picture or clip. Its pixels are fetched only for a forward pass, so a large batch holds few."""

    shape: Shape
    hash: int  # of its pixels
    load: Callable[[], Visual]


class Item(NamedTuple, Generic[M]):
    text: str
    media: tuple[M, ...] = ()  # clips, and then pictures

    def with_media(self, convert: Callable[[M], N]) -> "Item[N]":
        return Item(self.text, tuple(map(convert, self.media)))


class Pair(NamedTuple, Generic[M]):
    query: Item[M]
    positive: Item[M]
    negatives: tuple[Item[M], ...] = ()

    @property
    def items(self) -> tuple[Item[M], ...]:
        return self.query, self.positive, *self.negatives

    @property
    def documents(self) -> tuple[Item[M], ...]:
        return self.positive, *self.negatives

    def converted(self, convert: Callable[[Item[M]], Item[N]]) -> "Pair[N]":
        query, positive, *negatives = map(convert, self.items)
        return Pair(query, positive, tuple(negatives))


def media_of(items: Iterable[Item[M]]) -> Iterator[M]:
    return (medium for item in items for medium in item.media)


def key_of(item: Item[Medium]) -> int:
    """Return a hash that equal items share, whatever their files are called. It fits in an int64."""
    content = item.text.strip(SPACES).replace("\r\n", "\n") + "".join(
        f"\0{medium.hash}" for medium in item.media
    )
    return xxhash.xxh3_64_intdigest(content.encode()) >> 1


def describe(item: Item[Medium]) -> str:
    """Return an item's first words, after a mark such as [image 64x64] for each picture and clip."""
    marks = [f"[{shape.kind} {shape.width}x{shape.height}]" for shape, _, _ in item.media]
    return " ".join([*marks, item.text[:SHOWN_CHARS]]).strip()
