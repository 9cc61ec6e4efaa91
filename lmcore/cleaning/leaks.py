"""Finding documents that share a long run of words with evaluation files, or hold a short item whole."""

import csv
import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.cleaning.english import per_document
from lmcore.cleaning.reasons import FILTER_VERSION
from lmcore.cleaning.settings import DEFAULT_NGRAM, DecontaminateSettings
from lmcore.cleaning.shingles import shingles, shingles_of_sizes, word_hashes
from lmcore.documents.items import from_json_lines, whole_text
from lmcore.sources.files import InputFile
from lmcore.sources.readers import fault, file_format, never_found, read_records, with_optional_fields
from lmcore.sources.readers.fields import document_text, lookup
from lmcore.sources.readers.records import Absent, Broken, Record, Request
from lmcore.sources.units import READER_VERSION
from lmcore.storage.jobs import CachedJob, JobResult
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store, StoredFile

RECORDS_AT_ONCE = 1024
MIN_WORDS = 5  # a shorter item, such as "None of the above", is in documents that never saw it
QUESTION_NAMES = ("question", "query", "prompt", "problem", "goal", "instruction", "input")
SIEVE_BITS = 24


class Index(JobResult):
    """The sorted hashes of the evaluation files' runs of words."""

    file: StoredFile
    sizes: tuple[int, ...] = ()  # in words, of the runs that it holds
    too_short: int = 0  # items that cannot match anything


class _Item(NamedTuple):
    text: str
    quotable: list[str]  # what a document may quote alone: a record's question or longest field, or a line


@dataclass(frozen=True)
class IndexJob(CachedJob[Index]):
    name, folder, result_type = "index evaluation files", "clean", Index

    sets: Sequence[StoredFile]  # the recipe's `evaluate`, loaded
    inputs: Sequence[InputFile] = ()  # the files of clean.decontaminate
    checksums: Sequence[str] = ()
    settings: DecontaminateSettings | None = None

    @property
    def key(self) -> str:
        settings = self.settings.model_dump(exclude={"path"}) if self.settings else None
        sets = [file.checksum for file in self.sets]
        members = [file.members for file in self.inputs if file.members]
        return digest(
            "leaks", FILTER_VERSION, READER_VERSION, sorted(self.checksums), members, settings, sorted(sets)
        )

    @property
    def size(self) -> int:
        return sum(file.size for file in self.inputs)

    def run(self, store: Store) -> Index:
        items = _items_of_sets(store, self.sets)
        if self.settings:
            items = chain(items, _items(self.inputs, self.settings))
        ngram = self.settings.ngram if self.settings else DEFAULT_NGRAM
        hashes, sizes, too_short = _hash_runs(items, ngram)
        if self.settings and not len(hashes):
            raise InputError(
                f"clean.decontaminate: no text in its files has {min(MIN_WORDS, ngram)} words, so nothing could match."
            )
        with store.create(self.file(".npy")) as file:
            np.save(file, hashes)
        return Index(file=store.describe(self.file(".npy")), sizes=tuple(sorted(sizes)), too_short=too_short)

    def preview(self, store: Store) -> Index:
        # No cached verdict was made with this checksum, so every part counts as still to be filtered.
        return Index(file=StoredFile(path="", bytes=0, checksum=self.key))


def _hash_runs(items: Iterator[_Item], ngram: int) -> tuple[np.ndarray, set[int], int]:
    """Return the sorted hashes of the items' runs of words, the runs' sizes, and how many items are too short."""
    found = [np.zeros(0, np.uint64)]
    sizes, too_short = {ngram}, 0
    while batch := list(islice(items, RECORDS_AT_ONCE)):
        texts = [item.text for item in batch] + [text for item in batch for text in item.quotable]
        words = word_hashes(pa.array(texts, pa.large_string()))
        counts = np.diff(words.offsets)
        found.append(shingles(words, ngram).values)
        short_sizes = sorted(set(range(MIN_WORDS, ngram)).intersection(counts.tolist()))
        for size, runs in zip(short_sizes, shingles_of_sizes(words, short_sizes), strict=False):
            found.append(runs.values[runs.offsets[:-1][counts == size]])
        sizes.update(short_sizes)
        too_short += int((counts[: len(batch)] < min(MIN_WORDS, ngram)).sum())
    return np.unique(np.concatenate(found)), sizes, too_short


def _items_of_sets(store: Store, sets: Sequence[StoredFile]) -> Iterator[_Item]:
    for file in sets:
        for item in from_json_lines(store.read(file.path)):
            if isinstance(item, str):
                yield _Item(item, [])
            else:
                yield _Item(whole_text(item), [item.context, item.context + item.answers[item.gold]])


def _items(files: Sequence[InputFile], settings: DecontaminateSettings) -> Iterator[_Item]:
    request = Request.of(settings, settings.text, whole_rows=True)
    absent: Absent = {}
    for file in files:
        # A table may have no header, as MMLU's have not, and reading it as text loses no row to one.
        headless = not settings.text and file_format(file, request)[0] in ("csv", "tsv")
        records = read_records(file, replace(request, format="text") if headless else request)
        for item in with_optional_fields(records, settings.text, absent):
            if isinstance(item, Broken):
                raise fault(file, *item)
            assert isinstance(item, Record)
            if settings.text or not isinstance(item.value, dict):
                text = document_text(item, settings.text or [""])
            else:
                text = document_text(Record(item.line, {"": list(_strings(item.value))}), [""])
            if isinstance(text, Broken):
                raise fault(file, *text)
            decoded = text.decode()
            yield _Item(decoded, _quotable(item.value, decoded, settings.text, headless))
        file.check_unchanged()
    if reason := never_found([absent]):
        raise InputError(f"In clean.decontaminate, {reason}.")


def _quotable(value: Any, text: str, fields: Sequence[str], is_table: bool) -> list[str]:
    """Return the pieces of an item that a document may quote alone: its question, but not a choice."""
    if isinstance(value, dict):
        texts = [inner for inner in value.values() if isinstance(inner, str)]
        named = [
            inner for field in fields or QUESTION_NAMES if isinstance(inner := lookup(value, field), str)
        ]
        return named if fields else [max(texts, key=len, default=""), *named]
    if is_table:
        rows = csv.reader(text.splitlines(), delimiter="\t" if "\t" in text.partition("\n")[0] else ",")
        return [max(row, key=len) for row in rows if row]
    return text.splitlines()


def _strings(value: Any) -> Iterator[str | bytes]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, bytes):
        yield value.decode(errors="ignore")
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


@functools.lru_cache(maxsize=1)
def _index(root: str, name: str, checksum: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted hashes, and a table of their first bits that rules most others out faster than a search."""
    known = np.load(io.BytesIO(open_store(root).read(name)))
    sieve = np.zeros(1 << SIEVE_BITS, bool)
    sieve[known >> np.uint64(64 - SIEVE_BITS)] = True
    return known, sieve


def leaking(store: Store, index: Index, text: pa.LargeStringArray) -> np.ndarray:
    """Return which of the texts hold a run of words that is in the index."""
    known, sieve = _index(store.root, index.file.path, index.file.checksum)
    leaks = np.zeros(len(text), bool)
    for offsets, hashes in shingles_of_sizes(word_hashes(text), index.sizes):
        found = sieve[hashes >> np.uint64(64 - SIEVE_BITS)]
        suspects = hashes[found]
        found[found] = known[np.searchsorted(known, suspects).clip(max=len(known) - 1)] == suspects
        leaks |= per_document(found, offsets) > 0
    return leaks
