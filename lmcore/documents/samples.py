"""Conversations as rows of a part, so that they are filtered, deduplicated and split as documents are."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lmcore.base.arrays import list_values
from lmcore.base.hashing import digest
from lmcore.chat.turns import Turn, texts_of
from lmcore.documents.parts import SCHEMA, MediaRef, Part, metadata_column, read_part, split_hash, write_parts
from lmcore.storage.store import Store

LABEL_BYTES = 20  # a shorter answer, such as "yes" or a class's name, belongs in both splits
SAMPLE_SCHEMA = pa.schema(
    [
        *SCHEMA,
        ("turns", pa.large_string()),
        ("media_set", pa.int32()),
        ("answer_hashes", pa.list_(pa.uint64())),
    ]
)


class Conversation(NamedTuple):
    path: str
    line: int
    turns: list[Turn]  # none, for a row with nothing in it
    media: list[MediaRef]
    metadata: dict[str, str | None]  # the fields that filters' conditions test


def write_sample_part(store: Store, stem: str, samples: Sequence[Conversation]) -> Part:
    indices: dict[MediaRef, int] = {}
    first_lines: dict[MediaRef, int] = {}
    sets: dict[tuple[int, ...], int] = {}
    rows = []
    for sample in samples:
        for ref in sample.media:
            indices.setdefault(ref, len(indices))
            first_lines.setdefault(ref, sample.line)
        media_set = tuple(indices[ref] for ref in sample.media)
        rows.append(_row(sample, sets.setdefault(media_set, len(sets))))
    table = pa.Table.from_pylist(rows, SAMPLE_SCHEMA)
    for field in samples[0].metadata:
        values = [sample.metadata[field] for sample in samples]
        table = table.append_column(metadata_column(field), pa.array(values, pa.string()))
    (part,) = write_parts(store, stem, iter([table]), float("inf"))
    deciding = table.select(
        ["media_set", "split_hash", "answer_hashes"]
    ).to_pydict()  # what is kept, and where
    content = digest(part.content, deciding, list(sets))
    return part.model_copy(
        update={"content": content, "media": tuple(first_lines.items()), "media_sets": tuple(sets)}
    )


def _row(sample: Conversation, media_set: int) -> dict[str, object]:
    turns = json.dumps(sample.turns)
    spoken = [(turn.role, "".join(texts_of([turn])).strip()) for turn in sample.turns]
    answers = [text for role, text in spoken if role == "assistant" and len(text.encode()) >= LABEL_BYTES]
    return {
        "path": sample.path,
        "line": sample.line,
        "text_hash": xxhash.xxh3_64_intdigest(turns.encode()),
        "split_hash": xxhash.xxh3_64_intdigest(
            json.dumps([(role, [text]) for role, text in spoken]).encode()
        ),
        "text_bytes": sum(len(text.encode()) for text in texts_of(sample.turns)),
        "empty": not sample.turns,
        # Filters see this. The system turn is left out, since all samples may share it.
        "text": "\n".join(text for role, text in spoken if role != "system" and text),
        "is_file": False,
        "turns": turns,
        "media_set": media_set,
        "answer_hashes": [split_hash(answer) for answer in answers],
    }


def read_turns(batch: pa.Table) -> Iterator[list[Turn]]:
    for turns in batch["turns"].to_pylist():
        yield [Turn(*turn) for turn in json.loads(turns)]


def read_answer_hashes(store: Store, part: Part) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash of every answer in a part, and the row that each belongs to."""
    offsets, hashes = list_values(
        pa.concat_tables(read_part(store, part, ["answer_hashes"]))["answer_hashes"]
    )
    return hashes, np.repeat(np.arange(part.rows), np.diff(offsets))
