"""Reading tables and captioned folders into cached samples, which name their media but do not decode it."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from lmcore.base.errors import quoted_names
from lmcore.chat.keys import OtherKeys
from lmcore.chat.rows import USUAL_NAMES, Draft, names_for, parse_row
from lmcore.chat.turns import Turn
from lmcore.chat.values import RowError, check_not_url
from lmcore.documents.loading import LoadedUnit
from lmcore.documents.parts import Part
from lmcore.documents.samples import Conversation, write_sample_part
from lmcore.preparation.files import Files
from lmcore.preparation.media_rows import PART_ROWS, MediaRowsJob, RowLoader, media_units
from lmcore.recipe import Recipe
from lmcore.sources.files import InputFile
from lmcore.sources.readers import fault
from lmcore.sources.readers.fields import MISSING, lookup, metadata_text
from lmcore.sources.readers.records import Broken, Request
from lmcore.sources.units import READER_VERSION
from lmcore.storage.store import Store
from lmcore.vision.layout import max_clip_tokens, with_instruction
from lmcore.vision.rows import MAX_COLUMNS
from lmcore.vision.settings import VISION, VisionSettings

TABLE_VERSION = 3  # raise it when the same rows would give other samples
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
class TableJob(MediaRowsJob):
    name, folder = "load samples", "samples"

    settings: VisionSettings

    @property
    def loose_clip_tokens(self) -> int:
        return max_clip_tokens([], ["video"], self.settings)

    def run(self, store: Store) -> LoadedUnit:
        with ExitStack() as stack:
            reader = _SampleLoader(self, store, stack)
            samples = reader.samples()
            parts: list[Part] = []
            while batch := list(itertools.islice(samples, PART_ROWS)):
                parts.append(write_sample_part(store, self.file(f"-{len(parts)}"), batch))
        return reader.result(parts, tuple(reader.unused_keys)[:MAX_COLUMNS])


def table_jobs(recipe: Recipe, settings: VisionSettings, files: Files) -> list[TableJob]:
    metadata = recipe.clean.metadata_fields if settings.filters else ()
    reading = READER_VERSION, TABLE_VERSION, settings.model_dump(exclude=SETTINGS_NOT_IN_KEY), metadata
    fields = tuple(name for role in USUAL_NAMES for name in names_for(role, settings.columns))
    request = Request.of(settings, fields, whole_rows=True, metadata=metadata)
    skip = recipe.bad_records == "skip"
    return [
        TableJob(unit, skip, recipe.clean.masks, recipe.extraction_processes, loose, settings)
        for unit, loose in media_units(VISION, files, request, reading)
    ]


def columns_of(tables: Iterable[LoadedUnit]) -> list[str]:
    return list(dict.fromkeys(column for table in tables for column in table.columns))


class _SampleLoader(RowLoader):
    def __init__(self, job: TableJob, store: Store, stack: ExitStack) -> None:
        super().__init__(job, store, stack)
        self.settings = job.settings
        self.unused_keys: dict[str, None] = {}
        self._text_columns = [
            name for role in ("text", "prompt") for name in names_for(role, job.settings.columns)
        ]

    def samples(self) -> Iterator[Conversation]:
        settings = self.settings
        unseen = dict(settings.columns)
        for file, record in self.records(
            "this is plain text, not a table. Set vision.format, or narrow vision.path"
        ):
            unseen = {role: name for role, name in unseen.items() if lookup(record.value, name) is MISSING}
            try:
                drafts = self._drafts(record.value)
            except RowError as error:
                self.bad.add(VISION, file, Broken(record.line, str(error)))
                continue
            metadata = {field: metadata_text(record, field) for field in self.request.metadata}
            if not drafts:
                yield Conversation(file.name, record.line, [], [], metadata)
            for turns, media in drafts:
                turns = with_instruction([self._masked(turn, file, record.line) for turn in turns], settings)
                max_tokens = max_clip_tokens(turns, [kind for kind, _ in media], settings)
                refs = [self.ref(medium, max_tokens) for medium in media]
                yield Conversation(file.name, record.line, turns, refs, metadata)
        if unseen and self.table and self.table.columns:
            reason = f"vision.columns names {quoted_names(unseen.values())}. "
            raise fault(self.table.file, None, f"{reason}Columns found: {quoted_names(self.table.columns)}")

    def _masked(self, turn: Turn, file: InputFile, line: int) -> Turn:
        return turn._replace(content=self.masking.value(turn.content, file.name, line, self.is_loose))

    def _drafts(self, row: dict[str, Any]) -> list[Draft]:
        if not self.table:
            return parse_row(row, {})
        if self.table.is_archive:
            # A sample's JSON has many other fields, which count only if the recipe names them.
            named = {role: lookup(row, name) for role, name in self.settings.columns.items()}
            usual = {role: row[role] for role in ("image", "video", "text") if role in row}
            return parse_row(
                usual | {role: value for role, value in named.items() if value is not MISSING}, {}
            )
        keys = OtherKeys()
        drafts = parse_row(self.table.values_of(row, self._text_columns), self.settings.columns, keys)
        if keys.refusals:
            raise RowError(keys.refusals[0])
        self.unused_keys.update(dict.fromkeys(keys.unused))
        for medium in (medium for draft in drafts for medium in draft.media):
            check_not_url(medium)
        return drafts
