"""A published dataset, as Python programs read it."""

import os
from collections.abc import Collection, Iterator
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from lmcore.base.arrays import list_values
from lmcore.base.errors import DamagedError, InputError, unknown_name
from lmcore.dataset.manifest import Manifest, PairFile, TokenFile, read_manifest
from lmcore.dataset.mixture import Epochs, Mixture, source_shares
from lmcore.dataset.windows import read_group
from lmcore.sources.settings import SPLITS, Split
from lmcore.storage import layout
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    import pandas as pd
    import tensorflow as tf

    from lmcore.dataset.examples import Examples
    from lmcore.dataset.torch_batches import TorchBatches


class Dataset:
    """One version of a dataset. It stays the same when a newer one is published."""

    def __init__(self, store: Store, manifest: Manifest, output: Store) -> None:
        self.store, self.manifest = store, manifest
        self.output = output  # which has the cache, where `store` has only this version's files

    @classmethod
    def open(cls, output: str | os.PathLike[str], version: str | None = None) -> "Dataset":
        """Open an output's current version, or the one with the id `version`, or a version's own folder."""
        if os.path.isfile(output):
            raise InputError(f"{output} is a file. Dataset.open takes a recipe's output folder.")
        store = open_store(output)
        folder = layout.version(version) if version else layout.CURRENT
        manifest_name = layout.manifest(folder)
        if version and not store.exists(manifest_name):
            raise InputError(
                f"{store.root}: {unknown_name('version', version, store.names(layout.VERSIONS))}"
            )
        if os.path.islink(store.path(folder)) and not store.exists(manifest_name):
            raise DamagedError(f"{store.path(manifest_name)} is missing. `lmcore prepare` writes it again.")
        try:
            version_store, folder = store.find_version(folder)
            manifest = read_manifest(version_store, folder)
            return cls(version_store.with_locations(manifest.locations), manifest, store)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"There is no dataset in {output}. Make one with `lmcore prepare RECIPE`."
            ) from None

    @staticmethod
    def exists(output: str | os.PathLike[str]) -> bool:
        return open_store(output).exists(layout.manifest())

    def __repr__(self) -> str:
        tokens = sum(file.tokens for file in self.manifest.source_files())
        return f"<Dataset {self.id}: {tokens:,} tokens>"

    @property
    def id(self) -> str:
        return self.manifest.id

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.store.fetch(layout.VOCAB))
        if self.manifest.chat_template:
            tokenizer.config["chat_template"] = self.manifest.chat_template
        return tokenizer

    def token_files(self, split: Split | None = None, source: str | None = None) -> list[TokenFile]:
        _check_choice("split", split, SPLITS)
        _check_choice("source", source, self.manifest.sources)
        return self.manifest.token_files(split, source)

    def row_groups(
        self, columns: list[str], split: Split | None = None, source: str | None = None
    ) -> Iterator[pa.Table]:
        for file in self.token_files(split, source):
            for group in range(len(file.row_groups)):
                yield read_group(self.store, file.path, group, columns)

    def rows(self, split: Split | None = None, source: str | None = None) -> Iterator[dict[str, Any]]:
        """Yield each document's `input_ids` as an array, with its `source`, `path` and `line`."""
        for table in self.row_groups(["input_ids", "source", "path", "line"], split, source):
            offsets, ids = list_values(table["input_ids"])
            origins = table.drop_columns("input_ids").to_pylist()
            for (start, end), origin in zip(pairwise(offsets), origins, strict=True):
                yield {"input_ids": ids[start:end], **origin}

    def documents(self, split: Split | None = None, source: str | None = None) -> Iterator[str]:
        """Yield each document's text, decoded from its ids. By default, of both splits."""
        begin = len(self.tokenizer.begin_ids)
        for row in self.rows(split, source):
            yield self.tokenizer.decode(row["input_ids"][begin:-1], skip_special_tokens=False)

    def stats(self) -> "pd.DataFrame":
        """Return a row of counts for each source and split."""
        import pandas as pd

        rows = []
        for source, _, all_files in self.manifest.by_source():
            for split in SPLITS:
                files = [file for file in all_files if file.split == split]
                rows.append(
                    {
                        "source": source,
                        "split": split,
                        "documents": sum(file.rows for file in files),
                        "tokens": sum(file.tokens for file in files),
                        "text_bytes": sum(
                            file.text_bytes for file in files if isinstance(file, TokenFile | PairFile)
                        ),
                    }
                )
        return pd.DataFrame(rows)

    def batches(
        self,
        seq_length: int = 100,
        batch_size: int = 32,
        split: Split = "train",
        seed: int | None = 0,
        epochs: int = 1,
    ) -> "TorchBatches":
        """Return dicts of `input_ids`, `labels` and `position_ids`. A seed of None keeps the stored order."""
        from lmcore.dataset.torch_batches import TorchBatches, text_batches

        mixture = self.windows(split, seq_length, seed)
        return TorchBatches(
            partial(text_batches, mixture, seq_length), Epochs(mixture.per_epoch, batch_size, epochs)
        )

    def examples(self, seq_length: int = 1024, split: Split = "train") -> "Examples":
        """Return windows of text and packed chat samples, as a dataset that transformers' Trainer takes."""
        from lmcore.dataset.examples import Examples
        from lmcore.dataset.samples import ALL_CHATS, SampleReader

        has_text = source_shares(self.manifest, split) or not self.manifest.chats
        text = self.windows(split, seq_length, seed=0) if has_text else None
        chats = SampleReader(self.store, self.manifest, split, seed=None, source=ALL_CHATS)
        return Examples(text, chats, seq_length, self.manifest.vocabulary.end_of_text)

    def vision_batches(
        self, batch_size: int = 8, split: Split = "train", seed: int | None = 0, epochs: int = 1
    ) -> "TorchBatches":
        """Return the keyword arguments of Qwen3VLForConditionalGeneration, with labels on the answers only."""
        from lmcore.dataset.samples import SampleReader
        from lmcore.dataset.torch_batches import TorchBatches, vision_batches
        from lmcore.vision.encoder import pad_ids

        _check_choice("split", split, SPLITS)
        if not self.manifest.vision:
            raise InputError("This dataset has no vision samples. Add `vision` to its recipe.")
        reader = SampleReader(self.store, self.manifest, split, seed)
        return TorchBatches(
            partial(vision_batches, reader, pad_ids(self.tokenizer)), Epochs(len(reader), batch_size, epochs)
        )

    def doc_ds(self, split: Split | None = None, source: str | None = None) -> "tf.data.Dataset":
        """Return `documents()` as scalar strings."""
        from lmcore.dataset.tf_datasets import text_dataset

        count = sum(file.rows for file in self.token_files(split, source))
        return text_dataset(lambda: self.documents(split, source), count)

    def tokens_ds(
        self,
        seq_length: int = 100,
        batch_size: int = 32,
        split: Split = "train",
        seed: int | None = 0,
        epochs: int = 1,
    ) -> "tf.data.Dataset":
        """Return pairs of inputs and targets, where the targets are the inputs shifted by one."""
        from lmcore.dataset.tf_datasets import window_dataset

        mixture = self.windows(split, seq_length, seed)
        return window_dataset(mixture, Epochs(mixture.per_epoch, batch_size, epochs), seq_length)

    def windows(self, split: Split, seq_length: int, seed: int | None) -> Mixture:
        _check_choice("split", split, SPLITS)
        if seq_length < 1:
            raise InputError(f"seq_length should be 1 or more, but is {seq_length}.")
        return Mixture(self.store, self.manifest, split, seq_length, seed)


def _check_choice(kind: str, name: str | None, known: Collection[str]) -> None:
    if name is not None and name not in known:
        raise InputError(unknown_name(kind, name, known))
