"""The stage that encodes the kept vision samples: a row of ids for each, which points into the media shards."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base import stopping
from lmcore.base.errors import InputError, quoted_names
from lmcore.base.hashing import digest
from lmcore.dataset.manifest import SampleFile, Vocabulary
from lmcore.dataset.vocabulary import tokenizer_of
from lmcore.documents.bad_records import BadRecords
from lmcore.documents.samples import read_turns
from lmcore.preparation.build import Build
from lmcore.preparation.media_rows import table_of_unit
from lmcore.preparation.selecting import Kept
from lmcore.preparation.shards import Encoded, Shard, ShardJob, encode
from lmcore.preparation.tables import columns_of
from lmcore.sources.files import InputFile
from lmcore.sources.readers.records import Broken
from lmcore.sources.settings import Split
from lmcore.storage.parquet import shard_writer
from lmcore.storage.store import Store
from lmcore.vision.layout import Layout, TooLongError
from lmcore.vision.media import StoredMedia
from lmcore.vision.settings import VISION, EncoderSettings

SAMPLE_VERSION = 3  # raise it when the same samples would give another shard
ROW_GROUP_SAMPLES = 128
MEDIA_TYPE = pa.struct([("file", pa.string()), ("row_group", pa.int32()), ("row", pa.int32())])


def make_vision_inputs(build: Build, kept: Kept, vocabulary: Vocabulary) -> list[Encoded]:
    if not (settings := build.recipe.vision):
        return []
    selections = [selection for selection in kept.selections if selection.part.has_samples]
    jobs = [SampleJob(selection, vocabulary, settings, build.skip_bad_records) for selection in selections]
    samples = encode(build, jobs)
    if build.dry_run:
        return samples
    tables = kept.documents.of(VISION)
    if not any(encoded.shard.kept for encoded in samples):
        set_aside = [table.set_aside for table in tables] + [encoded.shard.set_aside for encoded in samples]
        first = next((f" The first fault: {bad.first_error}" for bad in set_aside if bad and bad.count), "")
        raise InputError(f"vision.path gives no usable sample.{first}")
    if not kept.media.shards:
        raise InputError(
            f"No sample in vision.path has a picture or a clip. Columns found: {quoted_names(columns_of(tables))}. "
            "Name the right one in vision.columns."
        )
    return samples


@dataclass(frozen=True)
class SampleJob(ShardJob):
    name, folder = "make vision inputs", "vision"

    settings: EncoderSettings
    skip_bad_records: bool

    @cached_property
    def key(self) -> str:
        settings = self.settings.model_dump(include={"timestamps", "max_length", "append_end_of_text"})
        return digest(SAMPLE_VERSION, self.selection.key, settings, self.vocabulary.fingerprint)

    def can_reuse(self, result: Shard) -> bool:
        count = result.set_aside.count if result.set_aside else 0
        return not count or (self.skip_bad_records and len(result.set_aside_rows) == count)

    def run(self, store: Store) -> Shard:
        layout = Layout(tokenizer_of(store, self.vocabulary), self.settings)
        rows: dict[Split, list[dict[str, object]]] = {"train": [], "validation": []}
        with ExitStack() as stack:
            bad = BadRecords(store, self.file("-bad.jsonl"), self.skip_bad_records, stack)
            for split, batch in self.selection.batches(store):
                rows[split] += self._encode(layout, batch, bad)
        files = tuple(
            self._write(store, split, of_a_split) for split, of_a_split in rows.items() if of_a_split
        )
        encoded = [row["row"] for of_a_split in rows.values() for row in of_a_split]
        left_out = np.setdiff1d(np.flatnonzero(self.selection.is_kept(store)), np.array(encoded, np.int64))
        return Shard(
            kept=len(encoded), samples=files, set_aside=bad.result(), set_aside_rows=tuple(left_out.tolist())
        )

    def _encode(self, layout: Layout, batch: pa.Table, bad: BadRecords) -> Iterator[dict[str, object]]:
        rows = batch.select(["row", "path", "line", "split_hash", "answer_hashes"]).to_pylist()
        for row, turns, named in zip(rows, read_turns(batch), self.selection.media_of(batch), strict=True):
            stopping.check()
            media = [item for item in named if isinstance(item, StoredMedia)]
            problems = [item for item in named if isinstance(item, str)]
            if not problems:
                try:
                    ids, is_answer = layout.encode(turns, [item.shape for item in media])
                except TooLongError as error:
                    problems = [str(error)]
            if problems:
                file = table_of_unit(self.selection.unit) or InputFile(row["path"], row["path"], 0, "")
                bad.add(VISION, file, Broken(row["line"], problems[0]))
                continue
            yield row | {
                "input_ids": ids.astype(self._id_type.to_pandas_dtype()),
                "is_answer": is_answer,
                "answer_tokens": int(is_answer.sum()),
                "media": [item._asdict() for item in media],
                "media_hash": min((item.source_hash for item in media), default=row["split_hash"]),
            }

    @property
    def _id_type(self) -> pa.DataType:
        return pa.uint16() if self.vocabulary.size <= 1 << 16 else pa.uint32()

    def _write(self, store: Store, split: Split, rows: list[dict[str, object]]) -> SampleFile:
        schema = pa.schema(
            [
                ("input_ids", pa.list_(self._id_type)),
                ("is_answer", pa.list_(pa.bool_())),
                ("answer_tokens", pa.int32()),
                ("media", pa.list_(MEDIA_TYPE)),
                ("path", pa.string()),
                ("line", pa.int64()),
                ("media_hash", pa.uint64()),
                ("answer_hashes", pa.list_(pa.uint64())),
            ]
        )
        table, name = pa.Table.from_pylist(rows, schema), self.file(f"-{split}.parquet")
        with store.create(name, durable=True) as file, shard_writer(file, schema) as writer:
            writer.write_table(table, ROW_GROUP_SAMPLES)
        return SampleFile(
            **store.describe(name).model_dump(),
            split=split,
            rows=len(table),
            rows_a_group=ROW_GROUP_SAMPLES,
            answered=int((table["answer_tokens"].to_numpy() > 0).sum()),
            tokens=len(pc.list_flatten(table["input_ids"])),
        )
