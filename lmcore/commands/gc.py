"""`lmcore gc`: remove old versions, unused cache and spent checkpoints."""

import os
from collections.abc import Iterable

from lmcore.base.errors import InputError
from lmcore.base.retrying import retrying
from lmcore.preparation.retention import (
    find_garbage,
    remove,
)
from lmcore.runs.run import Run, all_runs
from lmcore.storage import locks
from lmcore.storage.store import Store, open_store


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
    return retrying(lambda: _collect(output, keep, dry_run))


def _collect(output: str, keep: int, dry_run: bool) -> dict[str, object]:
    store = open_store(output)
    if not store.is_ours():
        raise InputError(f"{output} is not an lmcore output, so nothing in it is removed.")
    with locks.hold(store, locks.DATASET_LOCK, "removing old versions"):
        garbage = find_garbage(store, keep)
        garbage.files += [name for run in all_runs(store) for name in _spent_checkpoints(run)]
        freed = freed_bytes(store, garbage.files)
        if not dry_run:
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
