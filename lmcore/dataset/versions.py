"""Publishing: a version's files are put in place, its manifest is written, and `dataset` switches to it."""

from collections.abc import Mapping

from lmcore.dataset.manifest import Manifest, read_manifest
from lmcore.dataset.store import Store
from lmcore.errors import DamagedError

CURRENT = "dataset"


def current_manifest(store: Store) -> Manifest | None:
    """None if nothing is published, or if it is damaged and so has to be published again."""
    try:
        return read_manifest(store, CURRENT)
    except (FileNotFoundError, DamagedError):
        return None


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
    listed = {file.path for file in manifest.files}
    if "bad_records.jsonl" not in listed:
        store.remove(f"{version}/bad_records.jsonl")
    content = manifest.model_dump_json().encode()
    if not store.exists(f"{version}/manifest.json") or store.read(f"{version}/manifest.json") != content:
        store.write(f"{version}/manifest.json", content, durable=True)
    if store.target(CURRENT) != version:
        store.point(CURRENT, version)
