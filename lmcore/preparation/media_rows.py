"""What loading vision samples and loading pairs share: rows that name pictures and clips, or hold their bytes."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

import xxhash

from lmcore.base.hashing import digest
from lmcore.chat.values import Media, kind_of
from lmcore.documents.bad_records import SetAside
from lmcore.documents.loading import LoadedUnit, LoadJob
from lmcore.documents.parts import MediaRef, Part
from lmcore.preparation.files import Files
from lmcore.sources.files import InputFile
from lmcore.sources.fingerprints import files_label
from lmcore.sources.readers import fault
from lmcore.sources.readers.records import Broken, Record, Request
from lmcore.sources.units import Unit, grouped
from lmcore.storage.jobs import UNWRITTEN
from lmcore.storage.store import Store
from lmcore.vision.rows import Loose, Table, caption_request, loose_rows

PART_ROWS = 8192
LOOSE_FILES_PER_JOB = 1024


@dataclass(frozen=True)
class MediaRowsJob(LoadJob):
    """Loads one table, or a group of loose media files with their captions."""

    loose: Loose

    @property
    def loose_clip_tokens(self) -> int:
        """The `max_tokens` of a clip that has little text beside it."""
        return 0

    def preview(self, store: Store) -> LoadedUnit:
        """Return a part with no rows that names the loose media, since those are known without reading."""
        media = []
        for file, _ in self.loose:
            kind = kind_of(file.name) or "image"
            max_tokens = self.loose_clip_tokens if kind == "video" else 0
            media.append((MediaRef(kind, file.name.strip(), max_tokens, None), 1))
        part = Part(
            file=UNWRITTEN,
            content="",
            row_groups=[],
            empty=0,
            text_bytes=0,
            media=tuple(media),
            media_sets=(tuple(range(len(media))),),
        )
        return LoadedUnit(parts=[part], set_aside=SetAside())


def media_units(source: str, files: Files, request: Request, reading: object) -> Iterator[tuple[Unit, Loose]]:
    """Yield a unit for each of a source's tables and each group of its loose media. `reading` goes into their keys."""
    fingerprints = files.fingerprints[source]
    tables, loose, _ = files.by_role[source]
    for table in tables:
        key = digest(reading, table.choices, fingerprints[table.name].checksum)
        yield Unit(key, source, files_label(source, [table]), (table,), request, table.size), ()
    for pairs in grouped(loose, lambda pair: (pair[0].name, LOOSE_FILES_PER_JOB)):
        content = [(media.name, fingerprints[caption.name] if caption else None) for media, caption in pairs]
        captions = tuple(caption for _, caption in pairs if caption)
        label, size = files_label(source, [media for media, _ in pairs]), sum(file.size for file in captions)
        yield Unit(digest(reading, content), source, label, captions, caption_request(request), size), pairs


def table_of_unit(unit: Unit) -> InputFile | None:
    """Return the table that one of those units reads, or None if it reads the captions of loose media."""
    return unit.files[0] if unit.request.whole_rows else None


def reads_captions(unit: Unit) -> bool:
    return not (unit.request.fields or unit.request.whole_rows)


class RowLoader:
    """Reads one job's rows. It sets the broken ones aside, and packs the files that a table holds as bytes."""

    def __init__(self, job: MediaRowsJob, store: Store, stack: ExitStack) -> None:
        self.job, self.store, self.stack = job, store, stack
        self.request = job.unit.request
        self.table = Table(file, self.request) if (file := table_of_unit(job.unit)) else None
        self.bad, self.masking = job.open_lists(store, stack)
        self._packed: dict[str, tuple[int, int]] = {}  # by checksum: offset, size
        self._pack: IO[bytes] | None = None

    @property
    def is_loose(self) -> bool:
        """Whether its text comes from files of their own, in which more is masked than in records."""
        return not self.table or self.table.is_archive

    def records(self, not_a_table: str) -> Iterator[tuple[InputFile, Record]]:
        """Yield each row, whose value is a dict. `not_a_table` is the error for a file of plain text."""
        try:
            for file, item in self.table or loose_rows(self.job.loose, self.request):
                if isinstance(item, Broken):
                    self.bad.add(self.job.unit.source, file, item)
                elif isinstance(item.value, dict):
                    yield file, item
                else:
                    raise fault(file, None, not_a_table)
        finally:
            for file in self.job.unit.files:
                file.check_unchanged()

    def ref(self, medium: Media, max_tokens: int = 0) -> MediaRef:
        kind, value = medium
        max_tokens = max_tokens if kind == "video" else 0
        if isinstance(value, str):
            return MediaRef(kind, value, max_tokens, None)
        checksum = xxhash.xxh3_128_hexdigest(value)
        if checksum not in self._packed:
            self._pack = self._pack or self.stack.enter_context(self.store.create(self.job.file(".pack")))
            self._packed[checksum] = (self._pack.tell(), len(value))
            self._pack.write(value)
        return MediaRef(kind, checksum, max_tokens, self._packed[checksum])

    def result(self, parts: list[Part], unused_keys: tuple[str, ...]) -> LoadedUnit:
        """Describe what was loaded. Call it once the stack has closed the files."""
        return LoadedUnit(
            parts=parts,
            set_aside=self.bad.result(),
            masked=self.masking.result(),
            passed_over=self.table.passed_over if self.table else {},
            pack=self.store.describe(self.job.file(".pack")) if self._packed else None,
            columns=tuple(self.table.columns if self.table else ()),
            unused_keys=unused_keys,
        )
