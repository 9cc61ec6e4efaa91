"""The stage that finds the pictures and clips that samples name, decodes each once, and splits samples by them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lmcore.chat.names import public_name
from lmcore.documents.parts import MediaRef, Part
from lmcore.documents.splits import SplitRule
from lmcore.preparation.build import Build
from lmcore.preparation.files import Files
from lmcore.preparation.filters import FilteredDocuments, FilteredPart
from lmcore.preparation.media_rows import table_of_unit
from lmcore.sources.files import InputFile
from lmcore.sources.fingerprints import FileGroup, fingerprint
from lmcore.sources.readers import fault
from lmcore.sources.settings import Split
from lmcore.sources.units import Unit, grouped
from lmcore.storage import layout
from lmcore.storage.store import StoredFile
from lmcore.vision.locating import NoFileError, locate
from lmcore.vision.media import MediaItem, MediaJob, StoredMedia
from lmcore.vision.splits import MediaSet, assign_pinned_splits

CLIPS_PER_JOB = 4
# On average, for files under each size.
PICTURES_PER_JOB = ((64 << 10, 256), (1 << 20, 64), (float("inf"), 16))

# By a unit's key and a path as that unit gives it: the file, or why there is none.
Located = dict[tuple[str, str], InputFile | str]


class PartMedia(NamedTuple):
    items: Sequence[StoredMedia | str]  # for each of the part's `media`: its pixels, or why it has none
    rule: SplitRule


class _DecodedPart(NamedTuple):
    part: Part
    pinned: Split | None  # the split of its whole source
    items: list[StoredMedia | str]


@dataclass(frozen=True)
class Media:
    # By source, the checksum of each file that its rows name.
    files: Mapping[str, Mapping[InputFile, str]] = field(default_factory=dict)
    shards: Mapping[str, StoredFile] = field(default_factory=dict)  # by their paths in a version
    parts: Mapping[str, PartMedia] = field(default_factory=dict)  # by the path of the part's file
    held_out: frozenset[int] = frozenset()  # the source hashes of what the validation split shows

    @property
    def checksums(self) -> dict[InputFile, str]:
        return {
            file: checksum for of_a_source in self.files.values() for file, checksum in of_a_source.items()
        }


def decode_media(build: Build, filtered: FilteredDocuments) -> Media:
    settings = build.recipe.media_settings
    if not settings:
        return Media()
    sample_parts = [item for item in filtered.parts if item.loaded.has_samples]
    located = _locate(build, sample_parts, filtered.documents.files)
    checksums = _checksums(build, sample_parts, located)
    packs = {unit.key: loaded.pack for unit, loaded in filtered.documents.units if loaded.pack}
    parts = []
    for item in sample_parts:
        named: list[MediaItem | str] = ["only dropped samples show it"] * len(item.loaded.media)
        for index, ref, line in _needed_media(item):
            named[index] = _item(
                item.unit, packs.get(item.unit.key), ref, line, located, checksums[item.unit.source]
            )
        parts.append((item, named))

    items = [item for _, named in parts for item in named if isinstance(item, MediaItem)]
    jobs = [MediaJob(group, settings, build.skip_bad_records) for group in _groups(items)]
    results = build.cache.results(jobs)
    shards = {layout.media_shard(job.key): results[job.key].file for job in jobs if job.key in results}
    if len(results) < len(jobs):  # a dry run, which cannot tell the splits without the pixels
        return Media(checksums, shards)
    decoded = {
        item.identity: f"{public_name(item.name)}: {result}" if isinstance(result, str) else result
        for job in jobs
        for item, result in zip(job.items, results[job.key].items, strict=True)
    }
    stored = [
        _DecodedPart(
            part.loaded,
            build.recipe.all_sources[part.unit.source].split,
            [item if isinstance(item, str) else decoded[item.identity] for item in named],
        )
        for part, named in parts
        if part.loaded.rows
    ]
    return Media(checksums, shards, *_with_splits(stored, build.recipe.split.validation))


def _needed_media(item: FilteredPart) -> Iterator[tuple[int, MediaRef, int]]:
    """Yield the index, reference and first line of all that a part's samples show, unless the filters dropped them."""
    part = item.loaded
    sets = item.filtered.kept_media_sets if item.filtered else range(len(part.media_sets))
    for index in sorted({index for number in sets for index in part.media_sets[number]}):
        yield index, *part.media[index]


def _locate(build: Build, parts: Sequence[FilteredPart], files: Files) -> Located:
    loose = {
        (source, media.name.strip()): media
        for source, found in files.by_role.items()
        for media, _ in found.loose
    }
    root_key = "vision.root" if build.recipe.vision else "`root`"
    located: Located = {}
    for item in parts:
        unit, table = item.unit, table_of_unit(item.unit)
        root = build.recipe.all_sources[unit.source].root
        for _, ref, line in _needed_media(item):
            if ref.packed or (unit.key, ref.name) in located:
                continue
            try:
                located[unit.key, ref.name] = (
                    locate(ref.name, table, root, root_key) if table else loose[unit.source, ref.name]
                )
            except NoFileError as error:
                if table and not build.skip_bad_records:
                    raise fault(
                        table, line, f"{error.reason}. Looked in {' and '.join(error.folders)}"
                    ) from None
                located[unit.key, ref.name] = error.reason
    return located


def _checksums(
    build: Build, parts: Sequence[FilteredPart], located: Located
) -> dict[str, dict[InputFile, str]]:
    """Fingerprint the files that were found. Each source is a group, since two may use one name for different files."""
    sources = {part.unit.key: part.unit.source for part in parts}
    files: dict[str, dict[InputFile, None]] = {name: {} for name in build.recipe.media_sources}
    for (unit, _), file in located.items():
        if isinstance(file, InputFile):
            files[sources[unit]][file] = None
    groups = {name: FileGroup(list(group)) for name, group in files.items()}
    fingerprints = fingerprint(build.cache, layout.MEDIA_FINGERPRINTS, groups)
    return {
        name: {file: fingerprints[name][file.name].checksum for file in group}
        for name, group in files.items()
    }


def _item(
    unit: Unit,
    pack: StoredFile | None,
    ref: MediaRef,
    line: int,
    located: Located,
    checksums: Mapping[InputFile, str],
) -> MediaItem | str:
    """Return what to decode for a reference, or why there is nothing."""
    table = table_of_unit(unit)
    if ref.packed:
        assert table and pack
        name, named_at = f"{table.name}, row {line:09d}", f"{table.location}, line {line}"
        return MediaItem(ref.kind, ref.name, ref.max_tokens, name, named_at, None, (pack.path, *ref.packed))
    file = located[unit.key, ref.name]
    if isinstance(file, str):
        return file
    named_at = f"{table.location}, line {line}: {public_name(ref.name)}" if table else file.location
    return MediaItem(ref.kind, checksums[file], ref.max_tokens, ref.name, named_at, file, None)


def _groups(items: Sequence[MediaItem]) -> list[list[MediaItem]]:
    """Divide the items among jobs. Copies are decoded once, under their first name."""
    unique: dict[object, MediaItem] = {}
    for item in sorted(items, key=lambda item: (item.name, item.checksum, item.max_tokens)):
        unique.setdefault(item.identity, item)

    def boundary(item: MediaItem) -> tuple[str, int]:
        if item.kind == "video":
            return item.name, CLIPS_PER_JOB
        return item.name, next(count for size, count in PICTURES_PER_JOB if item.size < size)

    by_kind = ([item for item in unique.values() if item.kind == kind] for kind in ("image", "video"))
    return [group for of_a_kind in by_kind for group in grouped(of_a_kind, boundary)]


def _with_splits(parts: Sequence[_DecodedPart], share: float) -> tuple[dict[str, PartMedia], frozenset[int]]:
    """Give each media set its split, and return the held-out media too.

    All parts are judged at once, since samples anywhere may share a picture.
    """
    sets = [
        [_media_set([items[n] for n in indices]) for indices in part.splitting_sets]
        for part, _, items in parts
    ]
    by_pin: dict[Split | None, set[MediaSet]] = {None: set(), "train": set(), "validation": set()}
    for decoded, of_a_part in zip(parts, sets, strict=True):
        by_pin[decoded.pinned].update(filter(None, of_a_part))
    splits = assign_pinned_splits(by_pin, share)
    result = {}
    for (part, pinned, items), of_a_part in zip(parts, sets, strict=True):
        # The split of a sample with no usable media is decided elsewhere, so it does not matter here.
        by_media = tuple(splits[pinned][media_set] if media_set else "train" for media_set in of_a_part)
        result[part.file.path] = PartMedia(items, SplitRule(pinned, share, by_media=by_media))
    held_out = (media for some in splits.values() for media, split in some.items() if split == "validation")
    return result, frozenset(source for media in held_out for source in media.sources)


def _media_set(items: Sequence[StoredMedia | str]) -> MediaSet | None:
    """Return the hashes of what a sample shows, or None if that is nothing, or any of it cannot be used."""
    usable = [item for item in items if isinstance(item, StoredMedia)]
    if not usable or len(usable) < len(items):
        return None
    stored = frozenset(hash for item in usable for hash in (item.pixel_hash, item.file_hash))
    return MediaSet(frozenset(item.source_hash for item in usable), stored)
