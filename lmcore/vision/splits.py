"""Which split a sample with pictures or clips goes to, and the check that none of those is in both."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from lmcore.arrays import open_parquet
from lmcore.dataset.manifest import Manifest, SampleFile
from lmcore.dataset.store import Store
from lmcore.documents.settings import Split
from lmcore.vision.media import pixel_hash, visual_at

# A picture in more different sets than this, such as a logo, always trains. It is a count and not a share,
# because new files must never make a picture less common: its samples could then leave training.
COMMON_AFTER_SETS = 16


class MediaSet(NamedTuple):
    """The pictures and clips that one sample shows."""

    sources: frozenset[int]  # hashes of their pixels before resizing
    # Hashes of the files, and of the pixels after resizing, when different sources may have become equal.
    stored: frozenset[int]

    @property
    def hashes(self) -> frozenset[int]:
        return self.sources | self.stored


def assign_splits(sets: Collection[MediaSet], share: float) -> dict[MediaSet, Split | None]:
    """Give each set its split, or None if it has to be left out so that no picture is in both.

    1. A set is held out if its lowest hash is low enough, and it has no common picture. New files cannot
       make that true of a set for which it was false, so they move nothing from training to validation.
    2. A training set is left out if it has a picture that is held out alone.
    3. A held-out set is left out if it has a picture that still trains.
    """
    several = {one.sources for one in sets if len(one.sources) > 1}
    uses = Counter(source for sources in several for source in sources)
    common = {source for source, count in uses.items() if count > COMMON_AFTER_SETS}
    held = {one for one in sets if _is_held_out(one.sources, share) and common.isdisjoint(one.sources)}
    held_alone = {source for one in held if len(one.sources) == 1 for source in one.sources}

    splits: dict[MediaSet, Split | None] = dict.fromkeys(sets)
    trained: set[int] = set()
    for one in splits:
        if one not in held and held_alone.isdisjoint(one.sources):
            splits[one] = "train"
            trained.update(one.sources, one.stored)
    for one in held:
        if trained.isdisjoint(one.hashes):
            splits[one] = "validation"
    return splits


def _is_held_out(hashes: frozenset[int], share: float) -> bool:
    # The lowest of n hashes is under this limit for `share` of all sets, whatever n is.
    limit = 1 - (1 - share) ** (1 / len(hashes))
    return min(hashes) < limit * 2**64


class _Place(NamedTuple):
    """Where a version stores a picture or clip, as a sample's `media` gives it."""

    file: str
    row_group: int
    row: int


def shared_media(store: Store, manifest: Manifest) -> Iterator[str]:
    """Name each training file that shows a picture or clip of the validation split, by reading the pixels."""
    if not (manifest.sample_files("train") and manifest.sample_files("validation")):
        return
    identities = {
        place: identity for file in manifest.media for place, identity in _identities(store, file.path)
    }
    held: dict[int | str, str] = {}
    for file in manifest.sample_files("validation"):
        for origin, places in _samples(store, file):
            for place in places:
                held.update(dict.fromkeys(identities.get(place, ()), origin))
    for file in manifest.sample_files("train"):
        count, example = 0, ""
        for origin, places in _samples(store, file):
            others = [held[one] for place in places for one in identities.get(place, ()) if one in held]
            if others:
                count += 1
                example = example or f"{origin} and {others[0]}"
        if count:
            yield (
                f"{file.path}: {count:,} of its samples show a picture or clip that is in the validation "
                f"split too, such as {example}"
            )


def _identities(store: Store, path: str) -> Iterator[tuple[_Place, tuple[int, str]]]:
    """A hash of the pixels, and the file's checksum, since one clip may be stored at several sizes."""
    with store.open(path) as stream:
        parquet = open_parquet(stream)
        for number in range(parquet.num_row_groups):
            group = parquet.read_row_group(number, use_threads=False)
            for row, checksum in enumerate(group["checksum"].to_pylist()):
                yield _Place(path, number, row), (pixel_hash(visual_at(group, row)), checksum)


def _samples(store: Store, file: SampleFile) -> Iterator[tuple[str, list[_Place]]]:
    with store.open(file.path) as stream:
        rows = open_parquet(stream).read(["path", "line", "media"], use_threads=False).to_pylist()
    for row in rows:
        yield f"{row['path']}, line {row['line']}", [_Place(**place) for place in row["media"]]
