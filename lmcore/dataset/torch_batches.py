"""Batches for PyTorch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from lmcore.dataset.passes import Passes

IGNORED = -100


class TorchBatches(IterableDataset):
    """Under `DataLoader(batches, batch_size=None, num_workers=n)`, the workers give the same batches in turn."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes

    def __len__(self) -> int:
        return len(self.passes)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        worker = get_worker_info()
        for windows in self.passes.batches(*((worker.id, worker.num_workers) if worker else (0, 1))):
            ids = np.ascontiguousarray(windows.ids[:, :-1])
            yield {
                "input_ids": torch.from_numpy(ids),
                # As transformers takes them: the model shifts, and no document predicts the next one.
                "labels": torch.from_numpy(np.where(windows.starts[:, :-1], IGNORED, ids)),
                "position_ids": torch.from_numpy(windows.positions),
            }
