"""Removing old versions and unused cache. Only names that lmcore gives are ever removed."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from lmcore.dataset import locks
from lmcore.dataset.object_store import ObjectStore
from lmcore.dataset.store import SCRATCH, Store, Stored, open_store
from lmcore.dataset.versions import current_id, history, pins, write_history
from lmcore.errors import InputError
from lmcore.training.runs import Run, all_runs

DAY_SECONDS = 86_400
VERSION_NAME = re.compile(r"[0-9a-f]{16}")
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
    """The keys in the cache that a version was built from."""

    keys: list[str]


def uses_name(version: str) -> str:
    return f"cache/builds/{version}.json"


@dataclass
class Garbage:
    versions: list[str] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)  # version: why
    files: list[str] = field(default_factory=list)


def find_garbage(store: Store, keep: int, also_used: Iterable[str] = ()) -> Garbage:
    """`keep` counts the newest versions, the current one included."""
    garbage = Garbage()
    reasons = garbage.kept
    reasons |= dict.fromkeys(history(store)[:keep], "recent")
    runs = all_runs(store)
    reasons |= {run.record.dataset: f"run {run.record.id} needs it" for run in runs if run.needs_its_dataset}
    reasons |= dict.fromkeys(pins(store), "pinned")
    if current := current_id(store):
        reasons[current] = "current"

    for version in filter(VERSION_NAME.fullmatch, store.names("versions")):
        if version not in reasons:
            # The manifest goes first, so that a half-removed version cannot be opened.
            names = sorted(
                filter(VERSION_FILE.fullmatch, store.walk(f"versions/{version}")), key="manifest.json".__ne__
            )
            garbage.versions += [version] * bool(names)
            garbage.files += [f"versions/{version}/{name}" for name in names]

    used = {*also_used, *reasons}
    for version in reasons:
        used.update(uses.keys if (uses := store.load_record(uses_name(version), Uses)) else ())
    for folder in CACHE_FOLDERS:
        matches = filter(None, map(CACHE_FILE.fullmatch, store.walk(f"cache/{folder}")))
        garbage.files += [f"cache/{folder}/{match[0]}" for match in matches if match["key"] not in used]
    garbage.files += [
        f"{SCRATCH}/{name}" for name in store.names(SCRATCH) if re.fullmatch("[0-9a-f]{32}", name)
    ]
    if isinstance(store, ObjectStore):
        # With no lock, what is new and unused may be the work of a run that has yet to publish.
        retired = set(history(store))
        for version in garbage.versions:
            retired.update(
                uses.keys
                if version in retired and (uses := store.load_record(uses_name(version), Uses))
                else ()
            )
        garbage.files = [
            name
            for name in garbage.files
            if not retired.isdisjoint(re.split("[/.-]", name)) or store.age_seconds(name) > DAY_SECONDS
        ]
    return garbage


def remove(store: Store, garbage: Garbage) -> None:
    write_history(store, [version for version in history(store) if version in garbage.kept])
    store.remove_files(garbage.files)


def freed_bytes(store: Store, files: Iterable[str]) -> int:
    """A file frees nothing while another link to it stays."""
    if not store.is_local:
        return sum(map(store.size, files))
    links: dict[int, int] = {}
    freed = 0
    for name in files:
        status = os.lstat(store.path(name))
        links[status.st_ino] = links.get(status.st_ino, 0) + 1
        freed += status.st_size if links[status.st_ino] == status.st_nlink else 0
    return freed


def collect(output: str, keep: int, dry_run: bool) -> dict[str, object]:
    """`lmcore gc`"""
    from lmcore.tokenizer.vocabulary import latest_key

    store = open_store(output)
    if not store.is_ours():
        raise InputError(f"{output} is not an lmcore output, so nothing in it is removed.")
    with locks.hold(store, locks.DATASET_LOCK, "removing old versions"):
        garbage = find_garbage(store, keep, latest_key(store))
        garbage.files += [name for run in all_runs(store) for name in _spent_checkpoints(run)]
        freed = freed_bytes(store, garbage.files)
        if not dry_run:
            store.remove_files(garbage.files)  # first, because writing the history needs space
            remove(store, garbage)
    return {
        "dry_run": dry_run,
        "versions": garbage.versions,
        "kept": {
            version: why for version, why in garbage.kept.items() if store.exists(f"versions/{version}")
        },
        "files": len(garbage.files),
        "bytes": freed,
    }


def _spent_checkpoints(run: Run) -> list[str]:
    return run.checkpoint_files() if run.finished else []
