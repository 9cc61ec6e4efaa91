"""Removing old versions and unused cache. Only names that lmcore gives are ever removed."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from lmcore.base.errors import DamagedError
from lmcore.dataset.manifest import read_manifest
from lmcore.dataset.versions import CURRENT, VERSION_NAME, current_id, history, pins, write_history
from lmcore.runs.run import all_runs
from lmcore.storage.store import SCRATCH, Store, Stored

VERSION_FILE = re.compile(
    r"manifest\.json|(bad_records|dropped)\.jsonl|vocab/(tokenizer\.json|tokenizer_config\.json|vocab\.txt)"
    r"|(tokens|vision)/(train|validation)/\d{6,}-[0-9a-f]{12}\.parquet|media/[0-9a-f]{32}\.parquet"
)
RESULT_FOLDERS = ("documents", "clean", "tokens", "samples", "media", "vision")
CACHE_FOLDERS = (*RESULT_FOLDERS, "vocab", "builds")
CACHE_FILE = re.compile(
    r"(?P<key>[0-9a-f]{32}|[0-9a-f]{16})((-(\d+|train|validation|bad))?\.(json|jsonl|parquet|pack|npy)"
    r"|/(tokenizer\.json|tokenizer_config\.json|vocab\.txt))"
)


class Uses(Stored):
    """The keys in the cache that a version was built from. Losing this record costs only time."""

    keys: list[str]


def uses_name(version: str) -> str:
    return f"cache/builds/{version}.json"


@dataclass
class Garbage:
    versions: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)  # version: why
    files: list[str] = field(default_factory=list)


def find_garbage(store: Store, keep: int) -> Garbage:
    """`keep` counts the newest versions, the current one included. Hold the dataset's lock for this.

    Raises DamagedError if a record that says what is needed cannot be read.
    """
    garbage = Garbage()
    reasons = garbage.kept
    current = current_id(store)
    if current is None and store.exists(f"{CURRENT}/manifest.json"):
        raise DamagedError(
            f"{store.path(CURRENT)}/manifest.json is damaged. `lmcore prepare` writes it again."
        )
    recent = dict.fromkeys(filter(None, [current, *history(store)]))
    reasons |= dict.fromkeys(list(recent)[:keep], "recent")
    runs = all_runs(store)
    reasons |= {run.record.dataset: f"run {run.record.id} needs it" for run in runs if run.needs_its_dataset}
    reasons |= dict.fromkeys(pins(store), "pinned")
    if current:
        reasons[current] = "current"

    for version in filter(VERSION_NAME.fullmatch, store.names("versions")):
        if version not in reasons:
            # The manifest goes first, so that a half-removed version cannot be opened.
            names = sorted(
                filter(VERSION_FILE.fullmatch, store.walk(f"versions/{version}")), key="manifest.json".__ne__
            )
            garbage.versions += [version] * bool(names)
            garbage.files += [f"versions/{version}/{name}" for name in names]

    used = {*reasons, *_keys_of_shards(store, reasons)}
    for version in reasons:
        used.update(uses.keys if (uses := store.load_record(uses_name(version), Uses)) else ())
    for folder in CACHE_FOLDERS:
        matches = filter(None, map(CACHE_FILE.fullmatch, store.walk(f"cache/{folder}")))
        garbage.files += [f"cache/{folder}/{match[0]}" for match in matches if match["key"] not in used]
    garbage.files += [
        f"{SCRATCH}/{name}" for name in store.names(SCRATCH) if re.fullmatch("[0-9a-f]{32}", name)
    ]
    return garbage


def _keys_of_shards(store: Store, versions: Iterable[str]) -> Iterator[str]:
    """In a bucket, a version's shards lie in the cache. In a folder, it has links of its own to them."""
    if store.is_local:
        return
    for version in versions:
        folder = f"versions/{version}"
        try:
            locations = read_manifest(store, folder).locations.values()
        except (FileNotFoundError, DamagedError):
            if not store.exists(folder):
                continue
            raise DamagedError(
                f"{store.path(folder)}/manifest.json is damaged or missing, so that version's shards cannot be "
                "told from unused ones. Restore it, or delete its folder to give the version up."
            ) from None
        yield from (
            match["key"] for name in locations if (match := CACHE_FILE.fullmatch(os.path.basename(name)))
        )


def remove(store: Store, garbage: Garbage) -> None:
    store.remove_files(garbage.files)  # first, because writing the history needs space
    write_history(store, [version for version in history(store) if version in garbage.kept])
