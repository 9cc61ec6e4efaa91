"""Reading sources of pairs into cached parts, which name their pictures and clips but do not decode them."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lmcore.base.errors import quoted_names
from lmcore.base.hashing import digest
from lmcore.chat.values import Media, RowError
from lmcore.documents.loading import LoadedUnit
from lmcore.documents.parts import (
    MediaRef,
    Part,
    metadata_column,
    split_hashes,
    table_of,
    text_hashes,
    with_columns,
    write_parts,
)
from lmcore.preparation.files import Files
from lmcore.preparation.media_rows import PART_ROWS, MediaRowsJob, RowLoader, media_units
from lmcore.recipe import Recipe
from lmcore.retrieval.items import Item, Pair, media_of
from lmcore.retrieval.rows import ItemReader, fields_by_role, is_mismatch, read_pairs
from lmcore.sources.files import InputFile
from lmcore.sources.readers import fault
from lmcore.sources.readers.fields import fold, metadata_text
from lmcore.sources.readers.records import Broken
from lmcore.sources.units import READER_VERSION, Unit
from lmcore.storage.store import Store

PAIR_TABLE_VERSION = 1  # raise it when the same rows would give other pairs
NO_MATCH = "no_match"  # the reason to drop a row whose label is 0
NOT_A_TABLE = "this is plain text, and pairs need a table. Set `format`, or name the file in `exclude`"


class _Row(NamedTuple):
    path: str
    line: int
    pair: Pair[MediaRef] | None  # None if a side is empty
    metadata: Sequence[str | None]  # the fields that filters' conditions test
    reason: str | None = None  # for having no pair, if that is not an empty side


@dataclass(frozen=True)
class PairTableJob(MediaRowsJob):
    name, folder = "load pairs", "samples"

    columns: Mapping[str, str]

    def run(self, store: Store) -> LoadedUnit:
        with ExitStack() as stack:
            reader = _PairLoader(self, store, stack)
            rows = reader.pairs(self.columns)
            parts: list[Part] = []
            while batch := list(itertools.islice(rows, PART_ROWS)):
                parts.append(_write_part(store, self.file(f"-{len(parts)}"), batch, self.unit))
        return reader.result(parts, reader.unused_columns())


def pair_jobs(recipe: Recipe, name: str, files: Files) -> list[PairTableJob]:
    source, skip = recipe.sources[name], recipe.bad_records == "skip"
    reading = READER_VERSION, PAIR_TABLE_VERSION, name, asdict(recipe.request_for(name)), source.columns
    return [
        PairTableJob(unit, skip, recipe.clean.masks, recipe.extraction_processes, loose, source.columns)
        for unit, loose in media_units(name, files, recipe.request_for(name), reading)
    ]


def read_pairs_of(batch: pa.Table) -> Iterator[Pair[int]]:
    """Yield the pairs of a part's rows. Each picture or clip is an index into the row's media set."""
    for text in batch["pair"].to_pylist():
        query, positive, *negatives = (Item(text, tuple(media)) for text, media in json.loads(text))
        yield Pair(query, positive, tuple(negatives))


class _PairLoader(RowLoader):
    def __init__(self, job: MediaRowsJob, store: Store, stack: ExitStack) -> None:
        super().__init__(job, store, stack)
        self._items = ItemReader(self.table.format if self.table else "")
        self._used = set(self.request.metadata)

    def pairs(self, columns: Mapping[str, str]) -> Iterator[_Row]:
        for file, record in self.records(NOT_A_TABLE):
            try:
                pairs = self._pairs(record.value, columns)
            except RowError as error:
                self.bad.add(self.job.unit.source, file, Broken(record.line, str(error)))
                continue
            metadata = [metadata_text(record, field) for field in self.request.metadata]
            for pair in pairs:
                yield _Row(file.name, record.line, self._stored(pair, file, record.line), metadata)
            if not pairs:
                yield _Row(
                    file.name, record.line, None, metadata, NO_MATCH if is_mismatch(record.value) else None
                )
        if (
            self.table
            and self.table.columns
            and (negatives := columns.get("negatives")) not in (None, *self._used)
        ):
            found = quoted_names(self.table.columns)
            raise fault(
                self.table.file, None, f"columns.negatives names {negatives!r}. Columns found: {found}"
            )

    def unused_columns(self) -> tuple[str, ...]:
        columns = self.table.columns if self.table else {}
        used = {fold(name.partition(".")[0]) for name in self._used}
        return tuple(column for column in columns if fold(column) not in used)

    def _pairs(self, row: dict[str, Any], columns: Mapping[str, str]) -> list[Pair[Media]]:
        fields = fields_by_role(row, columns)
        names = [name for of_a_role in fields.values() for name in of_a_role]
        self._used.update(names)
        return read_pairs(self.table.values_of(row, names) if self.table else row, fields, self._items)

    def _stored(self, pair: Pair[Media], file: InputFile, line: int) -> Pair[MediaRef]:
        def stored(item: Item[Media]) -> Item[MediaRef]:
            text = self.masking.value(item.text, file.name, line, self.is_loose)
            return Item(text, tuple(map(self.ref, item.media)))

        return pair.converted(stored)


def _write_part(store: Store, stem: str, rows: Sequence[_Row], unit: Unit) -> Part:
    """Pairs are copies only if all of them is equal, and share a split if their queries are.

    Those with pictures or clips are split by these instead, so they get a `split_hash` that no other row has.
    """
    media: dict[MediaRef, tuple[int, int]] = {}  # index, first line
    sets: dict[tuple[tuple[int, ...], int], int] = {}  # by their indices, and how many are not of negatives
    texts, wholes, queries, set_numbers = [], [], [], []
    for path, line, given, *_ in rows:
        pair = given or Pair[MediaRef](Item(""), Item(""))
        indices = tuple(media.setdefault(ref, (len(media), line))[0] for ref in media_of(pair.items))
        own = len(pair.query.media) + len(pair.positive.media)
        set_numbers.append(sets.setdefault((indices, own), len(sets)))
        numbers = itertools.count()
        wholes.append(
            json.dumps(
                [(item.text, [next(numbers) for _ in item.media]) for item in pair.items], ensure_ascii=False
            )
        )
        texts.append("\n".join(filter(None, (pair.query.text, pair.positive.text))))
        queries.append(f"\0{unit.source}\0{path}\0{line}" if own else pair.query.text)

    text, whole, query = (pa.array(column, pa.large_string()) for column in (texts, wholes, queries))
    table = table_of(
        pa.array([row.path for row in rows], pa.string()), np.array([row.line for row in rows]), text
    )
    columns = {
        "text_hash": text_hashes(whole),
        "split_hash": split_hashes(query, text_hashes(query)),
        "empty": np.array([row.pair is None for row in rows]),
        "no_text": pa.array([row.reason for row in rows], pa.string()),
        "pair": whole,
        "media_set": np.array(set_numbers, np.int32),
    }
    for number, field in enumerate(unit.request.metadata):
        columns[metadata_column(field)] = pa.array([row.metadata[number] for row in rows], pa.string())
    (part,) = write_parts(store, stem, iter([with_columns(table, columns)]), float("inf"))
    update: dict[str, object] = {
        "has_pairs": True,
        "content": digest("pairs", part.content, set_numbers, list(sets)),
    }
    if media:
        update["media"] = tuple((ref, line) for ref, (_, line) in media.items())
        update["media_sets"], update["splitting_media"] = zip(*sets, strict=True)
    return part.model_copy(update=update)
