"""Which samples a run's steps train on. Importing this does not load torch."""

from fractions import Fraction

from lmcore.base.errors import InputError, quoted_names
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.mixture import source_shares, vision_share
from lmcore.dataset.samples import SampleReader
from lmcore.runs.settings import MAX_STEPS, TrainSettings


class Order:
    """Samples are numbered from the start of the run. Vision samples and windows of text are interleaved."""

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
        has_text = source_shares(manifest) or not manifest.vision
        self.text = dataset.windows("train", settings.seq_length, settings.seed) if has_text else None
        self.per_epoch = len(self.samples) + (self.text.per_epoch if self.text else 0)
        if not self.per_epoch:
            raise InputError("Every sample with an answer is held out. Lower split.validation.")
        self._vision_fraction = Fraction(len(self.samples), self.per_epoch)  # of the run's samples
        weighted = any(
            entry and entry.weight is not None for entry in (*manifest.sources.values(), manifest.vision)
        )
        if weighted and self.text and (share := vision_share(manifest)):
            files = manifest.sample_files("train")
            tokens_per_sample = sum(file.tokens for file in files) / sum(file.rows for file in files)
            samples, windows = share / tokens_per_sample, (1 - share) / settings.seq_length
            self._vision_fraction = Fraction(samples / (samples + windows))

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

    def deal(self, first: int, count: int) -> tuple[range, range]:
        """Return the numbers of the vision samples and of the text windows among these samples of the run."""
        start, end = (int(number * self._vision_fraction) for number in (first, first + count))
        return range(start, end), range(first - start, first + count - end)

    def epochs_by_source(self) -> dict[str, float]:
        samples, windows = self.deal(0, self.steps * self.settings.batch_size)
        tokens = len(windows) * self.settings.seq_length
        shares = self.text.shares if self.text else {}
        epochs = {
            name: tokens * share / self.manifest.token_count("train", name) for name, share in shares.items()
        }
        if len(self.samples):
            epochs["vision"] = len(samples) / len(self.samples)
        return epochs
