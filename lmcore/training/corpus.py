"""The size of a dataset, as the rules for `model.size` see it. Importing this does not load torch."""

from typing import NamedTuple, Self

from lmcore.dataset.manifest import Manifest, TokenFile
from lmcore.runs.settings import TrainSettings


class Corpus(NamedTuple):
    """The counts are of the training split, but for the last."""

    vocab_size: int
    text_tokens: int
    samples: int = 0  # chats, pairs and vision samples, which are not cut into windows
    sample_tokens: int = 0
    validation_tokens: int = 0

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        files = [file for _, entry, files in manifest.by_source() if entry.weight != 0 for file in files]
        text = [file for file in files if file.split == "train" and isinstance(file, TokenFile)]
        others = [file for file in files if file.split == "train" and not isinstance(file, TokenFile)]
        return cls(
            manifest.vocabulary.size,
            sum(file.tokens for file in text),
            sum(file.rows for file in others),
            sum(file.tokens for file in others),
            sum(file.tokens for file in manifest.shards("validation")),
        )

    @property
    def tokens(self) -> int:
        return max(1, self.text_tokens + self.sample_tokens)

    def tokens_per_sample(self, seq_length: int) -> float:
        samples = self.text_tokens / seq_length + self.samples
        return self.tokens / samples if samples else seq_length

    def tokens_per_step(self, train: TrainSettings) -> float:
        return train.batch_size * self.tokens_per_sample(train.seq_length)
