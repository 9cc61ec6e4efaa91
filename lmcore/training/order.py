"""Which samples a run's steps train on. Importing this does not load torch."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from lmcore.base.errors import InputError, quoted_names
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.mixture import chat_shares, source_shares, vision_share
from lmcore.dataset.pairs import PairReader, StoredPair
from lmcore.dataset.samples import SampleReader
from lmcore.runs.settings import MAX_STEPS, TrainSettings


class Dealt(NamedTuple):
    """The numbers of the samples of each kind in a stretch of a run."""

    vision: range
    windows: range
    chats: dict[str, range]  # by source


class Order:
    """Samples are numbered from the start of the run. Chats, vision samples and windows of text are interleaved."""

    def __init__(self, dataset: Dataset, settings: TrainSettings) -> None:
        manifest = dataset.manifest
        if manifest.vision and not any(file.answered for file in manifest.samples):
            columns = ""
            if manifest.vision.columns:
                columns = f" Columns found: {quoted_names(manifest.vision.columns)}."
            raise InputError(
                f"No vision sample has an answer to train on.{columns} Name the column of answers, as in "
                "vision.columns: {text: answer}, or put a caption in a .txt file beside each picture. "
                "To get their vectors instead, use `lmcore embed`."
            )
        self.manifest = manifest
        self.settings = settings
        self.samples = SampleReader(dataset.store, manifest, "train", settings.seed, answered_only=True)
        shares = chat_shares(manifest)
        self.chats = {
            name: SampleReader(dataset.store, manifest, "train", settings.seed, source=name)
            for name in shares
        }
        has_text = source_shares(manifest) or not (manifest.vision or manifest.chats)
        self.text = dataset.windows("train", settings.seq_length, settings.seed) if has_text else None
        others = len(self.samples) + (self.text.per_epoch if self.text else 0)
        self.per_epoch = others + sum(map(len, self.chats.values()))
        if not self.per_epoch:
            raise InputError("Every sample with an answer is held out. Lower split.validation.")
        # How often each kind of sample comes, in proportion.
        vision: float = len(self.samples)
        windows: float = others - vision
        chats: dict[str, float] = {name: len(reader) for name, reader in self.chats.items()}
        self._vision_fraction = Fraction(len(self.samples), others or 1)  # of the samples that are not chats
        if any(entry.weight is not None for _, entry, _ in manifest.by_source()):
            chats = {name: shares[name] / _mean_tokens(reader) for name, reader in self.chats.items()}
            share = vision_share(manifest)
            vision = share / _mean_tokens(self.samples) if share else 0
            windows = (1 - share - sum(shares.values())) / settings.seq_length if self.text else 0
            if self.text and share:
                self._vision_fraction = Fraction(vision / (vision + windows))
        self._chat_parts = _parts_of(list(chats.values()), vision + windows)

    @property
    def steps(self) -> int:
        return _count_steps(self.settings, self.per_epoch)

    def deal(self, first: int, count: int) -> Dealt:
        """Return what these samples of the run are."""
        *chats, vision, windows = _deal([*self._chat_parts, self._vision_fraction, Fraction(1)], first, count)
        return Dealt(vision, windows, dict(zip(self.chats, chats, strict=True)))

    def epochs_by_source(self) -> dict[str, float]:
        samples, windows, chats = self.deal(0, self.steps * self.settings.batch_size)
        tokens = len(windows) * self.settings.seq_length
        shares = self.text.shares if self.text else {}
        epochs = {
            name: tokens * share / self.manifest.token_count("train", name) for name, share in shares.items()
        }
        epochs |= {name: len(numbers) / len(self.chats[name]) for name, numbers in chats.items()}
        if len(self.samples):
            epochs["vision"] = len(samples) / len(self.samples)
        return epochs


class PairOrder:
    """Pairs are numbered from the start of the run. A source's weight is its share of them."""

    def __init__(self, dataset: Dataset, settings: TrainSettings) -> None:
        shares = source_shares(dataset.manifest)
        if not shares:
            raise InputError("Every pair is held out. Lower split.validation, or add a source that trains.")
        self.readers = {
            name: PairReader(dataset.store, dataset.manifest, "train", settings.seed, name) for name in shares
        }
        self.steps = _count_steps(settings, sum(map(len, self.readers.values())))
        self._samples = self.steps * settings.batch_size
        self._parts = _parts_of(list(shares.values()))

    def take(self, first: int, count: int) -> Iterator[tuple[str, StoredPair]]:
        """Yield these pairs of the run, each with its source."""
        for (name, reader), numbers in zip(
            self.readers.items(), _deal(self._parts, first, count), strict=True
        ):
            yield from ((name, reader.pair(number)) for number in numbers)

    def epochs_by_source(self) -> dict[str, float]:
        dealt = zip(self.readers.items(), _deal(self._parts, 0, self._samples), strict=True)
        return {name: len(numbers) / len(reader) for (name, reader), numbers in dealt}


def _count_steps(settings: TrainSettings, per_epoch: int) -> int:
    if not (epochs := settings.epochs):
        return settings.steps
    steps = max(1, round(epochs * per_epoch / settings.batch_size))
    if steps > MAX_STEPS:
        raise InputError(f"train.epochs is {epochs:g}, which is {steps:,} steps. The most is {MAX_STEPS:,}.")
    return steps


def _parts_of(rates: Sequence[float], rest: float = 0) -> list[Fraction]:
    """Return the part that each stream takes of the samples that those before it left. `rest` is the others' rate."""
    exact = [*map(Fraction, rates), Fraction(rest)]
    return [exact[index] / sum(exact[index:]) for index in range(len(rates))]


def _deal(parts: Sequence[Fraction], first: int, count: int) -> list[range]:
    """Return the numbers of the samples that each stream gives to a stretch of a run."""
    dealt, end = [], first + count
    for part in parts:
        dealt.append(range(int(first * part), int(end * part)))
        first, end = first - dealt[-1].start, end - dealt[-1].stop
    return dealt


def _mean_tokens(reader: SampleReader) -> float:
    return sum(file.tokens for file in reader.files) / sum(file.rows for file in reader.files)
