"""Which samples a run's steps train on. Importing this does not load torch."""

from fractions import Fraction
from typing import NamedTuple

from lmcore.base.errors import InputError, quoted_names
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.mixture import chat_shares, source_shares, vision_share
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
                "vision.columns: {text: answer}, or put a caption in a .txt file beside each picture."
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
        # Each chat source takes its part of the samples that those before it left.
        rates = [*map(Fraction, chats.values()), Fraction(vision + windows)]
        self._chat_parts = [rates[index] / sum(rates[index:]) for index in range(len(chats))]

    @property
    def steps(self) -> int:
        if not (epochs := self.settings.epochs):
            return self.settings.steps
        steps = max(1, round(epochs * self.per_epoch / self.settings.batch_size))
        if steps > MAX_STEPS:
            raise InputError(
                f"train.epochs is {epochs:g}, which is {steps:,} steps. The most is {MAX_STEPS:,}."
            )
        return steps

    def deal(self, first: int, count: int) -> Dealt:
        """Return what these samples of the run are."""
        chats, end = {}, first + count
        for name, part in zip(self.chats, self._chat_parts, strict=True):
            chats[name] = range(int(first * part), int(end * part))
            first, end = first - chats[name].start, end - chats[name].stop
        vision = range(int(first * self._vision_fraction), int(end * self._vision_fraction))
        return Dealt(vision, range(first - vision.start, end - vision.stop), chats)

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


def _mean_tokens(reader: SampleReader) -> float:
    return sum(file.tokens for file in reader.files) / sum(file.rows for file in reader.files)
