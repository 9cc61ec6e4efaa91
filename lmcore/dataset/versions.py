"""An output's versions: which is current, their history and pins, and publishing a new one."""

from collections.abc import Iterator, Mapping

from lmcore.base.errors import DamagedError, InputError, unknown_name
from lmcore.dataset.manifest import Manifest, read_manifest
from lmcore.storage import layout
from lmcore.storage.layout import CURRENT, HISTORY, PINS, VERSIONS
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
    """Return the versions' ids, newest first. Those that history.txt has lost go by their files' times."""
    listed = next(store.read_each([HISTORY])).decode(errors="replace").split()
    stored = set(filter(layout.VERSION_ID.fullmatch, store.names(VERSIONS)))
    unlisted = [id for id in stored.difference(listed) if has_version(store, id)]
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
        store.write(f"{PINS}/{id}", b"", durable=True, scratch=layout.LOCKS)
    else:
        store.remove(f"{PINS}/{id}")
    return id


def publish(store: Store, manifest: Manifest, cached: Mapping[str, str], revision: str | None) -> None:
    """Put a version's files in place, write its manifest, and make it current.

    `cached` maps each path in the manifest to the cached file that it should be. `revision` is the store's
    current revision when the build began. Publishing a version again repairs it, and touches only what is wrong.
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
    content = manifest.model_dump_json().encode()
    store.write_if_changed(layout.manifest(folder), content)
    write_history(store, [manifest.id, *history(store)])
    store.make_current(folder, content, revision)
