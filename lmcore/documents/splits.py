"""Whether a document trains or validates."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lmcore.base.arrays import as_array, offsets_of
from lmcore.documents.parts import SCHEMA, Part, read_column, read_part, with_text
from lmcore.sources.settings import Split, SplitSettings
from lmcore.storage.store import Store

WHOLE_DOCUMENT_BYTES = 64 << 10  # a tail split moves a shorter document whole, if the tail is no shorter
NEVER = np.iinfo(np.int64).max  # where the held-out text of a training document starts
CUT_HASH = 0  # the split_hash of both pieces of a document that a tail split cut


class SplitRule(NamedTuple):
    """All that decides the splits of one part, and so a piece of its shard's key."""

    fixed_split: Split | None = None
    hashed_share: float | None = None
    tail_share: float | None = None  # of each file in the part
    tail: tuple[int, int] | None = None  # of a file in several parts: its start in this one, and its size
    # For each of the part's media sets. None leaves its samples out; a sample with no media goes by `hashed_share`.
    by_media: tuple[Split | None, ...] = ()


def rules_for(parts: Sequence[Part], settings: SplitSettings, pinned: Split | None) -> list[SplitRule]:
    """Return the rules for the parts of one file, or for the one part of a group."""
    if pinned or not settings.validation:
        return [SplitRule(fixed_split=pinned or "train")] * len(parts)
    if settings.by == "document" or not parts[0].is_of_text:
        return [SplitRule(hashed_share=settings.validation)] * len(parts)
    if len(parts) == 1:
        return [SplitRule(tail_share=settings.validation)]
    starts = offsets_of([part.text_bytes for part in parts]).tolist()
    size = round(starts[-1] * settings.validation)
    rules = []
    for part, start in zip(parts, starts, strict=False):
        cut = starts[-1] - size - start
        if 0 < cut < part.text_bytes:
            rules.append(SplitRule(tail=(cut, size)))
        else:
            rules.append(SplitRule(fixed_split="train" if cut > 0 else "validation"))
    return rules


def held_out(hashes: np.ndarray, share: float) -> np.ndarray:
    return hashes < np.uint64(int(share * 2**64))


def validation_starts(store: Store, part: Part, rule: SplitRule) -> np.ndarray:
    """Return the byte at which each row's held-out text starts: 0, NEVER, or about where the row is to be cut."""
    if rule.tail or rule.tail_share:
        sizes = read_column(store, part, "text_bytes")
        starts, tail_sizes = _tail_starts(store, part, rule)
        cut = (sizes > np.minimum(tail_sizes, WHOLE_DOCUMENT_BYTES)) & (starts > 0) & (starts < sizes)
        return np.select([cut, starts * 2 < sizes], [starts, 0], NEVER)
    if rule.by_media and not rule.fixed_split:
        sets = read_column(store, part, "media_set")
        has_media = np.array([bool(indices) for indices in part.splitting_sets])[sets]
        by_media = np.array([split == "validation" for split in rule.by_media])[sets]
        by_text = held_out(read_column(store, part, "split_hash"), rule.hashed_share or 0)
        return np.where(np.where(has_media, by_media, by_text), 0, NEVER)
    if rule.hashed_share:
        return np.where(held_out(read_column(store, part, "split_hash"), rule.hashed_share), 0, NEVER)
    return np.full(part.rows, 0 if rule.fixed_split == "validation" else NEVER)


def split_batches(
    store: Store, part: Part, rule: SplitRule, kept: np.ndarray
) -> Iterator[tuple[Split, pa.Table]]:
    """Yield the part's rows for which `kept` is true, in batches of one split each."""
    all_starts = validation_starts(store, part, rule)
    rows = slice(0, 0)
    for batch in read_part(store, part, SCHEMA.names if part.is_of_text else None):
        rows = slice(rows.stop, rows.stop + len(batch))
        if not part.is_of_text:  # whose job says which rows it had to set aside
            batch = batch.append_column("row", pa.array(np.arange(rows.start, rows.stop)))
        keep, starts = kept[rows].copy(), all_starts[rows]
        # A row with no line end goes to the nearer side.
        validation = starts < batch["text_bytes"].to_numpy() / 2
        pieces: list[tuple[Split, pa.Table]] = []
        for row in np.flatnonzero(keep & (starts > 0) & (starts != NEVER)):
            if halves := _cut_at_line_end(batch.slice(row, 1), starts[row]):
                keep[row] = False
                pieces += [("train", halves[0]), ("validation", halves[1])]
        yield from _rows_of_split("train", batch, keep & ~validation, pieces)
        yield from _rows_of_split("validation", batch, keep & validation, pieces)


def _rows_of_split(
    split: Split, batch: pa.Table, chosen: np.ndarray, pieces: list[tuple[Split, pa.Table]]
) -> Iterator[tuple[Split, pa.Table]]:
    table = batch if chosen.all() else batch.filter(chosen)
    if cut := [piece for side, piece in pieces if side == split]:
        # The sort is stable, and the end of a cut document comes before whole ones on the same line.
        tables = [table, *cut] if split == "train" else [*cut, table]
        table = pa.concat_tables(tables).sort_by([("path", "ascending"), ("line", "ascending")])
    if len(table):
        yield split, table


def _tail_starts(store: Store, part: Part, rule: SplitRule) -> tuple[np.ndarray, np.ndarray]:
    """Return where the tail of each row's file starts, counted from the row's own start, and that tail's size."""
    rows = pa.concat_tables(read_part(store, part, ["path", "text_bytes"]))
    offsets = offsets_of(rows["text_bytes"].to_numpy())
    if rule.tail:
        return rule.tail[0] - offsets[:-1], np.full(len(rows), rule.tail[1])
    file_rows = offsets_of(np.bincount(as_array(rows["path"]).dictionary_encode().indices.to_numpy()))
    sizes = np.rint(np.diff(offsets[file_rows]) * (rule.tail_share or 0)).astype(np.int64)
    cuts, repeats = offsets[file_rows[1:]] - sizes, np.diff(file_rows)
    return np.repeat(cuts, repeats) - offsets[:-1], np.repeat(sizes, repeats)


def _cut_at_line_end(row: pa.Table, near: int) -> tuple[pa.Table, pa.Table] | None:
    text: bytes = row["text"][0].as_buffer().to_pybytes()
    ends = [text.rfind(b"\n", 0, near) + 1, text.find(b"\n", near) + 1]
    ends = [end for end in ends if text[:end].strip() and text[end:].strip()]
    if not ends:
        return None
    end = min(ends, key=lambda end: abs(end - near))

    def half(piece: bytes) -> pa.Table:
        array = pa.array([piece], pa.large_binary()).view(pa.large_string())
        table = with_text(row, array)
        return table.set_column(
            SCHEMA.get_field_index("split_hash"), "split_hash", pa.array([CUT_HASH], pa.uint64())
        )

    return half(text[:end]), half(text[end:])
