"""Parts: the Parquet files in which loaded documents are cached, each small enough for one job.

A part may leave out its text, which is then read from the input files during a build, and from the shards after it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, tee
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from pydantic import Field, InstanceOf

from lmcore.base import stopping
from lmcore.base.arrays import as_array, offsets_of, open_parquet, string_bytes
from lmcore.base.hashing import digest
from lmcore.chat.turns import Kind
from lmcore.sources.units import Unit
from lmcore.storage.jobs import CachedJob, JobResult, R
from lmcore.storage.store import Store, StoredFile

SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff"
SCHEMA = pa.schema(
    [
        ("path", pa.string()),
        ("line", pa.int64()),
        ("text_hash", pa.uint64()),
        ("split_hash", pa.uint64()),
        ("text_bytes", pa.int64()),
        ("empty", pa.bool_()),
        ("text", pa.large_string()),
        ("is_file", pa.bool_()),  # all or a piece of a file's text, and not a record of one
        ("no_text", pa.string()),  # why none could be extracted, as from a scan
        ("kept_fields", pa.large_string()),  # as a JSON object
    ]
)
EXTRAS = ["no_text", "kept_fields"]  # most parts have none
# What became of a dropped row: its reason's code, and the part and row of the copy that stayed, or -1.
FATE = np.dtype([("reason", "u1"), ("copy_part", "<i4"), ("copy_row", "<i4")])


class MediaRef(NamedTuple):
    """A picture or clip that a sample shows."""

    kind: Kind
    name: str  # the path as the table gives it, or the checksum of bytes that the table holds
    max_tokens: int  # for a clip; 0 for a picture
    packed: tuple[int, int] | None  # where those bytes are in the unit's pack: offset, size


class StoredGroup(NamedTuple):
    """A row group as a part's file has it."""

    first_row: int
    table: pa.Table


class TextSource(ABC):
    """Where the text is of a part that does not store it."""

    __slots__ = ()

    @abstractmethod
    def texts(self, store: Store, groups: Iterator[StoredGroup]) -> Iterator[pa.LargeStringArray]:
        """Yield the text of each group. They come in order, and have the columns `text_hash` and `text`."""


@dataclass(frozen=True)
class HeldText(TextSource):
    """Text that is in memory."""

    by_first_row: Mapping[int, pa.LargeStringArray]

    def texts(self, store: Store, groups: Iterator[StoredGroup]) -> Iterator[pa.LargeStringArray]:
        return (self.by_first_row[group.first_row] for group in groups)


class Part(JobResult):
    """Documents of one file, or of a whole group of small ones. Vision samples are documents with more columns."""

    file: StoredFile
    content: str  # a hash of the rows, so that the same documents are never tokenized twice
    row_groups: list[int]  # rows in each
    empty: int
    text_bytes: int
    # If not, the column `text` is null but for empty documents, and reading it needs a `text_source`.
    has_text: bool = True
    text_source: InstanceOf[TextSource] | None = Field(None, exclude=True)
    has_chats: bool = False  # if so, it has the column `conversation` too
    has_pairs: bool = False  # if so, it has the columns `pair` and `media_set` too
    # All that its samples show, each with the first line that does.
    media: tuple[tuple[MediaRef, int], ...] = ()
    # Each different list of indices into `media` that a sample has.
    media_sets: tuple[tuple[int, ...], ...] = ()
    # For pairs: how many of each list's first media decide its split. The others are of negatives.
    splitting_media: tuple[int, ...] = ()

    @property
    def has_samples(self) -> bool:
        """Whether its rows may show pictures or clips, as vision samples and some pairs do."""
        return bool(self.media_sets)

    @property
    def has_answers(self) -> bool:
        """Whether its rows are vision samples, whose answers are compared with held-out documents."""
        return self.has_samples and not self.has_pairs

    @property
    def is_of_text(self) -> bool:
        """Whether its rows are plain documents, which a filter may rewrite and a tail split may cut."""
        return not (self.has_samples or self.has_chats or self.has_pairs)

    @property
    def splitting_sets(self) -> Sequence[tuple[int, ...]]:
        """The media of each set that decide its split."""
        if not self.splitting_media:
            return self.media_sets
        return [indices[:count] for indices, count in zip(self.media_sets, self.splitting_media, strict=True)]

    @property
    def rows(self) -> int:
        return sum(self.row_groups)

    def with_source(self, text_source: TextSource | None) -> Self:
        return self.model_copy(update={"text_source": text_source})


def read_part(
    store: Store, part: Part, columns: Sequence[str] | None = None, groups: Iterable[int] | None = None
) -> Iterator[pa.Table]:
    """Yield a part's row groups, or those with these numbers, which are in order."""
    if part.has_text or (columns and "text" not in columns):
        yield from (group.table for group in _stored_groups(store, part, columns, groups))
        return
    assert part.text_source
    with_hashes = list(dict.fromkeys([*columns, "text_hash"])) if columns else None
    stored, to_fill = tee(_stored_groups(store, part, with_hashes, groups))
    for (_, table), text in zip(stored, part.text_source.texts(store, to_fill), strict=True):
        yield table.set_column(table.column_names.index("text"), "text", text).select(
            columns or table.column_names
        )


def read_rows_of_parts(
    store: Store, parts: Sequence[Part], rows: np.ndarray, columns: Sequence[str]
) -> Iterator[tuple[int, pa.Table]]:
    """Yield tables of some rows, which are numbered through all parts and in order, each with its part's index."""
    starts = offsets_of([part.rows for part in parts])
    bounds = np.searchsorted(rows, starts)
    for index in np.flatnonzero(np.diff(bounds)).tolist():
        for table in _read_rows(
            store, parts[index], rows[bounds[index] : bounds[index + 1]] - starts[index], columns
        ):
            yield index, table


def _read_rows(store: Store, part: Part, rows: np.ndarray, columns: Sequence[str]) -> Iterator[pa.Table]:
    starts = offsets_of(part.row_groups)
    bounds = np.searchsorted(rows, starts)
    groups = np.flatnonzero(np.diff(bounds)).tolist()
    if not part.has_text and read_column(store, part, "empty")[rows].all():
        part = part.model_copy(update={"has_text": True})  # as far as these rows go
    for group, table in zip(groups, read_part(store, part, columns, groups), strict=True):
        yield table.take(rows[bounds[group] : bounds[group + 1]] - starts[group])


def _stored_groups(
    store: Store, part: Part, columns: Sequence[str] | None, groups: Iterable[int] | None
) -> Iterator[StoredGroup]:
    starts = offsets_of(part.row_groups).tolist()
    with store.open(part.file.path) as stream:
        file = open_parquet(stream)
        for index in range(file.num_row_groups) if groups is None else groups:
            stopping.check()
            yield StoredGroup(starts[index], file.read_row_group(index, columns, use_threads=False))


def held_in_memory(store: Store, part: Part) -> Part:
    """Return a part that can be read several times without reading its input files each time."""
    if part.has_text or isinstance(part.text_source, HeldText):
        return part
    return part.with_source(_held(as_array(batch["text"]) for batch in read_part(store, part, ["text"])))


def _held(texts: Iterable[pa.LargeStringArray]) -> HeldText:
    texts = list(texts)
    return HeldText(dict(zip(offsets_of(list(map(len, texts))).tolist(), texts, strict=False)))


def read_column(store: Store, part: Part, column: str) -> np.ndarray:
    with store.open(part.file.path) as stream:
        return open_parquet(stream).read([column], use_threads=False)[column].to_numpy()


def start_of(text: pa.Scalar, chars: int) -> str:
    """Return a text's first characters, without decoding all of it."""
    return text.as_buffer()[: 4 * chars].to_pybytes().decode(errors="ignore")[:chars]


def metadata_column(field: str) -> str:
    return f"metadata {field}"


def text_hashes(text: pa.LargeStringArray) -> np.ndarray:
    offsets, data = string_bytes(text)
    view, hash_of = data.data, xxhash.xxh3_64_intdigest
    return np.array([hash_of(view[start:end]) for start, end in pairwise(offsets.tolist())], np.uint64)


def split_hash(text: str) -> int:
    """Hash a text without the white space around it, and with LF for CRLF.

    Programs add and drop these as they save a text, which must not move it to the other split.
    """
    return xxhash.xxh3_64_intdigest(text.strip(SPACES).replace("\r\n", "\n").encode())


def split_hashes(text: pa.LargeStringArray, hashes: np.ndarray) -> np.ndarray:
    """Return each text's `split_hash`, without decoding any. `hashes` are those of the texts as they are."""
    offsets = string_bytes(text).offsets
    trimmed_offsets, trimmed = string_bytes(pc.utf8_trim(text, SPACES))
    hashes, view, bounds = hashes.copy(), trimmed.data, trimmed_offsets.tolist()
    # Only those that differ are hashed again, and only those with a CR are copied.
    rows = np.flatnonzero(np.diff(trimmed_offsets) != np.diff(offsets)).tolist()
    hashes[rows] = np.array(
        [xxhash.xxh3_64_intdigest(view[bounds[row] : bounds[row + 1]]) for row in rows], np.uint64
    )
    returns = np.flatnonzero(trimmed == ord("\r"))
    for row in np.unique(np.searchsorted(trimmed_offsets, returns, "right") - 1).tolist():
        hashes[row] = xxhash.xxh3_64_intdigest(
            bytes(view[bounds[row] : bounds[row + 1]]).replace(b"\r\n", b"\n")
        )
    return hashes


def table_of(
    paths: pa.Array,
    lines: np.ndarray,
    text: pa.LargeStringArray,
    is_file: np.ndarray | None = None,
    no_text: Sequence[str | None] | None = None,
    kept_fields: Sequence[str | None] | None = None,
) -> pa.Table:
    """Return documents as a table of SCHEMA."""
    columns = {
        "path": paths,
        "line": lines,
        **_text_columns(text),
        "is_file": np.zeros(len(text), bool) if is_file is None else is_file,
        "no_text": no_text or pa.nulls(len(text), pa.string()),
        "kept_fields": kept_fields or pa.nulls(len(text), pa.large_string()),
    }
    return pa.table(columns, schema=SCHEMA)


def with_text(documents: pa.Table, text: pa.LargeStringArray) -> pa.Table:
    """Return the same documents with other texts, as a table of SCHEMA."""
    return pa.table({name: documents[name] for name in SCHEMA.names} | _text_columns(text), schema=SCHEMA)


def with_chats(documents: pa.Table, chats: Sequence[tuple[str, str]]) -> pa.Table:
    """Add each document's conversation, given as JSON and with its first question.

    Conversations are copies only if all of them is equal, and share a split if that question is.
    """
    conversations, questions = (pa.array(column, pa.large_string()) for column in zip(*chats, strict=True))
    columns = {
        "text_hash": text_hashes(conversations),
        "split_hash": split_hashes(questions, text_hashes(questions)),
        "empty": np.asarray(documents["no_text"].is_valid()),
        "conversation": conversations,
    }
    return with_columns(documents, columns)


def with_columns(documents: pa.Table, columns: Mapping[str, object]) -> pa.Table:
    """Replace some columns of a table, and add those that it lacks."""
    return pa.table(dict(zip(documents.column_names, documents.columns, strict=True)) | dict(columns))


def _text_columns(text: pa.LargeStringArray) -> dict[str, object]:
    sizes, hashes = np.diff(string_bytes(text).offsets), text_hashes(text)
    return {
        "text_hash": hashes,
        "split_hash": split_hashes(text, hashes),
        "text_bytes": sizes,
        "empty": pc.or_(sizes == 0, pc.utf8_is_space(text)),
        "text": text,
    }


def write_parts(
    store: Store, stem: str, batches: Iterator[pa.Table], limit: float, textless_parts: int = 0
) -> Iterator[Part]:
    """Write batches to files of about `limit` bytes of text each, whose names start with `stem`.

    The first `textless_parts` do not store their text. They come with it in memory.
    """
    number = 0
    while (batch := next(batches, None)) is not None:
        has_text, texts = number >= textless_parts, []
        name = f"{stem}-{number}{'' if has_text else '-rows'}.parquet"
        hashers = [xxhash.xxh3_128() for _ in range(4)]
        groups, empty, size, has_chats = [], 0, 0, "conversation" in batch.column_names
        with (
            store.create(name) as file,
            pq.ParquetWriter(
                file, batch.schema, compression="lz4", use_dictionary=["path"], write_statistics=False
            ) as writer,
        ):
            while batch is not None:
                if not has_text:
                    texts.append(as_array(batch["text"]))
                writer.write_table(batch if has_text else _without_text(batch), row_group_size=len(batch))
                offsets, paths = string_bytes(batch["path"].chunk(0).cast(pa.large_string()))
                columns = (np.diff(offsets), paths, batch["line"].to_numpy(), batch["text_hash"].to_numpy())
                for hasher, column in zip(hashers, columns, strict=True):
                    hasher.update(column.data)
                if any(batch[extra].null_count < len(batch) for extra in EXTRAS):
                    hashers[0].update(digest(batch.select(EXTRAS).to_pydict()).encode())
                groups.append(len(batch))
                empty += pc.sum(batch["empty"]).as_py()
                size += int(batch["text_bytes"].to_numpy().sum())
                batch = next(batches, None) if size < limit else None
        content = xxhash.xxh3_128_hexdigest(b"".join(hasher.digest() for hasher in hashers))
        yield Part(
            file=store.describe(name),
            content=content,
            row_groups=groups,
            empty=empty,
            text_bytes=size,
            has_text=has_text,
            text_source=None if has_text else _held(texts),
            has_chats=has_chats,
        )
        number += 1


def _without_text(batch: pa.Table) -> pa.Table:
    """Leave out all text but that of empty documents, which no shard has."""
    rows = pa.array(np.arange(len(batch)), mask=~batch["empty"].to_numpy())
    return batch.set_column(batch.column_names.index("text"), "text", batch["text"].take(rows))


@dataclass(frozen=True)
class PartJob(CachedJob[R]):
    """A job that works on one part."""

    unit: Unit
    part: Part

    @property
    def label(self) -> str:
        return self.unit.label

    @property
    def size(self) -> int:
        return self.part.text_bytes
