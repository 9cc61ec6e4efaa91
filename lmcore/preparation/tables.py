"""Reading tables and captioned folders into cached samples, which name their media but do not decode it."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import xxhash

from lmcore.base.errors import quoted_names
from lmcore.base.hashing import digest
from lmcore.chat.keys import OtherKeys
from lmcore.chat.names import URL, public_name
from lmcore.chat.rows import USUAL_NAMES, Draft, names_for, parse_row
from lmcore.chat.turns import Kind, Turn
from lmcore.chat.values import RowError, as_list, kind_of
from lmcore.documents.bad_records import SetAside
from lmcore.documents.loading import LoadedUnit, LoadJob
from lmcore.documents.parts import MediaRef, Part
from lmcore.documents.samples import Conversation, write_sample_part
from lmcore.preparation.files import Files
from lmcore.recipe import Recipe
from lmcore.sources.files import InputFile
from lmcore.sources.fingerprints import files_label
from lmcore.sources.readers import fault, file_format, read_records
from lmcore.sources.readers.fields import MISSING, lookup, matching, metadata_text
from lmcore.sources.readers.records import Broken, PassedOver, Record, Request
from lmcore.sources.units import READER_VERSION, Unit, grouped
from lmcore.storage.jobs import UNWRITTEN
from lmcore.storage.store import Store
from lmcore.vision import webdataset
from lmcore.vision.labels import class_names, named
from lmcore.vision.layout import max_clip_tokens, with_instruction
from lmcore.vision.settings import VISION, VisionSettings

TABLE_VERSION = 3  # raise it when the same rows would give other samples
PART_SAMPLES = 8192
LOOSE_FILES_PER_JOB = 1024
MAX_COLUMNS = 100
NAN_CELLS = ("nan", "NaN", "<NA>")
# These settings act on later stages, so changing one reads no table again.
SETTINGS_NOT_IN_KEY = {
    "path",
    "root",
    "fps",
    "groups",
    "timestamps",
    "append_end_of_text",
    "weight",
    "filters",
}


@dataclass(frozen=True)
class TableJob(LoadJob):
    """Loads one table, or a group of loose media files with their captions."""

    name, folder = "load samples", "samples"

    settings: VisionSettings
    loose: Sequence[tuple[InputFile, InputFile | None]] = ()

    def run(self, store: Store) -> LoadedUnit:
        with ExitStack() as stack:
            reader = _Reader(self, store, stack)
            samples = reader.samples()
            parts: list[Part] = []
            while batch := list(itertools.islice(samples, PART_SAMPLES)):
                parts.append(write_sample_part(store, self.file(f"-{len(parts)}"), batch))
        return LoadedUnit(
            parts=parts,
            set_aside=reader.bad.result(),
            masked=reader.masking.result(),
            passed_over=reader.passed_over,
            pack=store.describe(self.file(".pack")) if reader.packed else None,
            columns=tuple(reader.columns),
            unused_keys=tuple(reader.unused_keys)[:MAX_COLUMNS],
        )

    def preview(self, store: Store) -> LoadedUnit:
        """Return a part with no rows that names the loose media, since those are known without reading."""
        max_tokens = max_clip_tokens([], ["video"], self.settings)
        media = []
        for file, _ in self.loose:
            kind = kind_of(file.name) or "image"
            media.append((MediaRef(kind, file.name.strip(), max_tokens if kind == "video" else 0, None), 1))
        sets = (tuple(range(len(media))),)
        part = Part(
            file=UNWRITTEN,
            content="",
            row_groups=[],
            empty=0,
            text_bytes=0,
            media=tuple(media),
            media_sets=sets,
        )
        return LoadedUnit(parts=[part], set_aside=SetAside())


def table_jobs(recipe: Recipe, settings: VisionSettings, files: Files) -> list[TableJob]:
    fingerprints = files.fingerprints[VISION]
    metadata = recipe.clean.metadata_fields if settings.filters else ()
    reading = READER_VERSION, TABLE_VERSION, settings.model_dump(exclude=SETTINGS_NOT_IN_KEY), metadata
    fields = tuple(name for role in USUAL_NAMES for name in names_for(role, settings.columns))
    table_request = Request.of(settings, fields, whole_rows=True, metadata=metadata)
    caption_request = Request((), format="text", encoding=settings.encoding, metadata=metadata)
    skip = recipe.bad_records == "skip"
    tables, loose, _ = files.vision
    jobs = []
    for table in tables:
        key = digest(reading, table.choices, fingerprints[table.name].checksum)
        unit = Unit(key, VISION, files_label(VISION, [table]), (table,), table_request, table.size)
        jobs.append(TableJob(unit, skip, recipe.clean.masks, recipe.extraction_processes, settings))
    for pairs in grouped(loose, lambda pair: (pair[0].name, LOOSE_FILES_PER_JOB)):
        content = [(media.name, fingerprints[caption.name] if caption else None) for media, caption in pairs]
        captions = tuple(caption for _, caption in pairs if caption)
        label, size = files_label(VISION, [media for media, _ in pairs]), sum(file.size for file in captions)
        unit = Unit(digest(reading, content), VISION, label, captions, caption_request, size)
        jobs.append(TableJob(unit, skip, recipe.clean.masks, recipe.extraction_processes, settings, pairs))
    return jobs


def table_of_unit(unit: Unit) -> InputFile | None:
    """Return the table that a unit of vision reads, or None if it reads the captions of loose media."""
    return unit.files[0] if unit.request.whole_rows else None


def reads_captions(unit: Unit) -> bool:
    return unit.source == VISION and not unit.request.fields


def columns_of(tables: Iterable[LoadedUnit]) -> list[str]:
    return list(dict.fromkeys(column for table in tables for column in table.columns))


class _Reader:
    def __init__(self, job: TableJob, store: Store, stack: ExitStack) -> None:
        self.job, self.store, self.stack = job, store, stack
        self.table, self.request = table_of_unit(job.unit), job.unit.request
        self.bad, self.masking = job.open_lists(store, stack)
        self.passed_over: dict[str, str] = {}
        self.packed: dict[str, tuple[int, int]] = {}  # by checksum: offset, size
        self.columns: dict[str, None] = {}
        self.unused_keys: dict[str, None] = {}
        self._pack: IO[bytes] | None = None

    def samples(self) -> Iterator[Conversation]:
        settings = self.job.settings
        try:
            for file, item in self._rows():
                try:
                    if isinstance(item, Broken):
                        raise RowError(item.reason)
                    drafts = self._drafts(item.value)
                except RowError as error:
                    self.bad.add(VISION, file, Broken(item.line, str(error)))
                    continue
                metadata = {field: metadata_text(item, field) for field in self.request.metadata}
                if not drafts:
                    yield Conversation(file.name, item.line, [], [], metadata)
                for turns, media in drafts:
                    turns = with_instruction(
                        [self._masked(turn, file, item.line) for turn in turns], settings
                    )
                    max_tokens = max_clip_tokens(turns, [kind for kind, _ in media], settings)
                    refs = [self._ref(kind, value, max_tokens) for kind, value in media]
                    yield Conversation(file.name, item.line, turns, refs, metadata)
        finally:
            for file in self.job.unit.files:
                file.check_unchanged()

    def _rows(self) -> Iterator[tuple[InputFile, Record | Broken]]:
        if not self.table:
            return self._loose_rows()
        return self._archive_rows(self.table) if self._holds_media else self._table_rows(self.table)

    @functools.cached_property
    def _holds_media(self) -> bool:
        return self.table is not None and webdataset.holds_media(self.table, self.request)

    def _masked(self, turn: Turn, file: InputFile, line: int) -> Turn:
        # A caption in a file of its own is loose text.
        is_loose = not self.table or self._holds_media
        return turn._replace(content=self.masking.value(turn.content, file.name, line, is_loose))

    def _drafts(self, row: dict[str, Any]) -> list[Draft]:
        if not self.table:
            return parse_row(row, {})
        if self._holds_media:
            # A sample's JSON has many other fields, which count only if the recipe names them.
            named = {role: lookup(row, name) for role, name in self.job.settings.columns.items()}
            usual = {role: row[role] for role in ("image", "video", "text") if role in row}
            return parse_row(
                usual | {role: value for role, value in named.items() if value is not MISSING}, {}
            )
        keys = OtherKeys()
        drafts = parse_row(self._values_of(row), self.job.settings.columns, keys)
        if keys.refusals:
            raise RowError(keys.refusals[0])
        self.unused_keys.update(dict.fromkeys(keys.unused))
        # Refused before it is cached, since a URL may hold a password.
        for _, value in (given for draft in drafts for given in draft.media):
            if isinstance(value, str) and URL.match(value):
                raise RowError(
                    f"{public_name(value)!r} is a URL, and lmcore fetches none from a table. "
                    "Download it, and give its path"
                )
        return drafts

    def _values_of(self, row: dict[str, Any]) -> dict[str, Any]:
        """Undo what the table's format did to its values."""
        # A CSV cell has no type, so NaN there cannot be told from the word. Elsewhere it can.
        missing = [key for key, value in row.items() if isinstance(value, str) and value in NAN_CELLS]
        if missing and self._table_format in ("csv", "tsv"):
            row = row | dict.fromkeys(missing)
        for column in (column for name in self._text_columns for column in matching(name, row)):
            numbered = any(isinstance(value, int) for value in as_list(row[column]))
            if numbered and column in self._class_names:
                row = row | {column: named(row[column], self._class_names[column])}
        return row

    @functools.cached_property
    def _text_columns(self) -> list[str]:
        return [name for role in ("text", "prompt") for name in names_for(role, self.job.settings.columns)]

    @functools.cached_property
    def _table_format(self) -> str:
        assert self.table
        return file_format(self.table, self.request)[0]

    @functools.cached_property
    def _class_names(self) -> dict[str, list[str]]:
        assert self.table
        return class_names(self.table, self._table_format)

    def _table_rows(self, table: InputFile) -> Iterator[tuple[InputFile, Record | Broken]]:
        settings = self.job.settings
        unseen = dict(settings.columns)
        for item in read_records(table, self.request):
            assert isinstance(item, Record | Broken)
            if isinstance(item, Record):
                if not isinstance(item.value, dict):
                    raise fault(
                        table,
                        None,
                        "this is plain text, not a table. Set vision.format, or narrow vision.path",
                    )
                self.columns.update(dict.fromkeys(itertools.islice(item.value, MAX_COLUMNS)))
                unseen = {role: name for role, name in unseen.items() if lookup(item.value, name) is MISSING}
            yield table, item
        if unseen and self.columns:
            reason = f"vision.columns names {quoted_names(unseen.values())}. "
            reason += f"Columns found: {quoted_names(self.columns)}"
            raise fault(table, None, reason)

    def _archive_rows(self, archive: InputFile) -> Iterator[tuple[InputFile, Record | Broken]]:
        for member, item in webdataset.read_samples(archive, self.request):
            if isinstance(item, PassedOver):
                self.passed_over[member.name] = item.reason
            else:
                yield member, item

    def _loose_rows(self) -> Iterator[tuple[InputFile, Record | Broken]]:
        for media, caption in self.job.loose:
            items = list(read_records(caption, self.request)) if caption else []
            if caption and (broken := next((item for item in items if isinstance(item, Broken)), None)):
                yield caption, broken
                continue
            pieces = [item.value for item in items if isinstance(item, Record)]
            text = b"".join(pieces).decode(errors="surrogateescape").strip()
            yield media, Record(1, {kind_of(media.name): media.name, "text": text})

    def _ref(self, kind: Kind, value: str | bytes, max_tokens: int) -> MediaRef:
        max_tokens = max_tokens if kind == "video" else 0
        if isinstance(value, str):
            return MediaRef(kind, value, max_tokens, None)
        checksum = xxhash.xxh3_128_hexdigest(value)
        if checksum not in self.packed:
            self._pack = self._pack or self.stack.enter_context(self.store.create(self.job.file(".pack")))
            self.packed[checksum] = (self._pack.tell(), len(value))
            self._pack.write(value)
        return MediaRef(kind, checksum, max_tokens, self.packed[checksum])
