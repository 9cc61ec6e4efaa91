"""Checking a version against its manifest, by reading all of it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import list_values
from lmcore.base.errors import DamagedError, InputError
from lmcore.base.machine import available_cores
from lmcore.base.retrying import retrying
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.leak_check import check_splits
from lmcore.dataset.manifest import ChatFile, PairFile, SampleFile, SourceEntry, TokenFile, VisionEntry
from lmcore.dataset.windows import open_shard
from lmcore.storage.store import StoredFile


def find_problems(dataset: Dataset) -> list[str]:
    """Return a line for each way in which a version differs from its manifest, or trains on what it holds out."""
    files = dataset.manifest.files

    def first_problem(file: StoredFile) -> str | None:
        return retrying(lambda: next(_check_file(dataset, file), None))

    with ThreadPoolExecutor(available_cores()) as pool:
        results = list(pool.map(first_problem, files))
    problems = [f"{file.path}: {problem}" for file, problem in zip(files, results, strict=True) if problem]
    listed = {file.path for file in files}
    strays = [name for name in dataset.store.walk(".") if name.endswith(".parquet") and name not in listed]
    files_are_intact = not problems
    problems += [f"{name}: it is not in the manifest, but a glob would read it" for name in strays]
    problems += _check_counts(dataset)
    if files_are_intact:
        problems += check_splits(dataset)
    return problems


def _row_groups(dataset: Dataset, file: StoredFile, columns: list[str]) -> Iterator[pa.Table]:
    with open_shard(dataset.store, file.path) as parquet:
        for group in range(parquet.num_row_groups):
            yield parquet.read_row_group(group, columns, use_threads=False)


def _check_file(dataset: Dataset, file: StoredFile) -> Iterator[str]:
    vocabulary = dataset.manifest.vocabulary
    try:
        actual = dataset.store.describe(file.path)
        if actual.bytes != file.bytes:
            yield f"it has {actual.bytes:,} bytes, but should have {file.bytes:,}"
        if actual.checksum != file.checksum:
            yield "its checksum is wrong"
        if file.path == "vocab/tokenizer.json":
            saved = dataset.tokenizer.vocab_size, dataset.tokenizer.end_of_text
            if saved != (vocabulary.size, vocabulary.end_of_text):
                yield f"its size and end-of-text id are {saved}, which is not what the manifest says"
        if isinstance(file, TokenFile | SampleFile):
            yield from _check_ids(dataset, file)
        if isinstance(file, PairFile):
            yield from _check_pairs(dataset, file)
    except FileNotFoundError:
        yield "it is missing"
    except (DamagedError, InputError) as error:
        yield f"it cannot be read ({error})"


def _check_ids(dataset: Dataset, file: TokenFile | SampleFile) -> Iterator[str]:
    vocabulary = dataset.manifest.vocabulary
    is_text = isinstance(file, TokenFile)
    has_media = not isinstance(file, TokenFile | ChatFile)
    media = {stored.path for stored in dataset.manifest.media}
    rows = 0
    sizes = []
    for table in _row_groups(dataset, file, ["input_ids", "media"] if has_media else ["input_ids"]):
        offsets, ids = list_values(table["input_ids"])
        rows += len(table)
        sizes.append(len(ids))
        if ids.max(initial=0) >= vocabulary.size:
            yield f"it holds the id {ids.max()}, but the vocabulary has {vocabulary.size} ids"
        if is_text and (not np.diff(offsets).all() or (ids[offsets[1:] - 1] != vocabulary.end_of_text).any()):
            yield "a document does not end with the end-of-text id"
        if has_media and set(pc.struct_field(pc.list_flatten(table["media"]), "file").to_pylist()) - media:
            yield "a sample points to a media file that the manifest does not list"
    if (rows, sum(sizes)) != (file.rows, file.tokens):
        yield f"it has {rows:,} rows and {sum(sizes):,} tokens, but should have {file.rows:,} and {file.tokens:,}"
    if isinstance(file, TokenFile) and sizes != list(file.row_groups):
        yield "its row groups are not the sizes that the manifest gives"


def _check_pairs(dataset: Dataset, file: PairFile) -> Iterator[str]:
    media = {stored.path for stored in dataset.manifest.media}
    rows = 0
    for table in _row_groups(dataset, file, ["query", "positive", "negatives"]):
        rows += len(table)
        for items in (table["query"], table["positive"], pc.list_flatten(table["negatives"])):
            if (
                set(pc.struct_field(pc.list_flatten(pc.struct_field(items, "media")), "file").to_pylist())
                - media
            ):
                yield "a pair points to a media file that the manifest does not list"
    if rows != file.rows:
        yield f"it has {rows:,} rows, but should have {file.rows:,}"


def _check_counts(dataset: Dataset) -> Iterator[str]:
    manifest = dataset.manifest
    sources: list[tuple[str, SourceEntry | VisionEntry, int]] = [
        (f"source {name}", counts, sum(file.rows for file in files))
        for name, counts, files in manifest.by_source()[: len(manifest.sources)]
    ]
    if manifest.vision:
        sources.append(("vision", manifest.vision, sum(file.rows for file in manifest.samples)))
    for name, counts, rows in sources:
        if counts.read != counts.kept + (dropped := sum(counts.dropped.values())):
            yield f"{name}: {counts.read:,} read is not {counts.kept:,} kept plus {dropped:,} dropped"
        # A split by tail may cut one document of each file in two.
        extra_rows = counts.files + counts.members if manifest.settings["split"]["by"] == "tail" else 0
        if counts.kind == "chat":  # a conversation may give a sample for each answer
            extra_rows = rows
        if not counts.kept <= rows <= counts.kept + extra_rows:
            yield f"{name}: {counts.kept:,} were kept, but its shards have {rows:,} rows"
