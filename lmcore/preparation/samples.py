"""Sample shards: a row of ids for each sample, which points to its pixels in the media shards."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from lmcore.base import stopping
from lmcore.base.hashing import digest
from lmcore.chat.turns import texts_of
from lmcore.dataset.manifest import SampleFile, Vocabulary
from lmcore.dataset.vocabulary import tokenizer_of
from lmcore.documents.loading import BadRecords, split_hash
from lmcore.documents.splits import held_out
from lmcore.preparation.tables import SOURCE, CachedSample, SamplePart, read_samples
from lmcore.sources.files import InputFile
from lmcore.sources.readers.records import Broken
from lmcore.sources.settings import Split
from lmcore.storage.store import Store, Stored, StoredFile
from lmcore.vision.geometry import Shape, timestamp
from lmcore.vision.layout import Layout, TooLongError
from lmcore.vision.settings import EncoderSettings
from lmcore.vision.splits import MediaSet

SAMPLE_VERSION = 2  # raise it when the same samples would give another shard
ROW_GROUP_SAMPLES = 128
LABEL_BYTES = 20  # a shorter answer, such as "yes" or a class's name, belongs on both sides
MEDIA_TYPE = pa.struct([("file", pa.string()), ("row_group", pa.int32()), ("row", pa.int32())])


class Resolved(NamedTuple):
    source_hash: int
    pixel_hash: int
    file_hash: int  # one file may be read both as a picture and as a clip
    shape: Shape
    file: str  # within a version
    row_group: int
    row: int


def media_set(media: Sequence[Resolved | str], numbers: Sequence[int]) -> MediaSet | None:
    """The set that these places in a part's `media` make. None if it is empty, or any cannot be used."""
    shown = [found for number in numbers if isinstance(found := media[number], Resolved)]
    if not shown or len(shown) < len(numbers):
        return None
    stored = frozenset(hash for one in shown for hash in (one.pixel_hash, one.file_hash))
    return MediaSet(frozenset(one.source_hash for one in shown), stored)


@dataclass(frozen=True)
class SampleSelection:
    """A cached part, with what became of each picture and clip that it names."""

    label: str
    table: InputFile | None
    part: SamplePart
    media: Sequence[Resolved | str]  # or why it cannot be used
    splits: Mapping[tuple[int, ...], Split | None]  # of each of the part's media sets; None leaves it out
    validation: float
    held_out_answers: frozenset[int] = frozenset()  # hashes of those that are validation documents too
    source = SOURCE

    @property
    def key(self) -> str:
        splits = list(self.splits.values())
        return digest(
            self.part.file.checksum, self.media, splits, self.validation, sorted(self.held_out_answers)
        )

    @property
    def text_bytes(self) -> int:
        return self.part.text_bytes

    def split_of(self, sample: CachedSample) -> Split | None:
        """By its pictures and clips, so that all questions about one stay together, or else by its text."""
        split: Split | None = "train"
        if sample.media:
            split = self.splits[tuple(sample.media)]
        elif held_out(np.array(_text_hash(sample), np.uint64), self.validation):
            split = "validation"
        if (
            split == "train"
            and self.held_out_answers
            and self.held_out_answers.intersection(_answer_hashes(sample))
        ):
            return None
        return split

    def answer_hashes(self, store: Store, split: Split) -> np.ndarray:
        samples = (sample for sample in read_samples(store, self.part) if self.split_of(sample) == split)
        return np.array([hash for sample in samples for hash in _answer_hashes(sample)], np.uint64)

    def training_texts(self, store: Store) -> Iterator[pa.LargeStringArray]:
        texts = []
        for sample in read_samples(store, self.part):
            if self.split_of(sample) == "train":
                shown = [
                    found for number in sample.media if isinstance(found := self.media[number], Resolved)
                ]
                texts += [f"{turn.role}\n" for turn in sample.turns] + list(texts_of(sample.turns))
                texts += [timestamp(time) for found in shown for time in found.shape.times[:4]]
        if texts:
            yield pa.array(texts, pa.large_string())


def _answer_hashes(sample: CachedSample) -> list[int]:
    answers = ["".join(texts_of([turn])) for turn in sample.turns if turn.role == "assistant"]
    return [split_hash(answer) for answer in answers if len(answer.strip().encode()) >= LABEL_BYTES]


def _text_hash(sample: CachedSample) -> int:
    turns = [(turn.role, ["".join(texts_of([turn])).strip()]) for turn in sample.turns]
    return xxhash.xxh3_64_intdigest(json.dumps(turns).encode())


class SampleShard(Stored):
    key: str
    files: list[SampleFile]
    held_out: int  # left out, so that no picture or text is in both splits
    broken: int
    broken_file: StoredFile | None
    first_fault: str | None

    @property
    def all_files(self) -> list[StoredFile]:
        return [*self.files, *([self.broken_file] if self.broken_file else [])]


@dataclass(frozen=True)
class SampleJob:
    store: Store
    selection: SampleSelection
    vocabulary: Vocabulary
    settings: EncoderSettings
    skip_bad_records: bool

    @functools.cached_property
    def key(self) -> str:
        settings = self.settings.model_dump(include={"timestamps", "max_length", "append_end_of_text"})
        return digest(SAMPLE_VERSION, self.selection.key, settings, self.vocabulary.fingerprint)

    @property
    def record_name(self) -> str:
        return f"cache/vision/{self.key}.json"

    @property
    def size(self) -> int:
        return self.selection.part.file.bytes

    @property
    def label(self) -> str:
        return self.selection.label


def layout_for(store: Store, vocabulary: Vocabulary, settings: EncoderSettings) -> Layout:
    return Layout(tokenizer_of(store, vocabulary), settings)


def write_samples(job: SampleJob) -> SampleShard:
    layout, selection = layout_for(job.store, job.vocabulary, job.settings), job.selection
    rows: dict[Split, list[dict[str, Any]]] = {}
    left_out = 0
    with ExitStack() as stack:
        bad = BadRecords(job.store, f"cache/vision/{job.key}-bad.jsonl", job.skip_bad_records, stack)
        for sample in read_samples(job.store, selection.part):
            stopping.check()
            named = [selection.media[number] for number in sample.media]
            shown = [found for found in named if isinstance(found, Resolved)]
            reason = next((found for found in named if isinstance(found, str)), None)
            try:
                encoded = None if reason else layout.encode(sample.turns, [found.shape for found in shown])
            except TooLongError as error:
                encoded, reason = None, str(error)
            if encoded is None:
                file = selection.table or InputFile(sample.path, sample.path, 0, "")
                bad.add(SOURCE, file, Broken(sample.line, reason or ""))
                continue
            if (split := selection.split_of(sample)) is None:
                left_out += 1
                continue
            rows.setdefault(split, []).append(
                {
                    "input_ids": encoded.ids.astype(np.uint32),
                    "is_answer": encoded.is_answer,
                    "answer_tokens": int(encoded.is_answer.sum()),
                    "media": [found._asdict() for found in shown],
                    "path": sample.path,
                    "line": sample.line,
                    "media_hash": min(found.source_hash for found in shown) if shown else _text_hash(sample),
                    "answer_hashes": _answer_hashes(sample),
                }
            )
    files = [_write(job, split, found) for split, found in sorted(rows.items())]
    shard = SampleShard(
        key=job.key,
        files=files,
        held_out=left_out,
        broken=bad.count,
        broken_file=bad.describe(),
        first_fault=bad.first,
    )
    job.store.save_record(job.record_name, shard)
    return shard


def _write(job: SampleJob, split: Split, rows: list[dict[str, Any]]) -> SampleFile:
    schema = pa.schema(
        [
            ("input_ids", pa.list_(pa.uint16() if job.vocabulary.size <= 1 << 16 else pa.uint32())),
            ("is_answer", pa.list_(pa.bool_())),
            ("answer_tokens", pa.int32()),
            ("media", pa.list_(MEDIA_TYPE)),
            ("path", pa.string()),
            ("line", pa.int64()),
            ("media_hash", pa.uint64()),
            ("answer_hashes", pa.list_(pa.uint64())),
        ]
    )
    for row in rows:
        row["input_ids"] = row["input_ids"].astype(
            schema.field("input_ids").type.value_type.to_pandas_dtype()
        )
    name = f"cache/vision/{job.key}-{split}.parquet"
    with job.store.create(name, durable=True) as file:
        table = pa.Table.from_pylist(rows, schema)
        pq.write_table(
            table,
            file,
            ROW_GROUP_SAMPLES,
            compression="zstd",
            write_statistics=False,
            write_page_checksum=True,
        )
    return SampleFile(
        **job.store.describe(name).model_dump(),
        split=split,
        rows=len(rows),
        rows_a_group=ROW_GROUP_SAMPLES,
        answered=sum(row["answer_tokens"] > 0 for row in rows),
        tokens=sum(len(row["input_ids"]) for row in rows),
    )
