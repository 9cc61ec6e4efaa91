"""Batches for contrastive training: a step's pairs, with each different query and document once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lmcore.dataset.dataset import Dataset
from lmcore.dataset.pairs import sample_of_pairs
from lmcore.retrieval.items import Medium, Pair, key_of
from lmcore.retrieval.prompts import Prompt, Prompter
from lmcore.runs.settings import TrainSettings
from lmcore.training.order import PairOrder


class PairBatch(NamedTuple):
    """All of one process's part of a step. The objective cuts it into forward passes."""

    prompts: list[Prompt]  # of the queries, and then of the documents
    query_keys: torch.Tensor
    document_keys: torch.Tensor
    pairs: torch.Tensor  # (pairs, 2): the keys of each one's query and positive

    def to(self, device: torch.device) -> "PairBatch":
        return self  # a pass moves only its own inputs, so that the device never holds a whole step's pixels

    def count_targets(self) -> int:
        return len(self.pairs)

    def count_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)


class PairBatches:
    """The `Batches` of a dataset's pairs, mixed as `PairOrder` says."""

    def __init__(
        self,
        dataset: Dataset,
        settings: TrainSettings,
        prompter: Prompter,
        instruction: str | None,
        seen: np.ndarray,
    ) -> None:
        """`seen` has the hashes of what earlier runs trained on, which validation leaves out."""
        self.dataset, self.settings, self.seen = dataset, settings, seen
        self.prompter, self.instruction = prompter, instruction
        self.order = PairOrder(dataset, settings)
        self.steps = self.order.steps
        self.epochs = self.order.epochs_by_source()

    def training(self, first: int, count: int) -> list[PairBatch]:
        return [self._batch([stored.pair for _, stored in self.order.take(first, count)])]

    def validation(self) -> Iterator[tuple[str, PairBatch]]:
        """Yield held-out pairs in batches of a step's size, so that the two losses compare."""
        sources, size = self.dataset.manifest.sources, self.settings.batch_size
        for source in sources:
            sample = sample_of_pairs(
                self.dataset, source, self.settings.eval_tokens / len(sources), self.seen
            )
            for first in range(0, len(sample), size):
                yield source, self._batch([stored.pair for stored in sample[first : first + size]])

    def bits_per_byte(self, source: str, loss: float) -> None:
        return None

    def _batch(self, pairs: Sequence[Pair[Medium]]) -> PairBatch:
        queries = {key_of(pair.query): pair.query for pair in pairs}
        documents = {key_of(item): item for pair in pairs for item in pair.documents}
        return PairBatch(
            self.prompter.encode(list(queries.values()), self.instruction)
            + self.prompter.encode(list(documents.values())),
            torch.tensor(list(queries)),
            torch.tensor(list(documents)),
            torch.tensor([(key_of(pair.query), key_of(pair.positive)) for pair in pairs]),
        )
