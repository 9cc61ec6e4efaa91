"""The files of each format, and how each is written."""

import json
import pickle
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np

from lmcore.base import stopping
from lmcore.base.arrays import Ragged, list_values, offsets_of
from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import TokenFile
from lmcore.dataset.mixture import source_shares
from lmcore.dataset.windows import read_group
from lmcore.export.settings import TEXT_ONLY
from lmcore.sources.readers.tfrecord import example_class, frame
from lmcore.sources.settings import SPLITS
from lmcore.sources.units import grouped

GPT2_VOCAB_SIZE = 50257
MEGATRON_TYPE_CODES = {"<u2": 8, "<i4": 4}
MEGATRON_UINT16_BELOW = 65500  # Megatron's own rule
SHARDS_KEPT_APART, SHARDS_IN_A_BUNDLE = 256, 64


class Piece(NamedTuple):
    """Files that are written together. The same key always gives the same bytes."""

    names: list[str]
    key: str
    write: Callable[..., object]  # takes an open file for each name


def check_fits(format: str, vocab_size: int) -> None:
    if format == "bin" and vocab_size > 1 << 16:
        raise InputError(
            f"nanoGPT reads 16-bit ids, which cannot hold this vocabulary of {vocab_size:,}. "
            "Export as megatron or tfrecord, or use a vocabulary of at most 65,536."
        )


def pieces(dataset: Dataset, format: str, folder: str) -> list[Piece]:
    """`folder` is where the files will be read from."""
    if not dataset.manifest.tokens:
        raise InputError(TEXT_ONLY)
    check_fits(format, dataset.manifest.vocabulary.size)
    if format == "megatron":
        return list(_megatron(dataset, folder))
    return list(_nanogpt(dataset) if format == "bin" else _tfrecord(dataset))


def _groups(dataset: Dataset, files: Sequence[TokenFile]) -> Iterator[Ragged]:
    for file in files:
        for group in range(len(file.row_groups)):
            stopping.check()
            yield list_values(read_group(dataset.store, file.path, group, ["input_ids"])["input_ids"])


def _key(format: str, files: Sequence[TokenFile]) -> str:
    return digest(format, [file.checksum for file in files])


def _small(name: str, content: bytes) -> Piece:
    return Piece([name], digest(content.hex()), lambda file: file.write(content))


def _nanogpt(dataset: Dataset) -> Iterator[Piece]:
    def write(files: Sequence[TokenFile], out: IO[bytes]) -> None:
        for group in _groups(dataset, files):
            out.write(group.values.astype("<u2").data)

    for split, name in zip(SPLITS, ("train.bin", "val.bin"), strict=True):
        files = dataset.token_files(split)
        yield Piece([name], _key("bin", files), partial(write, files))
    vocabulary = dataset.manifest.vocabulary
    if (vocabulary.size, vocabulary.end_of_text) != (
        GPT2_VOCAB_SIZE,
        GPT2_VOCAB_SIZE - 1,
    ) or vocabulary.type != "pretrained":
        # Without this file, nanoGPT takes the ids for GPT-2's.
        meta: dict[str, object] = {"vocab_size": vocabulary.size}
        if vocabulary.type == "char":
            ids = dict(sorted(dataset.tokenizer.vocab.items()))
            meta |= {"stoi": ids, "itos": {id: token for token, id in ids.items()}}
        yield _small("meta.pkl", pickle.dumps(meta, protocol=4))


def _megatron(dataset: Dataset, folder: str) -> Iterator[Piece]:
    dtype = "<u2" if dataset.manifest.vocabulary.size < MEGATRON_UINT16_BELOW else "<i4"

    def write(files: Sequence[TokenFile], tokens: IO[bytes], index: IO[bytes]) -> None:
        counted = []
        for group in _groups(dataset, files):
            tokens.write(group.values.astype(dtype).data)
            counted.append(np.diff(group.offsets))
        lengths = np.concatenate(counted)
        index.write(
            struct.pack("<9sQBQQ", b"MMIDIDX", 1, MEGATRON_TYPE_CODES[dtype], len(lengths), len(lengths) + 1)
        )
        index.write(lengths.astype("<i4").data)
        index.write((offsets_of(lengths)[:-1] * np.dtype(dtype).itemsize).astype("<i8").data)
        index.write(np.arange(len(lengths) + 1, dtype="<i8").data)  # each document is one sequence

    if re.search(r"\s", folder):
        raise InputError(
            f"Megatron splits its blend file at spaces, so it could not read {folder}. Choose another."
        )
    blends = {}
    for split, blend_name in zip(SPLITS, ("blend.txt", "blend-validation.txt"), strict=True):
        shares, blend, number = source_shares(dataset.manifest, split), "", 0
        for source in dataset.manifest.sources:
            total = dataset.manifest.token_count(split, source)
            slug = re.sub(r"[^\w-]+", "_", source)[:40]
            for files in _bundles(dataset.token_files(split, source)):
                prefix = f"{split}-{number:05d}-{slug}"
                number += 1
                yield Piece(
                    [f"{prefix}.bin", f"{prefix}.idx"], _key("megatron", files), partial(write, files)
                )
                if source in shares:
                    blend += f"{shares[source] * sum(file.tokens for file in files) / total:.10g} {folder}/{prefix}\n"
        if blend:
            yield _small(blend_name, blend.encode())
        blends[split] = blend.split() or None
    per_split = {"train": blends["train"], "valid": blends["validation"], "test": None}
    yield _small("blend.json", json.dumps(per_split, indent=2).encode())


def _bundles(files: Sequence[TokenFile]) -> Iterator[list[TokenFile]]:
    """One shard a file keeps exports incremental, but Megatron is slow to blend thousands of files."""
    length = 1 if len(files) <= SHARDS_KEPT_APART else SHARDS_IN_A_BUNDLE
    return grouped(files, lambda file: (file.checksum, length))


def _tfrecord(dataset: Dataset) -> Iterator[Piece]:
    def write(file: TokenFile, out: IO[bytes]) -> None:
        for offsets, ids in _groups(dataset, [file]):
            for start, end in pairwise(offsets):
                example = example_class()()
                example.features.feature.add(key="input_ids").value.int64_list.value.extend(
                    ids[start:end].tolist()
                )
                out.write(frame(example.SerializeToString()))

    for split in SPLITS:
        files = dataset.token_files(split)
        for number, file in enumerate(files):
            name = f"{split}-{number:05d}-of-{len(files):05d}.tfrecord"
            yield Piece([name], _key("tfrecord", [file]), partial(write, file))
