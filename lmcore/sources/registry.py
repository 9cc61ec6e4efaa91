"""The table of readers, from which the recipe's `format`, detection, reading and `init` all follow.

A reader's module is imported when its first file is read, so loading a recipe imports none of them.
"""

import pkgutil
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Reader:
    name: str  # the recipe's `format`
    # "module:function". It takes a Content and a Request, yields the items of readers/records.py,
    # and raises Unreadable for a fault of the whole file.
    function: str
    suffixes: tuple[str, ...] = ()  # in lower case
    magic: re.Pattern[bytes] | None = None  # the first bytes, which outrank the suffix
    is_binary: bool = False  # if so, no text encoding is checked or guessed
    # Whether its text is as people wrote it, and not records that someone prepared. Secrets are then masked by default.
    is_loose: bool = False

    @cached_property
    def read(self) -> Callable[..., Iterator[Any]]:
        return pkgutil.resolve_name(self.function)

    def recognizes(self, head: bytes) -> bool:
        return self.magic is not None and self.magic.match(head) is not None


_PACKAGE = "lmcore.sources.readers"
_ZIP_OR_LOCKED = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0")
READERS = {
    reader.name: reader
    for reader in (
        Reader("jsonl", f"{_PACKAGE}.json_lines:read", (".jsonl", ".ndjson", ".jsonlines", ".jl")),
        Reader("json", f"{_PACKAGE}.json_values:read", (".json",)),
        Reader("csv", f"{_PACKAGE}.delimited:read", (".csv",)),
        Reader("tsv", f"{_PACKAGE}.delimited:read", (".tsv", ".tab")),
        Reader(
            "parquet",
            f"{_PACKAGE}.columnar:read",
            (".parquet", ".pq"),
            re.compile(rb"PAR1\x15"),
            is_binary=True,
        ),
        Reader(
            "arrow",
            f"{_PACKAGE}.columnar:read",
            (".arrow", ".feather", ".arrows"),
            re.compile(rb"ARROW1\0\0|\xff\xff\xff\xff"),
            is_binary=True,
        ),
        Reader("tfrecord", f"{_PACKAGE}.tfrecord:read", (".tfrecord", ".tfrecords"), is_binary=True),
        Reader("wikiextractor", f"{_PACKAGE}.wikiextractor:read"),
        Reader(
            "excel",
            f"{_PACKAGE}.sheets:read",
            (".xlsx", ".xlsm", ".xls", ".ods"),
            _ZIP_OR_LOCKED,
            is_binary=True,
        ),
        Reader(
            "warc",
            f"{_PACKAGE}.warc:read",
            (".warc", ".wet"),
            re.compile(rb"WARC/\d\.\d+\r?\nWARC-"),
            is_binary=True,
            is_loose=True,
        ),
        # A page's bytes say which encoding they are in.
        Reader(
            "html", f"{_PACKAGE}.documents:read", (".html", ".htm", ".xhtml"), is_binary=True, is_loose=True
        ),
        Reader(
            "pdf",
            f"{_PACKAGE}.documents:read",
            (".pdf",),
            re.compile(rb"%PDF-\d"),
            is_binary=True,
            is_loose=True,
        ),
        Reader(
            "docx",
            f"{_PACKAGE}.documents:read",
            (".docx", ".docm"),
            _ZIP_OR_LOCKED,
            is_binary=True,
            is_loose=True,
        ),
        Reader(
            "epub", f"{_PACKAGE}.documents:read", (".epub",), _ZIP_OR_LOCKED, is_binary=True, is_loose=True
        ),
        Reader("notebook", f"{_PACKAGE}.notebooks:read", (".ipynb",), is_loose=True),
        Reader("text", f"{_PACKAGE}.plain_text:read", is_loose=True),
    )
}


def reader_for_suffix(suffix: str) -> Reader | None:
    for reader in READERS.values():
        if suffix in reader.suffixes:
            return reader
    return None
