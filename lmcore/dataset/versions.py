"""Publishing: a version's files are put in place, its manifest is written, and `dataset` switches to it."""

from collections.abc import Mapping

from lmcore.dataset.manifest import Manifest, read_manifest
from lmcore.dataset.object_store import ObjectStore
from lmcore.dataset.store import Store
from lmcore.errors import DamagedError, InputError, unknown

CURRENT, HISTORY, PINS = "dataset", "history.txt", "pins"


def current_manifest(store: Store) -> Manifest | None:
    """None if nothing is published, or if it is damaged and so has to be published again."""
    try:
        return read_manifest(store, CURRENT)
    except (FileNotFoundError, DamagedError):
        return None


def current_id(store: Store) -> str | None:
    """From the link where there is one, so that a damaged manifest does not cost a version its place."""
    if (target := store.target(CURRENT)) != CURRENT:
        return target.rpartition("/")[2]
    return manifest.id if (manifest := current_manifest(store)) else None


def history(store: Store) -> list[str]:
    """The versions that have been current, newest first."""
    return store.read(HISTORY).decode(errors="replace").split() if store.exists(HISTORY) else []


def write_history(store: Store, versions: list[str]) -> None:
    if versions != history(store):
        store.write(HISTORY, "".join(f"{version}\n" for version in versions).encode())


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
    store.write(f"{version}/manifest.json", content)
    if seen is None or store.read(f"{CURRENT}/manifest.json") != content:
        store.replace(f"{CURRENT}/manifest.json", content, seen)
    write_history(store, list(dict.fromkeys([manifest.id, *history(store)])))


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
    for optional in {"bad_records.jsonl", "dropped.jsonl"} - {file.path for file in manifest.files}:
        store.remove(f"{version}/{optional}")
    content = manifest.model_dump_json().encode()
    if not store.exists(f"{version}/manifest.json") or store.read(f"{version}/manifest.json") != content:
        store.write(f"{version}/manifest.json", content, durable=True)
    write_history(store, list(dict.fromkeys([manifest.id, *history(store)])))
    if store.target(CURRENT) != version:
        store.point(CURRENT, version)
