"""Writing a version's catalog."""

from collections.abc import Sequence

from lmcore.cleaning.selection import Selection
from lmcore.dataset.catalog import Catalog, ListedPart, MediaPlace, ShownMedia
from lmcore.dataset.manifest import Manifest
from lmcore.preparation.selecting import Kept
from lmcore.preparation.shards import Encoded, Shard
from lmcore.storage import layout
from lmcore.storage.store import Store, StoredFile
from lmcore.vision.media import StoredMedia


def save_catalog(store: Store, manifest: Manifest, kept: Kept, shards: Sequence[Encoded]) -> None:
    version = manifest.id
    encoded = {selection.key: shard for _, selection, shard in shards}
    selections = [kept.selections[number] for number in kept.merge_order]
    for number, selection in enumerate(selections):
        if selection.part.has_samples:
            store.save_record(layout.catalog_media(version, number), _shown_media(selection))
    parts = [
        ListedPart(
            source=selection.source,
            key=selection.key,
            # What samples show is in a record of its own, which only the monitor reads.
            part=selection.part.model_copy(update={"media": (), "media_sets": ()}),
            loaded=selection.loaded,
            rule=selection.rule._replace(by_media=()),
            splits=[file.split for file in encoded[selection.key].tokens],
            has_samples=selection.part.has_samples,
            dropped=selection.drops.counts,
            drops_start=selection.drops.start,
            set_aside=encoded[selection.key].set_aside_rows,
            too_long=encoded[selection.key].too_long_rows,
            text_files=() if selection.part.has_text else _text_files(encoded[selection.key]),
        )
        for selection in selections
    ]
    merged = kept.merged
    catalog = Catalog(
        parts=parts,
        rows_file=merged.rows.path,
        fates_file=merged.fates.path,
        reasons=merged.reasons,
        vocabulary=manifest.vocabulary,
    )
    store.save_record(layout.catalog(version), catalog)


def _text_files(shard: Shard) -> tuple[StoredFile, ...]:
    return (shard.remainder, *shard.tokens) if shard.remainder else shard.tokens


def _shown_media(selection: Selection) -> ShownMedia:
    sets = ([selection.media[index] for index in indices] for indices in selection.part.media_sets)
    return ShownMedia(
        sets=[[MediaPlace(*item[:3]) for item in items if isinstance(item, StoredMedia)] for items in sets]
    )
