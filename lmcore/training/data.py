"""The batches of a run: which samples a step trains on, and the fixed ones that validate."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from lmcore.dataset.dataset import Dataset
from lmcore.dataset.torch_batches import IGNORED
from lmcore.dataset.windows import Windows, WindowStream
from lmcore.training.settings import TrainSettings


class Batch(NamedTuple):
    inputs: dict[str, torch.Tensor]  # the model's arguments
    targets: torch.Tensor  # (batch, length): the token after each input, or IGNORED

    def to(self, device: torch.device) -> "Batch":
        inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in self.inputs.items()}
        return Batch(inputs, self.targets.to(device, non_blocking=True))

    def count_targets(self) -> int:
        return int((self.targets != IGNORED).sum())


class TextData:
    def __init__(self, dataset: Dataset, settings: TrainSettings) -> None:
        self.dataset, self.settings = dataset, settings
        self.mixture = dataset.windows("train", settings.seq_length, settings.seed)
        self.per_epoch = self.mixture.per_epoch

    def batches(self, first: int, count: int, rows: int) -> list[Batch]:
        """`count` samples, at most `rows` at once. Samples are numbered from the start of the run."""
        starts = range(first, first + count, rows)
        return [self._batch(self.mixture.take(start, min(rows, first + count - start))) for start in starts]

    def validation(self, rows: int) -> Iterator[tuple[str, Batch]]:
        """All of each source's held-out text, or the same sample every time if that is over `eval_tokens`."""
        manifest, length = self.dataset.manifest, self.settings.seq_length
        share = self.settings.eval_tokens / max(1, manifest.token_count("validation"))
        for source in manifest.sources:
            if not (files := manifest.token_files("validation", source)):
                continue
            stream = WindowStream(self.dataset.store, files, length, seed=None if share >= 1 else 0)
            # Nothing comes before the first token, so it is no target.
            targets = stream.tokens - 1 if share >= 1 else max(1, int(stream.tokens * share))
            windows = -(-targets // length)
            for first in range(0, windows, rows):
                batch = self._batch(stream.take(first, min(rows, windows - first)))
                batch.targets.view(-1)[targets - first * length :] = IGNORED
                yield source, batch

    def _batch(self, windows: Windows) -> Batch:
        inputs = {"input_ids": windows.ids[:, :-1], "position_ids": windows.positions}
        tensors = {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in inputs.items()}
        return Batch(tensors, torch.from_numpy(windows.ids[:, 1:].copy()))
