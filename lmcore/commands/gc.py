"""`lmcore gc`: remove old versions, unused cache, spent checkpoints and, if asked, old runs' weights."""

from lmcore.base.retrying import retrying
from lmcore.export.writing import remove_old_exports
from lmcore.preparation.retention import find_garbage, remove
from lmcore.runs import freeing
from lmcore.runs.run import all_runs
from lmcore.storage import layout, locks
from lmcore.storage.opening import open_output
from lmcore.storage.store import Stored


class Collected(Stored):
    dry_run: bool
    versions: list[str]
    kept: dict[str, str]  # version: why it stays
    runs: list[str]  # whose weights go
    files: int
    bytes: int


def collect(output: str, keep: int, dry_run: bool, keep_runs: int | None = None) -> Collected:
    return retrying(lambda: _collect(output, keep, dry_run, keep_runs))


def _collect(output: str, keep: int, dry_run: bool, keep_runs: int | None) -> Collected:
    store = open_output(output)
    with (
        locks.hold(store, locks.DATASET_LOCK, "removing old versions"),
        locks.wait_and_hold(store, locks.MODEL_LOCK, "removing old weights"),
    ):
        old_runs = freeing.old_runs(store, keep_runs)
        spent = freeing.spent_checkpoints(all_runs(store))
        garbage = find_garbage(store, keep, to_free=[run.record.id for run in old_runs])
        weights = {run.record.id: names for run in old_runs if (names := freeing.bulky_files(run))}
        files = {*garbage.files, *spent, *(name for names in weights.values() for name in names)}
        freed = store.freed_bytes(files)
        exported = remove_old_exports(store, garbage.kept, dry_run)
        if not dry_run:
            store.remove_files(spent)
            for run in old_runs:
                freeing.free(run)
            remove(store, garbage)
    kept = {id: why for id, why in garbage.kept.items() if store.exists(layout.version(id))}
    return Collected(
        dry_run=dry_run,
        versions=garbage.versions,
        kept=kept,
        runs=list(weights),
        files=len(files) + exported,
        bytes=freed,
    )
