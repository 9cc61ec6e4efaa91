"""Batches for PyTorch."""

from collections.abc import Callable, Iterator
from itertools import starmap

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from lmcore.chat.turns import IGNORED
from lmcore.dataset.mixture import Epochs, Mixture
from lmcore.dataset.samples import SampleReader
from lmcore.vision.tensors import PadIds, Sample, collate

Batch = dict[str, torch.Tensor]


class TorchBatches(IterableDataset):
    """`DataLoader(batches, batch_size=None)` gives the same batches with any number of workers."""

    def __init__(self, make_batch: Callable[[int, int], Batch], epochs: Epochs) -> None:
        self.make_batch, self.epochs = make_batch, epochs

    def __len__(self) -> int:
        return len(self.epochs)

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        start, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return starmap(self.make_batch, self.epochs.batches(start, stride))


def text_batch(mixture: Mixture, first: int, count: int) -> Batch:
    windows = mixture.take(first, count)
    ids = np.ascontiguousarray(windows.ids[:, :-1])
    return {
        "input_ids": torch.from_numpy(ids),
        # As transformers takes them: the model shifts, and no document predicts the next one.
        "labels": torch.from_numpy(np.where(windows.starts[:, :-1], IGNORED, ids)),
        "position_ids": torch.from_numpy(windows.positions),
    }


def vision_batch(reader: SampleReader, pads: PadIds, first: int, count: int) -> Batch:
    stored = map(reader.sample, range(first, first + count))
    return collate([Sample(sample.encoded, sample.visuals, pads) for sample in stored])
