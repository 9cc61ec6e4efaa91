"""The Parquet file of vectors. It grows in a folder beside its place, so that a killed command carries on."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from lmcore.base.errors import InputError
from lmcore.commands.embed.reading import Input
from lmcore.documents.kept_fields import FieldType, columns_of, common_types, schema_of, type_of
from lmcore.storage import locks
from lmcore.storage.parquet import shard_writer
from lmcore.storage.store import Store, Stored

UNFINISHED = ".unfinished"  # after the file's name
PROGRESS = "progress.json"
METADATA_KEY = b"lmcore"
MAX_LISTED = 100
ROW_GROUP_BYTES = 32 << 20


class Progress(Stored):
    """What has been written. A finished file holds this in its metadata."""

    key: str  # a hash of the model, the settings and the files
    model: str
    dimensions: int = 0
    parts: int = 0
    read: int = 0
    cut: int = 0
    dropped: dict[str, int] = Field(default_factory=dict)  # by reason
    bad_records: list[str] = Field(default_factory=list)  # the first few, each with what is wrong
    kept_fields: set[tuple[str, FieldType]] = Field(default_factory=set)

    @property
    def embedded(self) -> int:
        return self.read - sum(self.dropped.values())


def finished(path: str) -> Progress | None:
    """Return what a file of vectors was made from, or None if there is none. Refuse any other file."""
    if not os.path.lexists(path):
        return None
    try:
        return Progress.model_validate_json((pq.read_metadata(path).metadata or {})[METADATA_KEY])
    except (OSError, ValueError, KeyError):
        raise InputError(
            f"{path} exists, and `lmcore embed` did not write it. Remove it, or choose another."
        ) from None


@contextmanager
def writing(path: str, fresh: Progress) -> Iterator["VectorFile"]:
    store = Store(path + UNFINISHED, "unfinished vectors")
    store.claim()
    with locks.hold(store, "embed", "embedding"):
        file = VectorFile(store, fresh)
        try:
            yield file
            file.finish(path)
            shutil.rmtree(store.root)
        except InputError:
            if not file.progress.embedded:  # there is nothing to carry on from
                shutil.rmtree(store.root)
            raise


class VectorFile:
    def __init__(self, store: Store, fresh: Progress) -> None:
        self.store = store
        saved = store.load_record(PROGRESS, Progress)
        is_whole = (
            saved
            and saved.key == fresh.key
            and all(store.exists(_part(number)) for number in range(saved.parts))
        )
        self.progress = saved if saved and is_whole else fresh
        # At once, since any parts of another key are about to be replaced.
        store.save_record(PROGRESS, self.progress)

    def add(
        self, inputs: list[Input], vectors: np.ndarray, cut: int, dropped: list[tuple[str, str | None]]
    ) -> None:
        """Write the next inputs' vectors. `dropped` has the reason for each that has none, and what was wrong."""
        before = self.progress
        columns = {
            "embedding": pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]),
            "path": pa.array([one.file.name for one in inputs], pa.string()),
            "line": pa.array([one.line for one in inputs], pa.int64()),
            "kept_fields": pa.array([json.dumps(one.kept_fields or {}) for one in inputs], pa.large_string()),
        }
        table = pa.table(columns)
        with (
            self.store.create(_part(before.parts), durable=True) as file,
            pa.ipc.new_stream(file, table.schema) as writer,
        ):
            writer.write_table(table)
        types = {(name, type_of(value)) for one in inputs for name, value in (one.kept_fields or {}).items()}
        self.progress = Progress(
            key=before.key,
            model=before.model,
            dimensions=vectors.shape[1],
            parts=before.parts + 1,
            read=before.read + len(inputs) + len(dropped),
            cut=before.cut + cut,
            dropped=Counter(before.dropped) + Counter(reason for reason, _ in dropped),
            bad_records=[*before.bad_records, *(wrong for _, wrong in dropped if wrong)][:MAX_LISTED],
            kept_fields=before.kept_fields | types,
        )
        self.store.save_record(PROGRESS, self.progress)

    def finish(self, path: str) -> None:
        """Join the parts, and put the file in its place in one step."""
        types = common_types(self.progress.kept_fields)
        own = {
            "embedding": pa.list_(pa.float32(), self.progress.dimensions),
            "path": pa.string(),
            "line": pa.int64(),
        }
        schema = pa.schema([*own.items(), *schema_of(types)], {METADATA_KEY: self.progress.model_dump_json()})
        with self.store.create("whole", durable=True) as file, shard_writer(file, schema) as writer:
            for group in self._row_groups():
                writer.write_table(
                    pa.table([*group.select(list(own)).columns, *columns_of(group, types)], schema=schema)
                )
        os.replace(self.store.path("whole"), path)

    def _row_groups(self) -> Iterator[pa.Table]:
        tables: list[pa.Table] = []
        for number in range(self.progress.parts):
            tables.append(pa.ipc.open_stream(self.store.read(_part(number))).read_all())
            if sum(table.nbytes for table in tables) >= ROW_GROUP_BYTES or number == self.progress.parts - 1:
                yield pa.concat_tables(tables)
                tables = []


def _part(number: int) -> str:
    return f"{number:08d}.arrow"
