"""Which documents a run's model has trained on, through all its ancestors, so that it is never scored on them.

Those are the training split of its version, and the hashes in its seen.npy: what its ancestors trained on and its
own version does not. Versions share most of their shards, so only the shards that differ are read.
"""

import io
from collections.abc import Iterable

import numpy as np

from lmcore.dataset.dataset import Dataset
from lmcore.dataset.hashes import NO_HASHES, row_hashes
from lmcore.dataset.manifest import ShardFile
from lmcore.runs.run import Run

SEEN_FILE = "seen.npy"


def version_of(run: Run) -> Dataset | None:
    return Dataset.open(run.store.root, run.record.dataset) if run.has_dataset else None


def trained_outside(run: Run, dataset: Dataset) -> np.ndarray:
    """Return sorted hashes that cover all that the run's model trained on, apart from `dataset`'s training split."""
    try:
        inherited = np.load(io.BytesIO(run.store.read(f"{run.folder}/{SEEN_FILE}")))
    except FileNotFoundError:
        inherited = NO_HASHES
    if run.record.dataset == dataset.id or not (own := version_of(run)):
        return inherited
    return np.union1d(inherited, _hashes(own, _training_files_only_in(own, dataset)))


def note_inherited(run: Run, dataset: Dataset) -> float:
    """Record what a new run's ancestors trained on, while their version is there. Return its `unseen_tail`."""
    unseen_tail = tail_share(dataset)
    if not (run.record.started_from and (parent := Run.load(run.store, run.record.started_from))):
        return unseen_tail
    seen = trained_outside(parent, dataset)
    if len(seen) and (earlier := version_of(parent)):
        seen = np.setdiff1d(seen, _hashes(dataset, _training_files_only_in(dataset, earlier)))
    if len(seen):
        np.save(content := io.BytesIO(), seen)
        run.write(SEEN_FILE, content.getvalue())
    return min(unseen_tail, unseen_tail_of(parent))


def unseen_tail_of(run: Run) -> float:
    """Return the share at the end of each file that the run's model has not trained on, if a tail split cut it."""
    if not run.record.created and (dataset := version_of(run)):  # release 0.1.0 did not record it
        return tail_share(dataset)
    return run.record.unseen_tail


def tail_share(dataset: Dataset) -> float:
    """Return the share that a version holds out at the end of each file, or 0 if it splits by document."""
    split = dataset.manifest.settings["split"]
    return split["validation"] if split["by"] == "tail" else 0


def _training_files_only_in(dataset: Dataset, other: Dataset) -> list[ShardFile]:
    shared = {file.checksum for file in other.manifest.shards("train")}
    return [file for file in dataset.manifest.shards("train") if file.checksum not in shared]


def _hashes(dataset: Dataset, files: Iterable[ShardFile]) -> np.ndarray:
    return np.concatenate([NO_HASHES, *(row_hashes(dataset.store, file).ravel() for file in files)])
