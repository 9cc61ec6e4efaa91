"""Vision batches for PyTorch."""

from collections.abc import Iterator

import torch
from torch.utils.data import IterableDataset

from lmcore.dataset.passes import Epochs
from lmcore.dataset.samples import SampleReader
from lmcore.dataset.torch_batches import worker_stride
from lmcore.vision.tensors import PadIds, Sample, collate


class VisionBatches(IterableDataset):
    def __init__(self, reader: SampleReader, pads: PadIds, passes: Epochs) -> None:
        self.reader, self.pads, self.passes = reader, pads, passes

    def __len__(self) -> int:
        return len(self.passes)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        for first, count in self.passes.batches(*worker_stride()):
            stored = map(self.reader.sample, range(first, first + count))
            yield collate([Sample(sample.encoded, sample.visuals, self.pads) for sample in stored])
