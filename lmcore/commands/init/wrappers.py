"""Choosing `records` for a JSON file that is one object."""

from dataclasses import dataclass, replace

from lmcore.sources.files import InputFile
from lmcore.sources.held_out import TRAINING_WORD
from lmcore.sources.readers.formats import declares_lines
from lmcore.sources.readers.json_layout import find_layout
from lmcore.sources.readers.json_shapes import ONE_RECORD, JsonObject, Layout
from lmcore.sources.readers.json_values import outline_of_file
from lmcore.sources.readers.reading import open_content
from lmcore.sources.readers.records import Request, UnclearRecords, Unreadable


@dataclass(frozen=True)
class Wrapper:
    """A JSON file that is one object, which may hold records."""

    outline: JsonObject
    is_line: bool

    @staticmethod
    def of(file: InputFile, request: Request) -> "Wrapper | None":
        with open_content(file, request) as content:
            outline = outline_of_file(content.text(request.encoding))
        return Wrapper(outline, declares_lines(file.name, request)) if outline else None

    @property
    def training_key(self) -> str | None:
        """The key of the training records, in a file that holds all of its splits."""
        keys = [key for key in self.outline if TRAINING_WORD.fullmatch(key.lower())]
        return keys[0] if keys and self._layout(Request(records=keys[0])) else None

    def records_for(self, field: str | None) -> tuple[str | None, bool]:
        """Return the `records` needed to read `field`, if any, and whether other records were sampled.

        `field` was chosen from a sample: the records that the file gives when no field is named.
        """
        if self.training_key:
            return self.training_key, False
        sampled = find_layout(self.outline, Request(()), self.is_line)
        request = Request((field or "text",))
        whole_field = replace(request, fields=(".".join((*sampled.keys, *request.fields)),))
        try:
            wanted = find_layout(self.outline, whole_field, self.is_line) if field else sampled
        except UnclearRecords as error:
            return error.candidates[0], True
        if wanted == ONE_RECORD:
            wanted = sampled
        records = None if self._layout(request) == wanted else wanted.path
        return records, wanted != sampled

    def _layout(self, request: Request) -> Layout | None:
        try:
            return find_layout(self.outline, request, self.is_line)
        except Unreadable:
            return None
