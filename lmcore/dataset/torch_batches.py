"""Batches for PyTorch."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from lmcore.chat.turns import IGNORED
from lmcore.dataset.mixture import Epochs, Mixture
from lmcore.dataset.samples import SampleReader
from lmcore.vision.tensors import PadIds, Sample, collate

Batch = dict[str, torch.Tensor]
Spans = Iterator[tuple[int, int]]  # each batch's first sample and size

TOKENS_AT_ONCE = 1 << 14  # smaller batches are made together, since each call to NumPy has its cost


class TorchBatches(IterableDataset):
    """`DataLoader(batches, batch_size=None)` gives the same batches with any number of workers."""

    def __init__(self, make_batches: Callable[[Spans], Iterator[Batch]], epochs: Epochs) -> None:
        self.make_batches, self.epochs = make_batches, epochs

    def __len__(self) -> int:
        return len(self.epochs)

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        start, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return self.make_batches(self.epochs.batches(start, stride))


def text_columns(mixture: Mixture, first: int, count: int) -> dict[str, np.ndarray]:
    windows = mixture.take(first, count)
    ids = np.ascontiguousarray(windows.ids[:, :-1])
    return {
        "input_ids": ids,
        # As transformers takes them: the model shifts, and no document predicts the next one.
        "labels": np.where(windows.starts[:, :-1], IGNORED, ids),
        "position_ids": windows.positions,
    }


def text_batches(mixture: Mixture, seq_length: int, spans: Spans) -> Iterator[Batch]:
    for run in _adjoining(spans, TOKENS_AT_ONCE // seq_length):
        start = run[0][0]
        columns = text_columns(mixture, start, sum(count for _, count in run))
        for first, count in run:
            rows = slice(first - start, first - start + count)
            yield {name: torch.from_numpy(column[rows]) for name, column in columns.items()}


def _adjoining(spans: Spans, limit: int) -> Iterator[list[tuple[int, int]]]:
    """Group spans that follow one another with no gap, until a group has `limit` samples."""
    run: list[tuple[int, int]] = []
    for first, count in spans:
        if run and (first != sum(run[-1]) or first - run[0][0] >= limit):
            yield run
            run = []
        run.append((first, count))
    if run:
        yield run


def vision_batches(reader: SampleReader, pads: PadIds, spans: Spans) -> Iterator[Batch]:
    for first, count in spans:
        stored = map(reader.sample, range(first, first + count))
        yield collate([Sample(sample.encoded, sample.visuals, pads) for sample in stored])
