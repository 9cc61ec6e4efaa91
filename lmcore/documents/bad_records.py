"""Records that cannot be used: the first stops the run, unless the recipe says to set them aside."""

import json
from contextlib import ExitStack
from typing import IO

from lmcore.masking.masker import mask_message
from lmcore.sources.files import InputFile
from lmcore.sources.readers import fault
from lmcore.sources.readers.records import SKIP_HINT, UNDECODABLE, Broken
from lmcore.storage.jobs import JobResult
from lmcore.storage.store import Store, StoredFile


class SetAside(JobResult):
    """The broken records that one job skipped."""

    count: int = 0
    file: StoredFile | None = None  # JSON Lines, with a line for each
    first_error: str | None = None


class BadRecords:
    """Lists broken records in the file `name`. With no name, they are passed over."""

    def __init__(self, store: Store, name: str | None, skip: bool, stack: ExitStack) -> None:
        self.store, self.name, self.skip, self.stack = store, name, skip, stack
        self.count = 0
        self.first: str | None = None
        self._file: IO[bytes] | None = None

    def add(self, source: str, file: InputFile, broken: Broken) -> None:
        if not self.skip:
            fields_or_encoding = broken.reason == UNDECODABLE or "Fields found" in broken.reason
            way_out = "" if fields_or_encoding else SKIP_HINT
            if "Fields found" in broken.reason and not file.is_named:
                way_out = ". If the file is not data, name it in `exclude`"
            raise fault(file, broken.line, broken.reason + way_out)
        if not self.name:
            return
        self._file = self._file or self.stack.enter_context(self.store.create(self.name))
        entry = {
            "source": source,
            "path": file.name,
            "line": broken.line,
            "reason": mask_message(broken.reason),
        }
        self._file.write(json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
        self.count += 1
        self.first = self.first or str(fault(file, *broken))

    def result(self) -> SetAside:
        """Describe what was set aside. Call it once the stack has closed the file."""
        file = self.store.describe(self.name) if self.name and self.count else None
        return SetAside(count=self.count, file=file, first_error=self.first)
