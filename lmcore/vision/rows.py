"""The rows that name pictures and clips: those of a table, of an archive of samples, or of a captioned folder."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lmcore.chat.values import as_list, kind_of
from lmcore.sources.files import InputFile
from lmcore.sources.readers import file_format, read_records
from lmcore.sources.readers.fields import matching
from lmcore.sources.readers.records import Broken, PassedOver, Record, Request
from lmcore.vision import webdataset
from lmcore.vision.labels import class_names, named

MAX_COLUMNS = 100
NAN_CELLS = ("nan", "NaN", "<NA>")

Loose = Sequence[tuple[InputFile, InputFile | None]]  # each picture or clip, with its caption's file
Row = tuple[InputFile, Record | Broken]


def caption_request(request: Request) -> Request:
    """Return how to read the captions of loose media, in a source whose tables are read by `request`."""
    return Request((), format="text", encoding=request.encoding, metadata=request.metadata)


def loose_rows(loose: Loose, request: Request) -> Iterator[Row]:
    """Yield a row for each picture or clip, with its name and its caption."""
    for media, caption in loose:
        items = list(read_records(caption, request)) if caption else []
        if caption and (broken := next((item for item in items if isinstance(item, Broken)), None)):
            yield caption, broken
            continue
        pieces = [item.value for item in items if isinstance(item, Record)]
        text = b"".join(pieces).decode(errors="surrogateescape").strip()
        yield media, Record(1, {kind_of(media.name): media.name, "text": text})


class Table:
    """A table, or an archive of pictures and clips with their captions. Iterating yields its rows."""

    def __init__(self, file: InputFile, request: Request) -> None:
        self.file, self.request = file, request
        self.columns: dict[str, None] = {}  # that its rows have had
        self.passed_over: dict[str, str] = {}  # why, for members of an archive

    @functools.cached_property
    def is_archive(self) -> bool:
        return webdataset.holds_media(self.file, self.request)

    def __iter__(self) -> Iterator[Row]:
        if self.is_archive:
            for member, sample in webdataset.read_samples(self.file, self.request):
                if isinstance(sample, PassedOver):
                    self.passed_over[member.name] = sample.reason
                else:
                    yield member, sample
            return
        for item in read_records(self.file, self.request):
            assert isinstance(item, Record | Broken)
            if isinstance(item, Record) and isinstance(item.value, dict):
                self.columns.update(dict.fromkeys(itertools.islice(item.value, MAX_COLUMNS)))
            yield self.file, item

    def values_of(self, row: dict[str, Any], text_columns: Iterable[str]) -> dict[str, Any]:
        """Undo what the table's format did to its values. In `text_columns`, a class gets its name."""
        # A CSV cell has no type, so NaN there cannot be told from the word. Elsewhere it can.
        missing = [key for key, value in row.items() if isinstance(value, str) and value in NAN_CELLS]
        if missing and self.format in ("csv", "tsv"):
            row = row | dict.fromkeys(missing)
        for column in (column for name in text_columns for column in matching(name, row)):
            numbered = any(isinstance(value, int) for value in as_list(row[column]))
            if numbered and column in self._class_names:
                row = row | {column: named(row[column], self._class_names[column])}
        return row

    @functools.cached_property
    def format(self) -> str:
        return file_format(self.file, self.request)[0]

    @functools.cached_property
    def _class_names(self) -> dict[str, list[str]]:
        return class_names(self.file, self.format)
