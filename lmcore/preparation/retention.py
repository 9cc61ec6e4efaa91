"""Removing old versions and unused cache. Only files with the names that lmcore gives are ever removed."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from lmcore.base.errors import DamagedError
from lmcore.dataset.manifest import read_manifest
from lmcore.dataset.versions import current_id, history, pins, write_history
from lmcore.preparation.build import Build
from lmcore.runs import promotions
from lmcore.runs.run import all_runs
from lmcore.storage import layout, locks
from lmcore.storage.store import Store, Stored


class UsedKeys(Stored):
    """The keys in the cache that a version was built from. Losing this record costs only time."""

    keys: list[str]


def note_used_keys(build: Build, version: str) -> None:
    build.store.save_record(layout.keys_used_by(version), UsedKeys(keys=build.cache.used_keys))


@dataclass(frozen=True)
class Garbage:
    versions: list[str]
    kept: dict[str, str]  # version: why it stays
    files: list[str]


def find_garbage(store: Store, keep: int, to_free: Collection[str] = ()) -> Garbage:
    """List what can be removed if the `keep` newest versions stay. The caller must hold the dataset's lock.

    `to_free` has the ids of runs that are about to be freed. Raises DamagedError if a record that says what is
    needed cannot be read.
    """
    kept = versions_to_keep(store, keep, to_free)
    old_versions, files = [], []
    for id in filter(layout.VERSION_ID.fullmatch, store.names(layout.VERSIONS)):
        folder = layout.version(id)
        if id not in kept and (names := list(filter(layout.VERSION_FILE.fullmatch, store.walk(folder)))):
            old_versions.append(id)
            # The manifest goes first, so that a half-removed version cannot be opened.
            files += sorted(
                (f"{folder}/{name}" for name in names), key=lambda name: name != layout.manifest(folder)
            )

    used = {*kept, *_keys_of_shards(store, kept)}
    for id in kept:
        if record := store.load_record(layout.keys_used_by(id), UsedKeys):
            used.update(record.keys)
    for folder in store.cache_folders():
        matches = (layout.CACHE_FILE.fullmatch(f"{folder}/{name}") for name in store.walk(folder))
        files += [match[0] for match in matches if match and match["key"] not in used]
    files += [f"{layout.TRIALS}/{id}" for id in store.names(layout.TRIALS) if id in old_versions]
    unfinished = filter(layout.SCRATCH_NAME.fullmatch, store.names(layout.SCRATCH))
    return Garbage(old_versions, kept, files + [f"{layout.SCRATCH}/{name}" for name in unfinished])


def versions_to_keep(store: Store, keep: int, to_free: Collection[str] = ()) -> dict[str, str]:
    """Return why each version that is needed stays."""
    current = current_id(store)
    if current is None and store.exists(layout.manifest()):
        raise DamagedError(f"{store.path(layout.manifest())} is damaged. `lmcore prepare` writes it again.")
    recent = list(dict.fromkeys(filter(None, [current, *history(store)])))
    kept = dict.fromkeys(recent[:keep], "recent")
    if locks.is_held(store, locks.SWEEP_LOCK):
        kept |= dict.fromkeys([*store.names(layout.TRIALS), *recent], "a sweep is running")
    runs = [run for run in all_runs(store) if run.record.id not in to_free]
    kept |= {run.record.dataset: f"run {run.record.id} needs it" for run in runs if run.needs_its_dataset}
    models = [promotion.run for promotion in promotions.active(store)[:2]]
    kept |= {
        run.record.dataset: f"the {'previous' if models.index(run.record.id) else 'current'} model trained on it"
        for run in runs
        if run.record.id in models
    }
    kept |= dict.fromkeys(pins(store), "pinned")
    if current:
        kept[current] = "current"
    return kept


def _keys_of_shards(store: Store, ids: Iterable[str]) -> Iterator[str]:
    """Yield the keys of the cached files that these versions point to, where they cannot link to them."""
    if store.has_links:
        return
    for folder in map(layout.version, ids):
        try:
            locations = read_manifest(store, folder).locations.values()
        except (FileNotFoundError, DamagedError):
            if not store.exists(folder):
                continue
            raise DamagedError(
                f"{store.path(layout.manifest(folder))} is damaged or missing, so that version's shards cannot be "
                "told from unused ones. Restore it, or delete its folder to give the version up."
            ) from None
        yield from (match["key"] for name in locations if (match := layout.CACHE_FILE.fullmatch(name)))


def remove(store: Store, garbage: Garbage) -> None:
    store.remove_files(garbage.files)  # first, because writing the history needs space
    write_history(store, [id for id in history(store) if id in garbage.kept])
