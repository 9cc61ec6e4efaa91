"""`lmcore gc`: remove old versions, unused cache and spent checkpoints."""

from dataclasses import replace

from lmcore.base.errors import InputError
from lmcore.base.retrying import retrying
from lmcore.preparation.retention import find_garbage, remove
from lmcore.runs.run import all_runs
from lmcore.storage import layout, locks
from lmcore.storage.opening import open_store
from lmcore.storage.store import Stored


class Collected(Stored):
    dry_run: bool
    versions: list[str]
    kept: dict[str, str]  # version: why it stays
    files: int
    bytes: int


def collect(output: str, keep: int, dry_run: bool) -> Collected:
    return retrying(lambda: _collect(output, keep, dry_run))


def _collect(output: str, keep: int, dry_run: bool) -> Collected:
    store = open_store(output)
    if not store.is_ours():
        raise InputError(f"{output} is not an lmcore output, so nothing in it is removed.")
    with locks.hold(store, locks.DATASET_LOCK, "removing old versions"):
        garbage = find_garbage(store, keep)
        checkpoints = [name for run in all_runs(store) if run.finished for name in run.checkpoint_files()]
        garbage = replace(garbage, files=garbage.files + checkpoints)
        freed = store.freed_bytes(garbage.files)
        if not dry_run:
            remove(store, garbage)
    kept = {id: why for id, why in garbage.kept.items() if store.exists(layout.version(id))}
    return Collected(
        dry_run=dry_run, versions=garbage.versions, kept=kept, files=len(garbage.files), bytes=freed
    )
