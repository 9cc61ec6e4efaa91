"""Publishing: a version's files are put in place, its manifest is written, and `dataset` switches to it."""

import re
from collections.abc import Iterator, Mapping

from lmcore.base.errors import BusyError, DamagedError, InputError, unknown
from lmcore.dataset.manifest import Manifest, read_manifest
from lmcore.storage.object_store import ObjectStore
from lmcore.storage.store import Store

CURRENT, HISTORY, PINS = "dataset", "history.txt", "pins"
VERSION_NAME = re.compile(r"[0-9a-f]{16}")


def manifest_if_whole(store: Store, folder: str = CURRENT) -> Manifest | None:
    """Return None for a version that is not there, or that is damaged and so has to be published again."""
    try:
        return read_manifest(store, folder)
    except (FileNotFoundError, DamagedError):
        return None


def stored_manifests(store: Store) -> Iterator[Manifest]:
    """Yield those that are whole, newest first."""
    return filter(None, (manifest_if_whole(store, f"versions/{version}") for version in history(store)))


def current_id(store: Store) -> str | None:
    """From the link where there is one, so that a damaged manifest does not cost a version its place."""
    if (target := store.target(CURRENT)) != CURRENT:
        return target.rpartition("/")[2]
    return manifest.id if (manifest := manifest_if_whole(store)) else None


def history(store: Store) -> list[str]:
    """Return the versions, newest first. Those that a lost or damaged history leaves out go by their files' times."""
    listed = next(store.read_each([HISTORY])).decode(errors="replace").split()
    stored = set(filter(VERSION_NAME.fullmatch, store.names("versions")))
    others = [
        version for version in stored.difference(listed) if store.exists(f"versions/{version}/manifest.json")
    ]
    others.sort(key=lambda version: store.modified(f"versions/{version}/manifest.json"), reverse=True)
    return [version for version in listed if version in stored] + others


def write_history(store: Store, versions: list[str]) -> None:
    store.write_if_changed(HISTORY, "".join(f"{version}\n" for version in dict.fromkeys(versions)).encode())


def pins(store: Store) -> list[str]:
    return store.names(PINS)


def set_pin(store: Store, version: str | None, pinned: bool) -> str:
    """By default, of the current version."""
    known = [name for name in store.names("versions") if store.exists(f"versions/{name}/manifest.json")]
    if not known:
        raise InputError(f"There is no dataset in {store.root}.")
    version = version or current_id(store) or ""
    if version not in (known if pinned else pins(store)):
        raise InputError(
            unknown("version" if pinned else "pinned version", version, known if pinned else pins(store))
        )
    if pinned:
        store.write(f"{PINS}/{version}", b"", durable=True, scratch=".locks")
    else:
        store.remove(f"{PINS}/{version}")
    return version


def publish_by_reference(
    store: ObjectStore, manifest: Manifest, cached: Mapping[str, str], seen: str | None
) -> None:
    """With no links, shards stay where they are and the manifest says where that is.

    `seen` is the current manifest's revision when the build began.
    """
    version, locations = f"versions/{manifest.id}", dict(cached)
    for file in manifest.other_files:
        locations[file.path] = name = f"{version}/{file.path}"
        if not store.exists(name) or store.describe(name).checksum != file.checksum:
            store.copy(cached[file.path], name)
    content = manifest.model_copy(update={"locations": locations}).model_dump_json().encode()
    store.write_if_changed(f"{version}/manifest.json", content)
    write_history(store, [manifest.id, *history(store)])
    current = f"{CURRENT}/manifest.json"
    if not store.holds(current, content) and not store.replace(current, content, seen):
        raise BusyError(
            f"Another run published to {store.root} while this one worked, so this one published nothing. "
            "Its work is cached: run it again."
        )


def publish(store: Store, manifest: Manifest, cached: Mapping[str, str]) -> None:
    """`cached` maps each path in the manifest to the intact file that it should be.

    Publishing a version again mends it, and touches only what is wrong.
    """
    version = f"versions/{manifest.id}"
    for file in manifest.files:
        name = f"{version}/{file.path}"
        if file.path.endswith(".parquet"):
            store.link(cached[file.path], name)
        elif not store.exists(name) or store.describe(name).checksum != file.checksum:
            store.copy(cached[file.path], name)  # small and precious, so not a link that shares any damage
    store.write_if_changed(f"{version}/manifest.json", manifest.model_dump_json().encode())
    write_history(store, [manifest.id, *history(store)])
    if store.target(CURRENT) != version:
        store.point(CURRENT, version)
