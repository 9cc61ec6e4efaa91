"""A dataset as rows of one length, which transformers' Trainer takes with no collator."""

import numpy as np
import torch

from lmcore.base.arrays import pack
from lmcore.base.errors import InputError
from lmcore.chat.turns import IGNORED
from lmcore.dataset.hashes import read_columns
from lmcore.dataset.mixture import Mixture
from lmcore.dataset.samples import SampleReader
from lmcore.dataset.torch_batches import Batch, text_columns


class Examples(torch.utils.data.Dataset):
    """Windows of text, and then rows of whole chat samples. Each has `input_ids`, `labels` and `position_ids`."""

    def __init__(self, text: Mixture | None, chats: SampleReader, seq_length: int, padding: int) -> None:
        self.text, self.chats, self.seq_length, self.padding = text, chats, seq_length, padding
        self.windows = text.per_epoch if text else 0
        lengths = [
            n
            for file in chats.files
            for n in read_columns(chats.store, file, ["tokens"])["tokens"].to_pylist()
        ]
        if max(lengths, default=0) > seq_length:
            raise InputError(
                f"seq_length is {seq_length}, but a chat sample has {max(lengths)} tokens. Raise it, or lower the "
                "source's max_length."
            )
        self.rows = pack(lengths, seq_length)

    def __len__(self) -> int:
        return self.windows + len(self.rows)

    def __getitem__(self, number: int) -> Batch:
        number = range(len(self))[number]
        if self.text and number < self.windows:
            return {
                name: torch.from_numpy(rows[0]) for name, rows in text_columns(self.text, number, 1).items()
            }
        samples = [self.chats.sample(index).encoded for index in self.rows[number - self.windows]]
        gap = self.seq_length - sum(len(ids) for ids, _ in samples)
        pieces = [*samples, (np.full(gap, self.padding), np.zeros(gap, bool))]
        return {
            "input_ids": torch.from_numpy(np.concatenate([ids for ids, _ in pieces])),
            "labels": torch.from_numpy(
                np.concatenate([np.where(flags, ids, IGNORED) for ids, flags in pieces])
            ),
            "position_ids": torch.from_numpy(np.concatenate([np.arange(len(ids)) for ids, _ in pieces])),
        }
