"""The items in some files, in their order. Pictures and clips are found here, but not decoded."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Annotated, Any, Literal, NamedTuple

from lmcore.base.errors import InputError, quoted_names
from lmcore.base.settings import OneOrMany, RecipePath
from lmcore.chat.rows import KINDS, USUAL_NAMES
from lmcore.chat.turns import Kind
from lmcore.chat.values import Media, RowError, kind_of
from lmcore.documents.kept_fields import column_name, kept_values
from lmcore.retrieval.items import Item
from lmcore.retrieval.rows import ITEM_FIELDS, ItemReader, present
from lmcore.sources.files import InputFile, shown_location
from lmcore.sources.kinds import is_container, suffix_of
from lmcore.sources.listing import list_files
from lmcore.sources.readers import fault, read_files
from lmcore.sources.readers.fields import document_text, field_names, fold
from lmcore.sources.readers.records import Broken, Dropped, PassedOver, Record, Request
from lmcore.sources.registry import reader_for_suffix
from lmcore.sources.settings import FileSettings, Separator
from lmcore.vision.locating import NoFileError, locate, sort_files
from lmcore.vision.rows import MAX_COLUMNS, Table, caption_request, loose_rows
from lmcore.vision.webdataset import IN_NO_SAMPLE

TEXT_ONLY = "this model reads only text"
BESIDE_PICTURES = "an archive of pictures gives only those and their captions, so unpack it to embed this too"
SKIP_HINT = ". Mend it, or add bad_records=skip to leave it out"


class InputSettings(FileSettings):
    text: Annotated[tuple[str, ...], OneOrMany] = ()  # the fields that make an item, of whatever kind
    separator: Separator | None = None
    keep: Annotated[tuple[str, ...], OneOrMany] = ()
    root: RecipePath | None = None
    bad_records: Literal["stop", "skip"] = "stop"


class Undecoded(NamedTuple):
    kind: Kind
    content: InputFile | bytes


class Input(NamedTuple):
    """One record of the files."""

    file: InputFile
    line: int
    item: Item[Undecoded] | Broken | Dropped
    kept_fields: dict[str, Any] | None = None


class Inputs:
    """Making this reads the tables once, so that a broken record shows before hours of work, and not after."""

    def __init__(self, settings: InputSettings, never: Sequence[str], has_vision: bool) -> None:
        self.settings, self.has_vision = settings, has_vision
        # `image` and `video` stand for all the usual names of such a column.
        self.fields = tuple(name for field in settings.text for name in _spellings(field))
        self.wants_text = not settings.text or not set(settings.text) <= set(KINDS)
        self.columns: dict[str, None] = {}  # that the tables have
        self.found: set[str] = set()  # the fields of items that any record had
        self.request = Request.of(
            settings, self.fields if self.wants_text else (), separator=settings.separator, whole_rows=True
        )
        listing = list_files(settings.path, never, settings.exclude, with_media=True)
        self.passed_over = {path: why for path, why in listing.passed_over.items() if path not in never}
        self.files = listing.files
        self.captions: dict[InputFile, InputFile] = {}  # by picture or clip
        self.named: dict[str, None] = {}  # the stamps of the files that tables name
        if has_vision:
            self.captions = {file: caption for file, caption in sort_files(listing).loose if caption}
            self._leave_out(list(self.captions.values()))
        elif self._media == self.files:
            raise InputError(
                f"{shown_location(self.files[0].location)} is a picture or clip, and {TEXT_ONLY}."
            )
        else:
            self._leave_out(self._media, TEXT_ONLY)

        tables = [file for file in self.files if _may_hold_records(file)]
        records = self._check(tables) if tables else 0
        self._leave_out_media(has_tables=bool(tables))
        self.count = (
            records + len(self.files) - len(tables)
        )  # a guess, since a file may hold several documents

    def __iter__(self) -> Iterator[Input]:
        return self._read(self.files)

    @property
    def unused_columns(self) -> list[str]:
        """The columns that were left out with nobody choosing, which may hold a caption or a picture."""
        used = {fold(name.partition(".")[0]) for name in (*self.found, *self.settings.keep)}
        return [] if self.settings.text else [name for name in self.columns if fold(name) not in used]

    def refuse(self, file: InputFile, broken: Broken) -> Broken:
        """Raise the error for a broken record, unless those are to be left out."""
        if self.settings.bad_records == "stop":
            raise fault(
                file, broken.line, broken.reason + ("" if "Fields found" in broken.reason else SKIP_HINT)
            )
        return broken

    @property
    def _media(self) -> list[InputFile]:
        return [file for file in self.files if kind_of(file.name)]

    def _check(self, tables: Sequence[InputFile]) -> int:
        """Read the tables, refuse a field that none of their records has, and return how many those are."""
        count, kept = 0, set[str]()
        for one in self._read(tables):
            count += 1
            kept.update(one.kept_fields or ())
        missing = [field for field in self.settings.text if self.found.isdisjoint(_spellings(field))]
        if missing and self.columns and self.wants_text:
            found = quoted_names(self.columns)
            raise InputError(
                f"--field: no record has the field {quoted_names(missing)}. Fields found: {found}."
            )
        if missing := [name for name in self.settings.keep if column_name(name) not in kept]:
            raise InputError(f"keep: no record has the field {quoted_names(missing)}. Check its name.")
        return count

    def _leave_out_media(self, has_tables: bool) -> None:
        """Leave out the pictures and clips that are no items of their own."""
        if self.named:  # then those with no caption are there for the tables
            bare = [file for file in self._media if file not in self.captions]
            self._leave_out([file for file in bare if file.stamp not in self.named], "in no row")
            self._leave_out(bare)
        elif self.settings.text and has_tables:
            others = [file for file in self._media if kind_of(file.name) not in self.settings.text]
            self._leave_out(others, "not in --field")

    def _leave_out(self, files: Sequence[InputFile], why: str | None = None) -> None:
        unwanted = set(files)
        self.files = [file for file in self.files if file not in unwanted]
        if why:
            self.passed_over |= {shown_location(file.location): why for file in files}

    def _read(self, files: Sequence[InputFile]) -> Iterator[Input]:
        reader, last_name = ItemReader(), ""
        for file, item in self._records(files):
            if file.name != last_name:
                reader, last_name = ItemReader(), file.name
            if isinstance(item, PassedOver):
                self.passed_over[shown_location(file.location)] = item.reason
            elif isinstance(item, Record):
                try:
                    kept = kept_values(item.value, self.settings.keep)
                    yield Input(file, item.line, self._item(file, item, reader), kept)
                except RowError as error:
                    yield Input(file, item.line, self.refuse(file, Broken(item.line, str(error))))
            else:
                yield Input(file, item.line, self.refuse(file, item) if isinstance(item, Broken) else item)

    def _records(self, files: Sequence[InputFile]) -> Iterator[tuple[InputFile, Any]]:
        """Yield each record with its file. Neighbouring documents are read together, so they are extracted at once."""
        for is_plain, group in itertools.groupby(
            files, lambda file: not (kind_of(file.name) or self._is_samples(file))
        ):
            some = list(group)
            if is_plain:
                with closing(read_files(some, self.request)) as found:
                    yield from ((file, item) for file, _, item in found)
            for file in some:
                if kind_of(file.name):
                    yield from loose_rows([(file, self.captions.get(file))], caption_request(self.request))
                elif not is_plain:
                    yield from (archive := Table(file, self.request))
                    for name, why in archive.passed_over.items():
                        self.passed_over[name] = BESIDE_PICTURES if why == IN_NO_SAMPLE else why
                file.check_unchanged()

    def _is_samples(self, file: InputFile) -> bool:
        return self.has_vision and is_container(file.name) and Table(file, self.request).is_archive

    def _item(self, file: InputFile, record: Record, reader: ItemReader) -> Item[Undecoded]:
        if not isinstance(record.value, dict):
            text = document_text(record, ["text"])
            if isinstance(text, Broken):
                raise RowError(text.reason)
            return Item(text.decode() if text.strip() and self.wants_text else "")
        fields = present(record.value, self.fields or ITEM_FIELDS)
        self.found.update(fields)
        if len(self.columns) < MAX_COLUMNS and not kind_of(file.name):
            self.columns.update(dict.fromkeys(record.value))
        if not fields and self.wants_text:
            wanted = quoted_names(self.settings.text) if self.settings.text else "'text', 'image' or 'video'"
            raise RowError(
                f"there is no field {wanted}. Fields found: {quoted_names(field_names(record.value))}. "
                "Name the right one with --field"
            )
        item = reader.item(record.value, fields)
        if item.media and not self.has_vision:
            raise fault(
                file, record.line, f"it has a picture or clip, and {TEXT_ONLY}. Name its text with --field"
            )
        return item.with_media(lambda medium: self._found(medium, file))

    def _found(self, medium: Media, file: InputFile) -> Undecoded:
        kind, value = medium
        if isinstance(value, bytes):
            return Undecoded(kind, value)
        if kind_of(file.name):
            return Undecoded(kind, file)
        try:
            found = locate(value, file, self.settings.root, "root=FOLDER")
        except NoFileError as error:
            raise RowError(error.reason) from None
        self.named[found.stamp] = None
        return Undecoded(kind, found)


def _spellings(field: str) -> tuple[str, ...]:
    return USUAL_NAMES[field] if field in KINDS else (field,)


def _may_hold_records(file: InputFile) -> bool:
    reader = reader_for_suffix(suffix_of(file.name))
    return not (kind_of(file.name) or (reader and reader.is_loose))
