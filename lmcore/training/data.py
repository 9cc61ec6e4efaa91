"""The batches of a run, and the fixed ones that validate it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from lmcore.chat.turns import IGNORED
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.samples import SampleReader
from lmcore.dataset.windows import Windows, WindowStream
from lmcore.runs.settings import TrainSettings
from lmcore.training.order import Order
from lmcore.vision.encoder import pad_ids
from lmcore.vision.tensors import Sample, collate


class Batch(NamedTuple):
    inputs: dict[str, torch.Tensor]  # the model's arguments
    targets: torch.Tensor  # (batch, length): the token after each input, or IGNORED

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: torch.Tensor) -> torch.Tensor:
            if device.type != "cuda":
                return tensor.to(device)
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)

        return Batch({name: move(tensor) for name, tensor in self.inputs.items()}, move(self.targets))

    def count_targets(self) -> int:
        return int((self.targets != IGNORED).sum())


class Data:
    """`rows` is the most samples in one batch."""

    def __init__(
        self, dataset: Dataset, settings: TrainSettings, rows: int, for_qwen3_vl: bool = False
    ) -> None:
        self.dataset, self.settings, self.rows, self.for_qwen3_vl = dataset, settings, rows, for_qwen3_vl
        self.order = Order(dataset, settings)

    def batches(self, first: int, count: int) -> list[Batch]:
        samples, windows = self.order.deal(first, count)
        batches = list(self._padded(self.order.samples, samples))
        if text := self.order.text:
            batches += [
                self.packed(text.take(n, min(self.rows, windows.stop - n))) for n in windows[:: self.rows]
            ]
        return batches

    def validation(self) -> Iterator[tuple[str, Batch]]:
        """All that is held out, or the same sample of each source every time if that is over `eval_tokens`."""
        store, manifest, length = self.dataset.store, self.dataset.manifest, self.settings.seq_length
        share = self.settings.eval_tokens / max(1, manifest.token_count("validation"))
        for source in manifest.sources:
            if not (files := manifest.token_files("validation", source)):
                continue
            stream = WindowStream(store, files, length, seed=None if share >= 1 else 0)
            # Nothing comes before the first token, so it is no target.
            targets = stream.tokens - 1 if share >= 1 else max(1, int(stream.tokens * share))
            windows = -(-targets // length)
            for first in range(0, windows, self.rows):
                batch = self.packed(stream.take(first, min(self.rows, windows - first)))
                batch.targets.view(-1)[targets - first * length :] = IGNORED
                yield source, batch
        reader = SampleReader(store, manifest, "validation", seed=0, answered_only=True)
        tokens = sum(file.tokens for file in reader.files)
        count = min(len(reader), max(1, len(reader) * self.settings.eval_tokens // max(1, tokens)))
        yield from (("vision", batch) for batch in self._padded(reader, range(count)))

    def packed(self, windows: Windows) -> Batch:
        inputs = {"input_ids": torch.from_numpy(np.ascontiguousarray(windows.ids[:, :-1]))}
        if self.settings.isolate_documents:
            positions = torch.from_numpy(windows.positions)
            # Qwen3-VL finds the documents from a fourth row of positions, before time, height and width.
            inputs["position_ids"] = positions.expand(4, -1, -1) if self.for_qwen3_vl else positions
        return Batch(inputs, torch.from_numpy(windows.ids[:, 1:].copy()))

    def _padded(self, reader: SampleReader, numbers: Iterable[int]) -> Iterator[Batch]:
        """As many vision samples at once as fit in max_length tokens, padding included."""
        if not (vision := self.dataset.manifest.vision):
            return
        pads, waiting = pad_ids(self.dataset.tokenizer), list[Sample]()
        for number in numbers:
            sample = Sample(*reader.sample(number)[:2], pads)
            padded = max(len(one.encoded.ids) for one in [*waiting, sample]) * (len(waiting) + 1)
            if waiting and (len(waiting) == self.rows or padded > vision.settings["max_length"]):
                yield _as_batch(waiting)
                waiting = []
            waiting.append(sample)
        if waiting:
            yield _as_batch(waiting)


def _as_batch(samples: list[Sample]) -> Batch:
    inputs = collate(samples)
    return Batch(inputs, F.pad(inputs.pop("labels")[:, 1:], (0, 1), value=IGNORED))
