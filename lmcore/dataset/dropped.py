"""Examples of what a version left out."""

import json
from collections.abc import Iterator
from typing import Any

from lmcore.dataset.dataset import Dataset

DROPPED, BAD_RECORDS = "dropped.jsonl", "bad_records.jsonl"


def dropped_examples(dataset: Dataset, reason: str) -> Iterator[dict[str, Any]]:
    """Each has `source`, `path`, `line` and `text`, and a duplicate has the copy that stayed under `kept`."""
    name = BAD_RECORDS if reason == "bad_record" else DROPPED
    if dataset.store.exists(name):
        with dataset.store.open(name) as file:
            for entry in map(json.loads, file):
                if name == BAD_RECORDS:
                    yield entry | {"reason": reason, "text": entry["reason"]}
                elif entry["reason"] == reason:
                    yield entry


def drop_reasons(dataset: Dataset) -> dict[str, int]:
    counts: dict[str, int] = {}
    for entry in filter(None, [*dataset.manifest.sources.values(), dataset.manifest.vision]):
        for reason, count in entry.dropped.items():
            counts[reason] = counts.get(reason, 0) + count
    return counts
