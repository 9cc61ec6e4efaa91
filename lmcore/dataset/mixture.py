"""Mixing sources by weight, so that window N comes from a known source and place without any replay."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from lmcore.base.errors import InputError
from lmcore.dataset.manifest import Manifest, SourceEntry, TokenFile
from lmcore.dataset.windows import Windows, WindowStream
from lmcore.sources.settings import Split
from lmcore.storage.store import Store


def source_shares(manifest: Manifest, split: Split = "train") -> dict[str, float]:
    """Return each text source's share of the text's tokens."""
    shares, _ = _shares(manifest, split)
    shares = {name: share for name, share in shares.items() if name not in manifest.chat_sources}
    total = sum(shares.values())
    return {name: share / total for name, share in shares.items() if share}


def vision_share(manifest: Manifest) -> float:
    """Return the vision samples' share of all training tokens."""
    shares, vision = _shares(manifest, "train")
    return vision / (vision + sum(shares.values())) if vision else 0


def chat_shares(manifest: Manifest) -> dict[str, float]:
    """Return each chat source's share of all training tokens."""
    shares, vision = _shares(manifest, "train")
    total = vision + sum(shares.values())
    return {name: shares[name] / total for name in manifest.chat_sources if shares.get(name)}


def _shares(manifest: Manifest, split: Split) -> tuple[dict[str, float], float]:
    """Return the shares of the text and chat sources, and of vision. Those with no weight divide the rest by size."""
    # Vision goes by None here, since in release 0.1.0 a text source could have its name.
    entries: dict[str | None, SourceEntry | None] = {None: manifest.vision}
    entries.update(manifest.sources.items())
    sizes: dict[str | None, float] = {
        None: sum(file.tokens * file.answered / file.rows for file in manifest.sample_files(split))
    }
    sizes |= {name: manifest.token_count(split, name) for name in manifest.sources}
    sizes |= {
        name: sum(file.tokens for file in manifest.chat_files(split, name)) for name in manifest.chat_sources
    }
    if manifest.pairs:  # whose weights are shares of the pairs
        sizes |= {
            name: sum(file.rows for file in manifest.pair_files(split, name)) for name in manifest.sources
        }
    weights = {
        name: entry.weight if split == "train" else None
        for name, entry in entries.items()
        if entry and sizes[name]
    }
    rest = max(0, round(1 - sum(weight or 0 for weight in weights.values()), 12))
    # The text's whole numbers are added first. Rounding decides the order of training, which must not change.
    unweighted_size = sum(sizes[name] for name in reversed(weights) if weights[name] is None)
    shares = {
        name: rest * sizes[name] / unweighted_size if weight is None else weight
        for name, weight in weights.items()
    }
    return {name: share for name, share in shares.items() if name is not None}, shares.get(None, 0)


class Mixture:
    """The windows of one split. Only training follows the sources' weights."""

    def __init__(
        self, store: Store, manifest: Manifest, split: Split, seq_length: int, seed: int | None
    ) -> None:
        self.shares = source_shares(manifest, split)
        if manifest.vision and not manifest.tokens:
            raise InputError("This dataset has only vision samples, which `vision_batches` gives.")
        if manifest.chats and not manifest.tokens:
            raise InputError("This dataset has only chat samples, which `examples` gives.")
        if manifest.pairs:
            raise InputError("This dataset has only pairs. Read the Parquet files in its folder pairs/.")
        if not self.shares:
            way_out = "Lower" if split == "train" else "Raise"
            raise InputError(
                f"The dataset has no {split} tokens. {way_out} split.validation, or set `split.by: tail`."
            )
        groups = [(manifest.token_files(split), 1.0)]
        if split == "train" and any(source.weight is not None for source in manifest.sources.values()):
            groups = [(manifest.token_files(split, name), share) for name, share in self.shares.items()]
        self.streams = [WindowStream(store, files, seq_length, seed) for files, _ in groups]
        self.tokens = sum(stream.tokens for stream in self.streams)
        self.per_epoch = max(1, self.tokens // seq_length)
        # Each stream takes its part of the windows that those before it left.
        shares = [Fraction(share) for _, share in groups]
        self._parts = [share / sum(shares[index:]) for index, share in enumerate(shares)]

    def take(self, first: int, count: int) -> Windows:
        if len(self.streams) == 1:
            return self.streams[0].take(first, count)
        taken = [(rows, stream.take(start, len(rows))) for stream, start, rows in self._deal(first, count)]
        order = np.argsort([row for rows, _ in taken for row in rows])
        columns = zip(*(windows for _, windows in taken), strict=True)
        return Windows(*(np.concatenate(column)[order] for column in columns))

    def pieces_of(self, window: int) -> list[tuple[TokenFile, int, int, int]]:
        stream, start, _ = next(dealt for dealt in self._deal(window, 1) if dealt[2])
        return stream.pieces_of(start)

    def _deal(self, first: int, count: int) -> Iterator[tuple[WindowStream, int, list[int]]]:
        """Yield each stream, the number of its next window, and the rows of the batch that it fills."""
        rows = list(range(count))
        for stream, part in zip(self.streams, self._parts, strict=True):
            dealt = [(first + n) * part.numerator // part.denominator for n in range(len(rows) + 1)]
            yield stream, dealt[0], [row for n, row in enumerate(rows) if dealt[n + 1] > dealt[n]]
            rows = [row for n, row in enumerate(rows) if dealt[n + 1] == dealt[n]]
            first -= dealt[0]


@dataclass(frozen=True)
class Epochs:
    """A number of passes over a split, cut into batches."""

    per_epoch: int
    batch_size: int
    epochs: int

    def __post_init__(self) -> None:
        if self.batch_size < 1 or self.epochs < 1:
            raise InputError(
                f"batch_size and epochs should be 1 or more, but are {self.batch_size} and {self.epochs}."
            )

    def __len__(self) -> int:
        return -(-self.per_epoch * self.epochs // self.batch_size)

    def batches(self, start: int = 0, stride: int = 1) -> Iterator[tuple[int, int]]:
        """Yield each batch's first sample and size. The last batch may be smaller."""
        total = self.per_epoch * self.epochs
        for first in range(start * self.batch_size, total, stride * self.batch_size):
            yield first, min(self.batch_size, total - first)
