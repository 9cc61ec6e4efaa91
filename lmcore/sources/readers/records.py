"""What a reader is asked for, and what it yields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa

from lmcore.sources.extraction.pool import Call
from lmcore.sources.settings import FileSettings

SKIP_HINT = ". Mend it, or set `bad_records: skip` to set it aside"

MAX_RECORD_BYTES = 256 << 20
BATCH_BYTES = 4 << 20
TOP_LEVEL = "."  # as `records`: each top-level object of a JSON file is one record
# For each field: the message for the first record that lacks it, or None once a record has it.
Absent = dict[str, str | None]
Quotes = bool | Literal["backslash"]


@dataclass(frozen=True)
class Request:
    """What to read from a file, and how. Its fields are part of cache keys."""

    fields: tuple[str, ...] = ("text",)
    format: str = "auto"
    encoding: str = "utf-8"
    separator: str | None = None
    quotes: Quotes = True
    metadata: tuple[str, ...] = ()  # fields that filters test, where a record has them
    keep: tuple[str, ...] = ()  # fields for the shards and exports, likewise
    # Yield every field as Python values. A table then needs only one of `fields`, if any are named.
    whole_rows: bool = False
    records: str | None = None  # where a JSON file keeps its records, if the recipe says
    # For a chat source: the columns that may hold each part of a conversation.
    chat_columns: dict[str, tuple[str, ...]] | None = None

    @classmethod
    def of(cls, settings: FileSettings, fields: tuple[str, ...], **others: Any) -> Self:
        return cls(
            fields,
            settings.format,
            settings.encoding,
            quotes=settings.quotes,
            records=settings.records,
            **others,
        )

    @property
    def wants_one_field(self) -> bool:
        """Whether a reader may yield `Texts`, which hold nothing but one field's text."""
        return len(self.fields) == 1 and not (self.whole_rows or self.metadata or self.keep or self.records)


class Span(NamedTuple):
    """A part of a file that can be read alone: bytes of JSON Lines, or row groups of Parquet."""

    format: str
    start: int
    end: int
    first_line: int


class Record(NamedTuple):
    line: int  # counted from 1; the row, in formats without lines
    value: Any  # a mapping of fields, or the text itself


class Texts(NamedTuple):
    """Many documents at once, already valid UTF-8."""

    lines: np.ndarray
    text: pa.LargeStringArray


class Broken(NamedTuple):
    """A record that cannot be used, after which reading can go on."""

    line: int
    reason: str


class Pending(NamedTuple):
    """A document whose text a child process has yet to extract."""

    line: int
    call: Call  # whose first argument is the document's bytes
    fields: dict[str, Any] | None = None  # of a crawled page, which become a record with its text

    @property
    def size(self) -> int:
        return len(self.call.arguments[0])


class Dropped(NamedTuple):
    """A sound document that has no text to give, such as a scan. It is counted, and stops nothing."""

    line: int
    reason: str  # one of those in extraction/failures.py


class PassedOver(NamedTuple):
    """All that a file yields if its content, or its name in an archive, shows that it is not data."""

    reason: str


Item = Record | Texts | Broken | Pending | Dropped | PassedOver


class Unreadable(Exception):
    """A fault of the whole file, which skipping records cannot get past."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class UnclearRecords(Unreadable):
    """A JSON file that could keep its records in several places."""

    def __init__(self, reason: str, candidates: Sequence[str]) -> None:
        super().__init__(reason)
        self.candidates = candidates  # values for `records`, the likeliest first


TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
UNDECODABLE = (
    "its bytes are not valid in the source's encoding. Set `encoding` to the one the file was saved in, "
    "such as gb18030 (GBK), big5, shift_jis or windows-1252"
)
