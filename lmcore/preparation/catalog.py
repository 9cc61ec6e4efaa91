"""A version's catalog: where the cache has each document that was read for it, and what became of that.

The monitor pages through documents with it. It is part of the cache, and `prepare` writes it again if it is lost.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lmcore.cleaning.selection import Selection
from lmcore.preparation.selecting import Kept
from lmcore.preparation.shards import Encoded
from lmcore.storage import layout
from lmcore.storage.store import Store, Stored
from lmcore.vision.media import StoredMedia


class ListedPart(Stored):
    source: str
    file: str
    row_groups: list[int]
    has_samples: bool
    dropped: dict[str, int]
    drops_start: int  # in `rows_file` and `fates_file`
    set_aside: tuple[int, ...]  # rows that cleaning kept, and that proved to be broken records

    @property
    def rows(self) -> int:
        return sum(self.row_groups)


class Catalog(Stored):
    parts: list[ListedPart]  # in the merge's order, by which a duplicate names its copy
    rows_file: str
    fates_file: str
    reasons: list[str]  # by their codes


class MediaPlace(NamedTuple):
    """Where a version has a picture or a clip."""

    file: str
    row_group: int
    row: int


class ShownMedia(Stored):
    """What the samples of one part show."""

    sets: list[list[MediaPlace]]  # by `media_set`


def save_catalog(store: Store, version: str, kept: Kept, samples: Sequence[Encoded]) -> None:
    set_aside = {selection.key: shard.set_aside_rows for _, selection, shard in samples}
    selections = [kept.selections[number] for number in kept.merge_order]
    for number, selection in enumerate(selections):
        if selection.part.has_samples:
            store.save_record(layout.catalog_media(version, number), _shown_media(selection))
    parts = [
        ListedPart(
            source=selection.source,
            file=selection.part.file.path,
            row_groups=selection.part.row_groups,
            has_samples=selection.part.has_samples,
            dropped=selection.drops.counts,
            drops_start=selection.drops.start,
            set_aside=set_aside.get(selection.key, ()),
        )
        for selection in selections
    ]
    merged = kept.merged
    catalog = Catalog(
        parts=parts, rows_file=merged.rows.path, fates_file=merged.fates.path, reasons=merged.reasons
    )
    store.save_record(layout.catalog(version), catalog)


def _shown_media(selection: Selection) -> ShownMedia:
    sets = ([selection.media[index] for index in indices] for indices in selection.part.media_sets)
    return ShownMedia(
        sets=[[MediaPlace(*item[:3]) for item in items if isinstance(item, StoredMedia)] for items in sets]
    )
