"""Masking a unit's documents before they are cached, and listing each mask's place but never its value."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from lmcore.masking.masker import Mask, masker_for
from lmcore.masking.settings import KindsToMask
from lmcore.storage.jobs import JobResult
from lmcore.storage.store import Store, StoredFile


class Masked(JobResult):
    """What one job masked."""

    counts: dict[str, int] = Field(default_factory=dict)  # by kind
    file: StoredFile | None = None  # JSON Lines, with a line for each


class Masking:
    """Masks values, and lists their places in the file `name`, if there is one."""

    def __init__(
        self, masks: KindsToMask, source: str, store: Store, name: str | None, stack: ExitStack
    ) -> None:
        self.masks, self.source, self.store, self.name, self.stack = masks, source, store, name, stack
        self._counts = Counter[str]()
        self._file: IO[bytes] | None = None

    def texts(
        self,
        text: pa.LargeStringArray,
        paths: pa.Array,
        lines: np.ndarray,
        is_loose: np.ndarray,
        is_file: np.ndarray,
    ) -> pa.LargeStringArray:
        """Return the texts with their values masked. Where a text `is_file`, a mask's line is counted within it."""
        # Loose files are searched for all that records are.
        if not (kinds := self.masks.kinds(bool(is_loose.any()))):
            return text
        changed, new_texts = np.zeros(len(text), bool), []
        for row in masker_for(kinds).suspects(text).tolist():
            masker = masker_for(self.masks.kinds(bool(is_loose[row])))
            new_text, masks = masker.mask(text[row].as_buffer().to_pybytes())
            if masks:
                changed[row] = True
                new_texts.append(new_text)
                self._list(masks, paths[row].as_py(), int(lines[row]), bool(is_file[row]))
        if not new_texts:
            return text
        return pc.replace_with_mask(
            text, changed, pa.array(new_texts, pa.large_binary()).view(pa.large_string())
        )

    def value(self, value: Any, path: str, line: int, is_loose: bool = False) -> Any:
        """Return a record's fields or turns with every string in them masked."""
        if kinds := self.masks.kinds(is_loose):
            masks: list[Mask] = []
            value = masker_for(kinds).mask_within(value, masks)
            self._list(masks, path, line, is_file=False)
        return value

    def result(self) -> Masked:
        """Describe what was masked. Call it once the stack has closed the file."""
        file = self.store.describe(self.name) if self.name and self._counts else None
        return Masked(counts=self._counts, file=file)

    def _list(self, masks: Iterable[Mask], path: str, line: int, is_file: bool) -> None:
        if not self.name:
            return
        for kind, lines_before in masks:
            self._file = self._file or self.stack.enter_context(self.store.create(self.name))
            place = {"source": self.source, "path": path, "line": line + lines_before if is_file else line}
            self._file.write(json.dumps(place | {"kind": kind}, ensure_ascii=False).encode() + b"\n")
            self._counts[kind] += 1
