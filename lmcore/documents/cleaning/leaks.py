"""Finding documents that share a long run of words with evaluation files."""

import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from lmcore.dataset.store import Store, StoredFile, open_store
from lmcore.documents.cleaning.english import per_document
from lmcore.documents.cleaning.settings import DecontaminateSettings
from lmcore.documents.cleaning.shingles import shingles, word_hashes
from lmcore.documents.files import InputFile
from lmcore.documents.readers import fault, file_format, read_records
from lmcore.documents.readers.fields import document_text
from lmcore.documents.readers.records import Broken, Record, Request
from lmcore.errors import InputError

RECORDS_AT_ONCE = 1024


class Index(StoredFile):
    too_short: int = 0  # items that cannot match anything


@dataclass(frozen=True)
class IndexJob:
    store: Store
    key: str
    files: Sequence[InputFile]
    settings: DecontaminateSettings
    label = ""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def record_name(self) -> str:
        return f"cache/clean/{self.key}.json"


def write_index(job: IndexJob) -> Index:
    store, settings, name, short = job.store, job.settings, f"cache/clean/{job.key}.npy", 0
    texts, found = _texts(job.files, settings), [np.zeros(0, np.uint64)]
    while batch := list(islice(texts, RECORDS_AT_ONCE)):
        offsets, hashes = shingles(word_hashes(pa.array(batch, pa.large_string())), settings.ngram)
        found.append(hashes)
        short += int((np.diff(offsets) == 0).sum())
    if not len(index := np.unique(np.concatenate(found))):
        raise InputError(
            f"clean.decontaminate: no text in its files has {settings.ngram} words, so nothing could match. "
            "Lower its `ngram`."
        )
    with store.create(name) as file:
        np.save(file, index)
    written = Index(**store.describe(name).model_dump(), too_short=short)
    store.save_record(job.record_name, written)
    return written


def _texts(files: Sequence[InputFile], settings: DecontaminateSettings) -> Iterator[str]:
    request = Request(
        settings.text,
        settings.format,
        settings.encoding,
        None,
        settings.quotes,
        whole_rows=True,
        records=settings.records,
    )
    for file in files:
        # A table may have no header, as MMLU's have not, and reading it as text loses no row to one.
        headless = not settings.text and file_format(file, request)[0] in ("csv", "tsv")
        for item in read_records(file, replace(request, format="text") if headless else request):
            if isinstance(item, Record):
                value = (
                    item.value
                    if settings.text or not isinstance(item.value, dict)
                    else {"": list(_strings(item.value))}
                )
                text = document_text(Record(item.line, value), settings.text or [""])
                if isinstance(text, bytes):
                    yield text.decode()
                    continue
                item = text
            if isinstance(item, Broken):
                raise fault(file, *item)
        file.check_unchanged()


def _strings(value: Any) -> Iterator[str | bytes]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, bytes):
        yield value.decode(errors="ignore")
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


@functools.lru_cache(maxsize=1)
def _index(root: str, name: str, checksum: str) -> np.ndarray:
    return np.load(io.BytesIO(open_store(root).read(name)))


def leaking(store: Store, index: StoredFile, ngram: int, text: pa.LargeStringArray) -> np.ndarray:
    known = _index(store.root, index.path, index.checksum)
    offsets, hashes = shingles(word_hashes(text), ngram)
    return per_document(known[np.searchsorted(known, hashes).clip(max=len(known) - 1)] == hashes, offsets) > 0
