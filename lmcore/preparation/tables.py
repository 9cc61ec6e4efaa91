"""Reading tables and captioned folders into cached samples, which name their media but do not decode it."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import xxhash

from lmcore.base.errors import quoted_names
from lmcore.chat.keys import OtherKeys
from lmcore.chat.names import URL, shown
from lmcore.chat.rows import USUAL_NAMES, Draft, names_for, parse_row
from lmcore.chat.turns import Kind, Turn, texts_of
from lmcore.chat.values import RowError, kind_of, several
from lmcore.documents.loading import BadRecords
from lmcore.sources.files import InputFile
from lmcore.sources.fingerprints import name_files
from lmcore.sources.readers import fault, file_format, read_records
from lmcore.sources.readers.fields import MISSING, lookup, matching
from lmcore.sources.readers.records import Broken, Record, Request
from lmcore.storage.store import Store, Stored, StoredFile
from lmcore.vision.labels import class_names, named
from lmcore.vision.layout import max_clip_tokens, with_instruction
from lmcore.vision.settings import VisionSettings

SOURCE = "vision"
TABLE_VERSION = 2  # raise it when the same rows would give other samples
PART_SAMPLES = 8192
MOST_COLUMNS = 100
NAN_CELLS = ("nan", "NaN", "<NA>")


class MediaRef(NamedTuple):
    kind: Kind
    name: str  # the path as the table gives it, or the checksum of bytes that it holds
    room: int  # the tokens that a clip may take; 0 for a picture
    stored: tuple[int, int] | None  # where those bytes are in the unit's pack: offset, size


class CachedSample(NamedTuple):
    path: str
    line: int
    turns: list[Turn]
    media: list[int]  # places in its part's list


class SamplePart(Stored):
    file: StoredFile
    samples: int
    text_bytes: int
    media: list[tuple[MediaRef, int]]  # each with the line that first names it
    media_sets: list[tuple[int, ...]]  # each different `media` that its samples have


class LoadedTable(Stored):
    parts: list[SamplePart]
    pack: StoredFile | None
    columns: list[str]
    unused_keys: list[str]  # of messages
    empty: int
    broken: int
    broken_file: StoredFile | None
    first_fault: str | None

    @property
    def files(self) -> list[StoredFile]:
        return [part.file for part in self.parts] + [file for file in (self.pack, self.broken_file) if file]


@dataclass(frozen=True)
class TableJob:
    """One table, or a group of loose media files with their captions."""

    store: Store
    key: str
    settings: VisionSettings
    skip_bad_records: bool
    table: InputFile | None
    loose: Sequence[tuple[InputFile, InputFile | None]] = ()

    @property
    def files(self) -> list[InputFile]:
        """Those that it reads."""
        return [self.table] if self.table else [caption for _, caption in self.loose if caption]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def label(self) -> str:
        return name_files(SOURCE, [self.table] if self.table else [media for media, _ in self.loose])

    @property
    def record_name(self) -> str:
        return f"cache/samples/{self.key}.json"


def load_table(job: TableJob) -> LoadedTable:
    with ExitStack() as stack:
        reader = _Reader(job, stack)
        samples = reader.samples()
        parts: list[SamplePart] = []
        while batch := list(itertools.islice(samples, PART_SAMPLES)):
            parts.append(_write_part(job.store, f"cache/samples/{job.key}-{len(parts)}.jsonl", batch))
    bad = reader.bad
    loaded = LoadedTable(
        parts=parts,
        pack=job.store.describe(reader.pack_name) if reader.packed else None,
        columns=list(reader.columns),
        unused_keys=list(reader.unused_keys)[:MOST_COLUMNS],
        empty=reader.empty,
        broken=bad.count,
        broken_file=bad.describe(),
        first_fault=bad.first,
    )
    job.store.save_record(job.record_name, loaded)
    return loaded


def as_planned(job: TableJob) -> LoadedTable:
    """What loading a job would say about its media, as far as that is known without loading it."""
    room = max_clip_tokens([], ["video"], job.settings)
    kinds = [(kind_of(media.name) or "image", media.name.strip()) for media, _ in job.loose]
    media = [(MediaRef(kind, name, room * (kind == "video"), None), 1) for kind, name in kinds]
    part = SamplePart(
        file=StoredFile(path="", bytes=0, checksum=""), samples=0, text_bytes=0, media=media, media_sets=[]
    )
    return LoadedTable(
        parts=[part],
        pack=None,
        columns=[],
        unused_keys=[],
        empty=0,
        broken=0,
        broken_file=None,
        first_fault=None,
    )


def read_samples(store: Store, part: SamplePart) -> Iterator[CachedSample]:
    for text in store.read(part.file.path).splitlines():
        path, line, turns, media = json.loads(text)
        yield CachedSample(path, line, [Turn(*turn) for turn in turns], media)


def _write_part(
    store: Store, name: str, samples: list[tuple[str, int, list[Turn], list[MediaRef]]]
) -> SamplePart:
    places: dict[MediaRef, tuple[int, int]] = {}  # place, first line
    sets: dict[tuple[int, ...], None] = {}
    size = 0
    with store.create(name) as file:
        for path, line, turns, media in samples:
            numbers = [places.setdefault(ref, (len(places), line))[0] for ref in media]
            sets[tuple(numbers)] = None
            file.write(json.dumps([path, line, turns, numbers]).encode() + b"\n")
            size += sum(len(text.encode()) for text in texts_of(turns))
    first_lines = [(ref, line) for ref, (_, line) in places.items()]
    return SamplePart(
        file=store.describe(name),
        samples=len(samples),
        text_bytes=size,
        media=first_lines,
        media_sets=list(sets),
    )


class _Reader:
    def __init__(self, job: TableJob, stack: ExitStack) -> None:
        self.job, self.stack = job, stack
        self.bad = BadRecords(job.store, f"cache/samples/{job.key}-bad.jsonl", job.skip_bad_records, stack)
        self.pack_name = f"cache/samples/{job.key}.pack"
        self.packed: dict[str, tuple[int, int]] = {}
        self.columns: dict[str, None] = {}
        self.unused_keys: dict[str, None] = {}
        self.empty = 0
        self._pack: IO[bytes] | None = None

    def samples(self) -> Iterator[tuple[str, int, list[Turn], list[MediaRef]]]:
        settings = self.job.settings
        try:
            for file, item in self._table_rows(self.job.table) if self.job.table else self._loose_rows():
                try:
                    if isinstance(item, Broken):
                        raise RowError(item.reason)
                    drafts = self._drafts(item.value)
                except RowError as error:
                    self.bad.add(SOURCE, file, Broken(item.line, str(error)))
                    continue
                self.empty += not drafts
                for turns, media in drafts:
                    turns = with_instruction(turns, settings)
                    room = max_clip_tokens(turns, [kind for kind, _ in media], settings)
                    yield file.name, item.line, turns, [self._ref(kind, value, room) for kind, value in media]
        finally:
            for file in self.job.files:
                file.check_unchanged()

    def _drafts(self, row: dict[str, Any]) -> list[Draft]:
        if not self.job.table:
            return parse_row(row, {})
        keys = OtherKeys()
        drafts = parse_row(self._values_of(row), self.job.settings.columns, keys)
        if keys.refusals:
            raise RowError(keys.refusals[0])
        self.unused_keys.update(dict.fromkeys(keys.unused))
        # Refused before it is cached, since a URL may hold a password.
        for _, value in (given for draft in drafts for given in draft.media):
            if isinstance(value, str) and URL.match(value):
                raise RowError(
                    f"{shown(value)!r} is a URL, and lmcore fetches none from a table. Download it, and give its path"
                )
        return drafts

    def _values_of(self, row: dict[str, Any]) -> dict[str, Any]:
        """Undo what the table's format did to its values."""
        # A CSV cell has no type, so NaN there cannot be told from the word. Elsewhere it can.
        missing = [key for key, value in row.items() if isinstance(value, str) and value in NAN_CELLS]
        if missing and self._table_format in ("csv", "tsv"):
            row = row | dict.fromkeys(missing)
        for column in (column for name in self._text_columns for column in matching(name, row)):
            numbered = any(isinstance(one, int) for one in several(row[column]))
            if numbered and column in self._class_names:
                row = row | {column: named(row[column], self._class_names[column])}
        return row

    @functools.cached_property
    def _text_columns(self) -> list[str]:
        return [name for role in ("text", "prompt") for name in names_for(role, self.job.settings.columns)]

    @functools.cached_property
    def _table_format(self) -> str:
        assert self.job.table
        return file_format(self.job.table, self._request)[0]

    @functools.cached_property
    def _class_names(self) -> dict[str, list[str]]:
        assert self.job.table
        return class_names(self.job.table, self._table_format)

    @functools.cached_property
    def _request(self) -> Request:
        settings = self.job.settings
        fields = tuple(name for role in USUAL_NAMES for name in names_for(role, settings.columns))
        return Request.of(settings, fields, whole_rows=True)

    def _table_rows(self, table: InputFile) -> Iterator[tuple[InputFile, Record | Broken]]:
        settings = self.job.settings
        unseen = dict(settings.columns)
        for item in read_records(table, self._request):
            assert isinstance(item, Record | Broken)
            if isinstance(item, Record):
                if not isinstance(item.value, dict):
                    raise fault(
                        table,
                        None,
                        "this is plain text, not a table. Set vision.format, or narrow vision.path",
                    )
                self.columns.update(dict.fromkeys(itertools.islice(item.value, MOST_COLUMNS)))
                unseen = {role: name for role, name in unseen.items() if lookup(item.value, name) is MISSING}
            yield table, item
        if unseen and self.columns:
            reason = f"vision.columns names {quoted_names(unseen.values())}. "
            reason += f"Columns found: {quoted_names(self.columns)}"
            raise fault(table, None, reason)

    def _loose_rows(self) -> Iterator[tuple[InputFile, Record | Broken]]:
        request = Request(format="text", encoding=self.job.settings.encoding)
        for media, caption in self.job.loose:
            items = list(read_records(caption, request)) if caption else []
            if caption and (broken := next((item for item in items if isinstance(item, Broken)), None)):
                yield caption, broken
                continue
            pieces = [item.value for item in items if isinstance(item, Record)]
            text = b"".join(pieces).decode(errors="surrogateescape").strip()
            yield media, Record(1, {kind_of(media.name): media.name, "text": text})

    def _ref(self, kind: Kind, value: str | bytes, room: int) -> MediaRef:
        room = room if kind == "video" else 0
        if isinstance(value, str):
            return MediaRef(kind, value, room, None)
        checksum = xxhash.xxh3_128_hexdigest(value)
        if checksum not in self.packed:
            self._pack = self._pack or self.stack.enter_context(self.job.store.create(self.pack_name))
            self.packed[checksum] = (self._pack.tell(), len(value))
            self._pack.write(value)
        return MediaRef(kind, checksum, room, self.packed[checksum])
