"""Removing what old runs no longer need, or nightly runs would fill the disk. Their records stay."""

import re

from lmcore.runs import promotions
from lmcore.runs.run import Run, all_runs
from lmcore.storage import locks
from lmcore.storage.store import Store

# Only these go. A freed run keeps run.json, metrics.jsonl, its samples and its cards.
BULKY_FILE = re.compile(
    r"(model|best)/(?!README\.md$)(adapter/)?[\w.-]+\.(safetensors|json|txt|md|jinja)"
    r"|checkpoints/step-[\w.-]+\.pt|losses/\w+\.json|metrics\.png|seen\.npy"
)


def spent_checkpoints(runs: list[Run]) -> list[str]:
    """Return the checkpoints of the runs that nothing will resume."""
    return [
        name
        for run in runs
        if (names := run.checkpoint_files())
        and (run.finished or run.record.diverged or run.record.given_up)
        and not run.is_running
        for name in names
    ]


def old_runs(store: Store, keep: int | None) -> list[Run]:
    """Return the runs whose weights can go if the `keep` newest stay. With None, none is newly chosen."""
    runs = all_runs(store)
    if keep is None:
        return [run for run in runs if run.record.freed and not run.is_running]
    with_weights = [run for run in runs if run.finished or (not run.record.freed and run.checkpoints())]
    kept = with_weights[-keep:] + [run for run in runs if run.is_running]
    kept += [run for run in with_weights if run.finished and run.record.awaits_decision]
    if locks.is_held(store, locks.SWEEP_LOCK):
        kept += [run for run in runs if run.record.is_trial]
    needed = {run.record.id for run in kept}
    needed |= {run.record.started_from or "" for run in kept if run.needs_its_dataset}
    needed |= {switch.run for switch in promotions.active(store)[:2]}
    return [run for run in runs if run.record.id not in needed and (run.record.freed or run in with_weights)]


def bulky_files(run: Run) -> list[str]:
    names = filter(BULKY_FILE.fullmatch, run.store.walk(run.folder))
    if run.record.format == 1:  # such an adapter holds only its own night, so later ones are built from it
        names = filter(lambda name: "/adapter/" not in name, names)
    return [f"{run.folder}/{name}" for name in names]


def free(run: Run) -> None:
    """Remove a run's weights and checkpoints. Call it within `promotions.switching`."""
    if not run.record.freed:
        run.save(freed=True, awaits_decision=False)  # first, or its missing files would count as damage
    run.store.remove_files(bulky_files(run))
