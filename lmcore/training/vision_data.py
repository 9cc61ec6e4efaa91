"""The batches of a run on vision samples, and on any text beside them."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F

from lmcore.dataset.dataset import Dataset
from lmcore.dataset.torch_batches import IGNORED
from lmcore.errors import InputError, listing
from lmcore.training.data import Batch, TextData
from lmcore.training.settings import TrainSettings
from lmcore.vision.encoder import pad_ids
from lmcore.vision.reading import SampleReader
from lmcore.vision.tensors import Sample, collate


def check_answers(dataset: Dataset) -> None:
    manifest = dataset.manifest
    if manifest.vision and not any(file.answered for file in manifest.samples):
        columns = f"Columns found: {listing(manifest.vision.columns)}." if manifest.vision.columns else ""
        raise InputError(
            f"No vision sample has an answer to train on. {columns} Name the column of answers, as in "
            "vision.columns: {text: answer}, or put a caption in a .txt file beside each picture."
        )


class VisionData:
    """A pass has every answered sample and every window of text once, evenly mixed."""

    def __init__(self, dataset: Dataset, settings: TrainSettings) -> None:
        check_answers(dataset)
        self.dataset, self.settings = dataset, settings
        self.pads = pad_ids(dataset.tokenizer)
        self.reader = SampleReader(
            dataset.store, dataset.manifest, "train", settings.seed, answered_only=True
        )
        self.text = TextData(dataset, settings) if dataset.manifest.token_count("train") else None
        self.per_epoch = len(self.reader) + (self.text.per_epoch if self.text else 0)
        if not self.per_epoch:
            raise InputError("Every sample with an answer is held out. Lower split.validation.")
        vision = dataset.manifest.vision
        self.max_length = int(vision.settings["max_length"]) if vision else settings.seq_length

    def deal(self, first: int, count: int) -> tuple[range, range]:
        """Which vision samples, and which windows of text, those of the run are."""
        start, end = (number * len(self.reader) // self.per_epoch for number in (first, first + count))
        return range(start, end), range(first - start, first + count - end)

    def batches(self, first: int, count: int, rows: int) -> list[Batch]:
        samples, windows = self.deal(first, count)
        batches = list(self._padded(self.reader, samples, rows))
        if self.text and windows:
            batches += map(_with_three_axes, self.text.batches(windows.start, len(windows), rows))
        return batches

    def validation(self, rows: int) -> Iterator[tuple[str, Batch]]:
        manifest = self.dataset.manifest
        reader = SampleReader(self.dataset.store, manifest, "validation", seed=0, answered_only=True)
        tokens = sum(file.tokens for file in reader.files)
        count = min(len(reader), max(1, len(reader) * self.settings.eval_tokens // max(1, tokens)))
        yield from (("vision", batch) for batch in self._padded(reader, range(count), rows))
        if self.text:
            yield from ((source, _with_three_axes(batch)) for source, batch in self.text.validation(rows))

    def _padded(self, reader: SampleReader, numbers: Iterable[int], rows: int) -> Iterator[Batch]:
        """As many samples at once as fit in max_length tokens, padding included."""
        waiting: list[Sample] = []
        for number in numbers:
            sample = Sample(*reader.sample(number)[:2], self.pads)
            longest = max(len(one.encoded.ids) for one in [*waiting, sample])
            if waiting and (len(waiting) == rows or longest * (len(waiting) + 1) > self.max_length):
                yield _as_batch(waiting)
                waiting = []
            waiting.append(sample)
        if waiting:
            yield _as_batch(waiting)


def _as_batch(samples: list[Sample]) -> Batch:
    inputs = collate(samples)
    return Batch(inputs, F.pad(inputs.pop("labels")[:, 1:], (0, 1), value=IGNORED))


def _with_three_axes(batch: Batch) -> Batch:
    """Qwen3-VL finds the packed documents from a fourth row of positions, before time, height and width."""
    positions: torch.Tensor = batch.inputs["position_ids"]
    return Batch(batch.inputs | {"position_ids": positions.expand(4, -1, -1)}, batch.targets)
