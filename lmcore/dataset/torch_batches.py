"""Batches for PyTorch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from lmcore.chat.turns import IGNORED
from lmcore.dataset.mixture import Mixture
from lmcore.dataset.passes import Epochs


def worker_stride() -> tuple[int, int]:
    """Return this DataLoader worker's first batch, and the step to its next."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


class TorchBatches(IterableDataset):
    """Batches of windows. `DataLoader(batches, batch_size=None)` gives the same with any number of workers."""

    def __init__(self, mixture: Mixture, passes: Epochs) -> None:
        self.mixture, self.passes = mixture, passes

    def __len__(self) -> int:
        return len(self.passes)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for first, count in self.passes.batches(*worker_stride()):
            windows = self.mixture.take(first, count)
            ids = np.ascontiguousarray(windows.ids[:, :-1])
            yield {
                "input_ids": torch.from_numpy(ids),
                # As transformers takes them: the model shifts, and no document predicts the next one.
                "labels": torch.from_numpy(np.where(windows.starts[:, :-1], IGNORED, ids)),
                "position_ids": torch.from_numpy(windows.positions),
            }
