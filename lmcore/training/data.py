"""Batches for next-token training: packed windows of text, packed chats, and padded vision samples."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from lmcore.base.arrays import list_values
from lmcore.chat.turns import IGNORED
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.hashes import NO_HASHES, hashes_of, is_among, row_hashes
from lmcore.dataset.samples import SampleReader
from lmcore.dataset.windows import Windows, WindowStream, read_group
from lmcore.runs.settings import TrainSettings
from lmcore.training.order import Order
from lmcore.vision.encoder import pad_ids
from lmcore.vision.layout import Encoded
from lmcore.vision.tensors import Sample, collate

CHAT_ROW_TOKENS = 2048  # in one forward pass, unless a single sample has more


class TokenBatch(NamedTuple):
    inputs: dict[str, torch.Tensor]  # the model's arguments
    targets: torch.Tensor  # (batch, length): the token after each input, or IGNORED
    chat_lengths: tuple[int, ...] = ()  # of the chat samples that its one row holds

    @property
    def is_of_samples(self) -> bool:
        """Whether it holds chat or vision samples. Then its shape is its own, and only answers are targets."""
        return bool(self.chat_lengths) or "attention_mask" in self.inputs

    def to(self, device: torch.device) -> "TokenBatch":
        def move(tensor: torch.Tensor) -> torch.Tensor:
            if device.type != "cuda":
                return tensor.to(device)
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)

        inputs = {name: move(tensor) for name, tensor in self.inputs.items()}
        return self._replace(inputs=inputs, targets=move(self.targets))

    def first(self, tokens: int) -> "TokenBatch":
        """Return the start of a batch of text or chats."""
        inputs = {name: tensor[..., :tokens] for name, tensor in self.inputs.items()}
        return TokenBatch(inputs, self.targets[:, :tokens])

    def without_targets(self) -> "TokenBatch":
        return self._replace(targets=torch.full_like(self.targets, IGNORED))

    def count_targets(self) -> int:
        return int((self.targets != IGNORED).sum())

    def count_tokens(self) -> int:
        return self.targets.numel()


class TokenBatches:
    """The `Batches` of a dataset's text, chats and vision samples, mixed as `Order` says."""

    def __init__(
        self,
        dataset: Dataset,
        settings: TrainSettings,
        for_qwen3_vl: bool = False,
        seen: np.ndarray = NO_HASHES,
    ) -> None:
        """`seen` has the hashes of what earlier runs trained on, which validation leaves out."""
        self.seen = seen
        self._seen_tokens = functools.lru_cache(maxsize=8)(self._find_seen_tokens)
        self.dataset = dataset
        self.settings = settings
        self.for_qwen3_vl = for_qwen3_vl
        self.rows = settings.micro_batch_rows
        self.order = Order(dataset, settings)
        self.steps = self.order.steps
        self.epochs = self.order.epochs_by_source()

    def training(self, first: int, count: int) -> list[TokenBatch]:
        samples, windows, chats = self.order.deal(first, count)
        batches = list(self._padded(self.order.samples, samples))
        batches += self.chats(
            self.order.chats[name].sample(number).encoded
            for name, numbers in chats.items()
            for number in numbers
        )
        if self.order.text:
            for start in windows[:: self.rows]:
                batches.append(self.packed(self.order.text.take(start, min(self.rows, windows.stop - start))))
        return batches

    def validation(self) -> Iterator[tuple[str, TokenBatch]]:
        """Yield all that is held out, or a fixed sample of each source if that is over `eval_tokens`."""
        store, manifest = self.dataset.store, self.dataset.manifest
        length = self.settings.seq_length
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
                for row in range(len(batch.targets) if len(self.seen) else 0):
                    pieces = stream.pieces_of(first + row)
                    is_seen = [
                        self._seen_tokens(file.path, group)[start:end] for file, group, start, end in pieces
                    ]
                    batch.targets[row, torch.from_numpy(np.concatenate(is_seen)[1:])] = IGNORED
                yield source, batch
        for source in manifest.chat_sources:
            reader, numbers = self._held_out_samples(source)
            yield from ((source, batch) for batch in self.chats(reader.sample(n).encoded for n in numbers))
        yield from (("vision", batch) for batch in self._padded(*self._held_out_samples(None)))

    def _held_out_samples(self, chat_source: str | None) -> tuple[SampleReader, range]:
        store, manifest = self.dataset.store, self.dataset.manifest
        reader = SampleReader(store, manifest, "validation", seed=0, answered_only=True, source=chat_source)
        if len(self.seen) and reader.files:
            reader.leave_out(
                np.concatenate([is_among(row_hashes(store, file), self.seen) for file in reader.files])
            )
        budget = self.settings.eval_tokens
        tokens = sum(
            file.tokens for file in (manifest.chat_files("validation") if chat_source else reader.files)
        )
        return reader, range(min(len(reader), max(1, len(reader) * budget // max(1, tokens))))

    def _find_seen_tokens(self, path: str, group: int) -> np.ndarray:
        """Return which tokens of a row group are in a document that an earlier run trained on."""
        table = read_group(self.dataset.store, path, group)
        lengths = np.diff(list_values(table["input_ids"]).offsets)
        return np.repeat(is_among(hashes_of(table), self.seen), lengths)

    def bits_per_byte(self, source: str, loss: float) -> float | None:
        manifest = self.dataset.manifest
        if chats := manifest.chat_files("validation", source):
            tokens = sum(file.answer_tokens for file in chats)
            return loss / math.log(2) * tokens / sum(file.answer_bytes for file in chats)
        text_bytes = sum(file.text_bytes for file in manifest.token_files("validation", source))
        if not text_bytes:
            return None
        return loss / math.log(2) * manifest.token_count("validation", source) / text_bytes

    def packed(self, windows: Windows) -> TokenBatch:
        inputs = self._inputs(windows.ids[:, :-1], windows.positions)
        return TokenBatch(inputs, torch.from_numpy(windows.ids[:, 1:].copy()))

    def chats(self, samples: Iterable[Encoded]) -> Iterator[TokenBatch]:
        """Yield rows of samples laid end to end, with no padding."""
        most = self.settings.micro_batch_size or self.settings.batch_size
        if not self.settings.isolate_documents:  # the model cannot keep them apart
            most = 1
        pending: list[Encoded] = []
        for sample in samples:
            tokens = sum(len(one.ids) for one in [*pending, sample])
            if pending and (len(pending) == most or tokens > CHAT_ROW_TOKENS):
                yield self._chat_row(pending)
                pending = []
            pending.append(sample)
        if pending:
            yield self._chat_row(pending)

    def _chat_row(self, samples: list[Encoded]) -> TokenBatch:
        # What follows the last answer, and that answer's last token, predict nothing.
        lengths = [int(np.flatnonzero(sample.is_answer)[-1]) for sample in samples]
        ids, targets, positions = [], [], []
        for (sample_ids, is_answer), length in zip(samples, lengths, strict=True):
            ids.append(sample_ids[:length])
            targets.append(np.where(is_answer, sample_ids, IGNORED)[1 : length + 1])
            positions.append(np.arange(length))
        inputs = self._inputs(np.concatenate(ids)[None], np.concatenate(positions)[None])
        return TokenBatch(inputs, torch.from_numpy(np.concatenate(targets)[None]), tuple(lengths))

    def _inputs(self, ids: np.ndarray, positions: np.ndarray) -> dict[str, torch.Tensor]:
        inputs = {"input_ids": torch.from_numpy(np.ascontiguousarray(ids))}
        if self.settings.isolate_documents:
            rows = torch.from_numpy(positions)
            # Qwen3-VL finds the documents from a fourth row of positions, before time, height and width.
            inputs["position_ids"] = rows.expand(4, -1, -1) if self.for_qwen3_vl else rows
        return inputs

    def _padded(self, reader: SampleReader, numbers: Iterable[int]) -> Iterator[TokenBatch]:
        """Yield batches of as many vision samples as fit in max_length tokens, padding included."""
        if not (vision := self.dataset.manifest.vision):
            return
        pads = pad_ids(self.dataset.tokenizer)
        pending: list[Sample] = []
        for stored in map(reader.sample, numbers):
            sample = Sample(stored.encoded, stored.visuals, pads)
            padded_tokens = max(len(row.encoded.ids) for row in [*pending, sample]) * (len(pending) + 1)
            if pending and (len(pending) == self.rows or padded_tokens > vision.settings["max_length"]):
                yield _collate(pending)
                pending = []
            pending.append(sample)
        if pending:
            yield _collate(pending)


def _collate(samples: list[Sample]) -> TokenBatch:
    inputs = collate(samples)
    return TokenBatch(inputs, F.pad(inputs.pop("labels")[:, 1:], (0, 1), value=IGNORED))
