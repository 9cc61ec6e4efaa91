"""An output's versions: which is current, their history and marks, and publishing a new one."""

from collections.abc import Iterator, Mapping

from lmcore.base.errors import DamagedError, InputError, unknown_name
from lmcore.dataset.manifest import Manifest, read_manifest
from lmcore.storage import layout
from lmcore.storage.layout import CURRENT, HISTORY, PINS, REJECTED, TRIALS, VERSIONS
from lmcore.storage.store import Store


def intact_manifest(store: Store, folder: str = CURRENT) -> Manifest | None:
    """Return a version's manifest, or None if it is missing or damaged and so has to be published again."""
    try:
        return read_manifest(store, folder)
    except (FileNotFoundError, DamagedError):
        return None


def stored_manifests(store: Store) -> Iterator[Manifest]:
    """Yield the intact manifests, newest first."""
    return filter(None, (intact_manifest(store, layout.version(id)) for id in history(store)))


def has_version(store: Store, id: str) -> bool:
    return store.exists(layout.manifest(layout.version(id)))


def current_id(store: Store) -> str | None:
    """Return the current version's id. It comes from the link if there is one, since a manifest may be damaged."""
    if (target := store.target(CURRENT)) != CURRENT:
        return target.rpartition("/")[2]
    manifest = intact_manifest(store)
    return manifest.id if manifest else None


def history(store: Store) -> list[str]:
    """Return the versions' ids, newest first. Those that history.txt has lost go by their files' times.

    A sweep's versions are left out.
    """
    listed = next(store.read_each([HISTORY])).decode(errors="replace").split()
    stored = set(filter(layout.VERSION_ID.fullmatch, store.names(VERSIONS)))
    unlisted = [id for id in stored.difference(listed, store.names(TRIALS)) if has_version(store, id)]
    unlisted.sort(key=lambda id: store.modified(layout.manifest(layout.version(id))), reverse=True)
    return [id for id in listed if id in stored] + unlisted


def write_history(store: Store, ids: list[str]) -> None:
    store.write_if_changed(HISTORY, "".join(f"{id}\n" for id in dict.fromkeys(ids)).encode())


def pins(store: Store) -> list[str]:
    return store.names(PINS)


def set_pin(store: Store, id: str | None, pinned: bool) -> str:
    """Pin or unpin a version, by default the current one, and return its id."""
    stored = [name for name in store.names(VERSIONS) if has_version(store, name)]
    if not stored:
        raise InputError(f"There is no dataset in {store.root}.")
    id = id or current_id(store) or ""
    kind, choices = ("version", stored) if pinned else ("pinned version", pins(store))
    if id not in choices:
        raise InputError(unknown_name(kind, id, choices))
    if pinned:
        _mark(store, PINS, id)
    else:
        store.remove(f"{PINS}/{id}")
    return id


def _mark(store: Store, folder: str, id: str) -> None:
    store.write(f"{folder}/{id}", b"", durable=True, scratch=layout.LOCKS)


def is_rejected(store: Store, id: str) -> bool:
    """Return whether a version was rolled back. One that is still current was not: that rollback was killed."""
    return store.exists(f"{REJECTED}/{id}") and current_id(store) != id


def roll_back(store: Store) -> tuple[str, str]:
    """Reject the current version, switch to the one before, and return both ids. Hold the dataset's lock."""
    current, earlier = version_before(store)
    read_manifest(store, layout.version(earlier))  # which raises if it is damaged
    _mark(store, REJECTED, current)
    switch_to(store, earlier, store.current_revision())
    return current, earlier


def version_before(store: Store) -> tuple[str, str]:
    """Return the current version's id, and that of the one that a rollback would return to."""
    if not (current := current_id(store)):
        raise InputError(f"There is no dataset in {store.root}.")
    earlier = [id for id in history(store) if id != current and not is_rejected(store, id)]
    if not earlier:
        raise InputError(
            f"No version before {current} is kept, so there is none to return to. Raise keep_versions to keep more."
        )
    return current, earlier[0]


def switch_to(store: Store, id: str, revision: str | None) -> None:
    """Make a stored version current. `revision` is what the store's was when the caller last looked."""
    folder = layout.version(id)
    write_history(store, [id, *history(store)])
    store.make_current(folder, store.read(layout.manifest(folder)), revision)
    for marks in (REJECTED, TRIALS):
        store.remove(f"{marks}/{id}")


def add_trial(store: Store, manifest: Manifest, cached: Mapping[str, str]) -> None:
    """Store a version as `add` does, but outside the history, so that no rollback can land on it."""
    if manifest.id not in history(store):
        _mark(store, TRIALS, manifest.id)
    add(store, manifest, cached)


def add(store: Store, manifest: Manifest, cached: Mapping[str, str]) -> None:
    """Put a version's files in place and write its manifest.

    `cached` maps each path in the manifest to the cached file that it should be. Adding a version again repairs it,
    and touches only what is wrong.
    """
    folder = layout.version(manifest.id)
    locations = {}
    for file in manifest.files:
        name = f"{folder}/{file.path}"
        if file.path.endswith(".parquet"):
            name = store.link(cached[file.path], name)
        elif not store.exists(name) or store.describe(name).checksum != file.checksum:
            store.copy(cached[file.path], name)  # it cannot be rebuilt, and a link would share any damage
        locations[file.path] = name
    if any(name != f"{folder}/{path}" for path, name in locations.items()):
        manifest = manifest.model_copy(update={"locations": locations})
    store.write_if_changed(layout.manifest(folder), manifest.model_dump_json().encode())
