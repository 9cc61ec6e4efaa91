"""Examples of what a version left out."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Self

from pydantic import Field

from lmcore.dataset.dataset import Dataset
from lmcore.dataset.manifest import Manifest
from lmcore.storage.layout import BAD_RECORDS, DROPPED
from lmcore.storage.store import Stored


class Excerpt(Stored):
    """The start of a document, and where it came from."""

    source: str
    path: str
    line: int
    text: str

    @property
    def origin(self) -> str:
        return f"{self.source}: {self.path}, line {self.line}"

    def shortened(self, chars: int) -> Self:
        return self.model_copy(update={"text": self.text[:chars]})


class DroppedExample(Excerpt):
    reason: str
    # Of a duplicate: the copy that stayed.
    kept: Excerpt | None = Field(None, exclude_if=lambda kept: not kept)


def dropped_examples(dataset: Dataset, reason: str) -> Iterator[DroppedExample]:
    """Yield the stored examples of a reason. For a broken record, the text says what is wrong with it."""
    name = BAD_RECORDS if reason == "bad_record" else DROPPED
    if dataset.store.exists(name):
        with dataset.store.open(name) as file:
            for entry in map(json.loads, file):
                if name == BAD_RECORDS:
                    yield DroppedExample.model_validate(entry | {"reason": reason, "text": entry["reason"]})
                elif entry["reason"] == reason:
                    yield DroppedExample.model_validate(entry)


def drop_reasons(manifest: Manifest) -> Counter[str]:
    return sum((Counter(entry.dropped) for _, entry, _ in manifest.by_source()), Counter())
