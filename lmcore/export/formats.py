"""The files of each format, and how each is written."""

import itertools
import json
import pickle
import re
import struct
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO

import numpy as np

from lmcore.base import stopping
from lmcore.base.arrays import Ragged, offsets_of
from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import TokenFile
from lmcore.dataset.mixture import source_shares
from lmcore.dataset.windows import read_ids
from lmcore.export.pieces import Piece
from lmcore.export.settings import TEXT_FORMATS, TEXT_ONLY
from lmcore.export.text import text_pieces
from lmcore.sources.readers.tfrecord import example_class, frame
from lmcore.sources.settings import SPLITS
from lmcore.sources.units import grouped

GPT2_VOCAB_SIZE = 50257
MEGATRON_TYPE_CODES = {"<u2": 8, "<i4": 4}
MEGATRON_UINT16_BELOW = 65500  # Megatron's own rule
MAX_UNBUNDLED_SHARDS = 256
SHARDS_PER_BUNDLE = 64


def check_fits(format: str, vocab_size: int) -> None:
    if format == "bin" and vocab_size > 1 << 16:
        raise InputError(
            f"nanoGPT reads 16-bit ids, which cannot hold this vocabulary of {vocab_size:,}. "
            "Export as megatron or tfrecord, or use a vocabulary of at most 65,536."
        )


def pieces(dataset: Dataset, format: str, folder: str) -> list[Piece]:
    """Return what an export has to write. `folder` is where its files will be read from."""
    if not dataset.manifest.tokens:
        raise InputError(TEXT_ONLY)
    check_fits(format, dataset.manifest.vocabulary.size)
    if format in TEXT_FORMATS:
        return list(text_pieces(dataset, format))
    if format == "megatron":
        return list(_megatron(dataset, folder))
    return list(_nanogpt(dataset) if format == "bin" else _tfrecord(dataset))


def _row_groups(dataset: Dataset, files: Sequence[TokenFile]) -> Iterator[Ragged]:
    for file in files:
        for group in range(len(file.row_groups)):
            stopping.check()
            yield read_ids(dataset.store, file.path, group)


def _key(format: str, files: Sequence[TokenFile]) -> str:
    return digest(format, [file.checksum for file in files])


def _from_bytes(name: str, content: bytes) -> Piece:
    return Piece([name], digest(content.hex()), lambda file: file.write(content))


def _nanogpt(dataset: Dataset) -> Iterator[Piece]:
    def write(files: Sequence[TokenFile], out: IO[bytes]) -> None:
        for group in _row_groups(dataset, files):
            out.write(group.values.astype("<u2").data)

    for split, name in zip(SPLITS, ("train.bin", "val.bin"), strict=True):
        files = dataset.token_files(split)
        yield Piece([name], _key("bin", files), partial(write, files))
    vocabulary = dataset.manifest.vocabulary
    has_gpt2_ids = vocabulary.size == GPT2_VOCAB_SIZE and vocabulary.end_of_text == GPT2_VOCAB_SIZE - 1
    if not (has_gpt2_ids and vocabulary.type == "pretrained"):
        # Without this file, nanoGPT takes the ids for GPT-2's.
        meta: dict[str, object] = {"vocab_size": vocabulary.size}
        if vocabulary.type == "char":
            ids = dict(sorted(dataset.tokenizer.vocab.items()))
            meta |= {"stoi": ids, "itos": {id: token for token, id in ids.items()}}
        yield _from_bytes("meta.pkl", pickle.dumps(meta, protocol=4))


def _megatron(dataset: Dataset, folder: str) -> Iterator[Piece]:
    dtype = "<u2" if dataset.manifest.vocabulary.size < MEGATRON_UINT16_BELOW else "<i4"

    def write(files: Sequence[TokenFile], tokens: IO[bytes], index: IO[bytes]) -> None:
        group_lengths = []
        for group in _row_groups(dataset, files):
            tokens.write(group.values.astype(dtype).data)
            group_lengths.append(np.diff(group.offsets))
        lengths = np.concatenate(group_lengths)
        count = len(lengths)
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, MEGATRON_TYPE_CODES[dtype], count, count + 1))
        index.write(lengths.astype("<i4").data)
        index.write((offsets_of(lengths)[:-1] * np.dtype(dtype).itemsize).astype("<i8").data)
        index.write(np.arange(count + 1, dtype="<i8").data)  # each document is one sequence

    if re.search(r"\s", folder):
        raise InputError(
            f"Megatron splits its blend file at spaces, so it could not read {folder}. Choose another."
        )
    blends = {}
    for split, blend_name in zip(SPLITS, ("blend.txt", "blend-validation.txt"), strict=True):
        shares = source_shares(dataset.manifest, split)
        blend = ""
        numbers = itertools.count()
        for source in dataset.manifest.sources:
            total = dataset.manifest.token_count(split, source)
            slug = re.sub(r"[^\w-]+", "_", source)[:40]
            for files in _bundles(dataset.token_files(split, source)):
                prefix = f"{split}-{next(numbers):05d}-{slug}"
                names = [f"{prefix}.bin", f"{prefix}.idx"]
                yield Piece(names, _key("megatron", files), partial(write, files))
                if source in shares:
                    weight = shares[source] * sum(file.tokens for file in files) / total
                    blend += f"{weight:.10g} {folder}/{prefix}\n"
        if blend:
            yield _from_bytes(blend_name, blend.encode())
        blends[split] = blend.split() or None
    per_split = {"train": blends["train"], "valid": blends["validation"], "test": None}
    yield _from_bytes("blend.json", json.dumps(per_split, indent=2).encode())


def _bundles(files: Sequence[TokenFile]) -> Iterator[list[TokenFile]]:
    """Group shards into files. One each keeps exports incremental, but Megatron is slow to blend thousands."""
    length = 1 if len(files) <= MAX_UNBUNDLED_SHARDS else SHARDS_PER_BUNDLE
    return grouped(files, lambda file: (file.checksum, length))


def _tfrecord(dataset: Dataset) -> Iterator[Piece]:
    def write(file: TokenFile, out: IO[bytes]) -> None:
        for offsets, ids in _row_groups(dataset, [file]):
            for start, end in itertools.pairwise(offsets):
                example = example_class()()
                feature = example.features.feature.add(key="input_ids")
                feature.value.int64_list.value.extend(ids[start:end].tolist())
                out.write(frame(example.SerializeToString()))

    for split in SPLITS:
        files = dataset.token_files(split)
        for number, file in enumerate(files):
            name = f"{split}-{number:05d}-of-{len(files):05d}.tfrecord"
            yield Piece([name], _key("tfrecord", [file]), partial(write, file))
