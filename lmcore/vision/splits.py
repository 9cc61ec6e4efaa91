"""Which split a sample with pictures or clips goes to, and the check that none of those is in both."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from lmcore.sources.settings import Split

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
    multiple = {media.sources for media in sets if len(media.sources) > 1}
    uses = Counter(source for sources in multiple for source in sources)
    common = {source for source, count in uses.items() if count > COMMON_AFTER_SETS}
    candidates = (media for media in sets if _is_held_out(media.sources, share))
    held_out = {media for media in candidates if common.isdisjoint(media.sources)}
    held_out_alone = {source for media in held_out if len(media.sources) == 1 for source in media.sources}

    splits: dict[MediaSet, Split | None] = dict.fromkeys(sets)
    trained: set[int] = set()
    for media in splits:
        if media not in held_out and held_out_alone.isdisjoint(media.sources):
            splits[media] = "train"
            trained.update(media.sources, media.stored)
    for media in held_out:
        if trained.isdisjoint(media.hashes):
            splits[media] = "validation"
    return splits


def assign_pinned_splits(
    sets: Mapping[Split | None, Collection[MediaSet]], share: float
) -> dict[Split | None, dict[MediaSet, Split | None]]:
    """Give each set its split, where some sources have a split of their own. Both are by that split, or None.

    What a source holds out is left out of the others, and what they hold out is left out of one that only trains.
    """
    held_out = {hash for media in sets["validation"] for hash in media.hashes}
    free = assign_splits([media for media in sets[None] if held_out.isdisjoint(media.hashes)], share)
    held_out.update(hash for media, split in free.items() if split == "validation" for hash in media.hashes)
    return {
        "validation": dict.fromkeys(sets["validation"], "validation"),
        None: {media: free.get(media) for media in sets[None]},
        "train": {media: "train" if held_out.isdisjoint(media.hashes) else None for media in sets["train"]},
    }


def _is_held_out(hashes: frozenset[int], share: float) -> bool:
    # The lowest of n hashes is under this limit for `share` of all sets, whatever n is.
    limit = 1 - (1 - share) ** (1 / len(hashes))
    return min(hashes) < limit * 2**64
