"""Which documents a run's model has trained on, through all its ancestors, so that it is never scored on them.

Those are the training split of its version, and the hashes in its seen.npy: what its ancestors trained on and its
own version does not. Versions share most of their shards, so only the shards that differ are read.
"""

import io
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from lmcore.base.errors import DamagedError
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.hashes import COLUMNS, NO_HASHES, all_hashes, hashes_of, origin_hashes, read_columns
from lmcore.dataset.manifest import ChatFile, ShardFile, TokenFile
from lmcore.documents.splits import CUT_HASH, held_out
from lmcore.runs.run import Run

SEEN_FILE = "seen.npy"
ORIGIN = ("source", "path", "line")


def version_of(run: Run) -> Dataset:
    """Return the version that a run trained on. Raise DamagedError if it is damaged or gone."""
    if not run.has_dataset:
        raise DamagedError(f"Version {run.record.dataset} has been removed.")
    return Dataset.open(run.store.root, run.record.dataset)


def trained_outside(run: Run, dataset: Dataset) -> np.ndarray:
    """Return sorted hashes that cover all that the run's model trained on, apart from `dataset`'s training split."""
    try:
        inherited = np.load(io.BytesIO(run.store.read(f"{run.folder}/{SEEN_FILE}")))
    except FileNotFoundError:
        inherited = NO_HASHES
    if run.record.dataset == dataset.id:
        return inherited
    try:
        own = version_of(run)
        files = _training_files_only_in(own, dataset)
        seen = [all_hashes(own.store, files), _same_records(own, files, dataset)]
    except DamagedError:
        seen = [_outside_its_split(run, dataset)]
    return np.unique(np.concatenate([inherited, *seen]))


def note_inherited(run: Run, dataset: Dataset) -> float | None:
    """Record what a new run's ancestors trained on, while their version is there. Return its `unseen_tail`."""
    tails = [tail_share(dataset.manifest.settings)]
    if run.record.started_from and (parent := Run.load(run.store, run.record.started_from)):
        tails.append(parent.record.unseen_tail)
        seen = trained_outside(parent, dataset)
        if len(seen):
            with suppress(DamagedError):  # this only keeps the file small
                added = _training_files_only_in(dataset, version_of(parent))
                seen = np.setdiff1d(seen, all_hashes(dataset.store, added))
            np.save(content := io.BytesIO(), seen)
            run.write(SEEN_FILE, content.getvalue())
    return min(filter(None, tails), default=None)


def tail_share(settings: Mapping[str, Any]) -> float | None:
    """Return the share that a version's settings hold out at the end of each file, or None if they cut no file."""
    split = settings["split"]
    return split["validation"] if split["by"] == "tail" and split["validation"] else None


def _training_files_only_in(dataset: Dataset, other: Dataset) -> list[ShardFile]:
    shared = {file.checksum for file in other.manifest.shards("train")}
    return [file for file in dataset.manifest.shards("train") if file.checksum not in shared]


def _same_records(earlier: Dataset, trained: Iterable[ShardFile], dataset: Dataset) -> np.ndarray:
    """Return the hashes of validation documents that are trained records in another form, going by file and line.

    A record's text, and so its hash, changes with the filters, the source's fields and the cuts of a tail split.
    """
    before, now = earlier.manifest.settings, dataset.manifest.settings
    if _shaping(before, dataset.manifest.sources) == _shaping(now, earlier.manifest.sources):
        return NO_HASHES
    tables = (
        read_columns(earlier.store, file, ORIGIN)
        for file in trained
        if isinstance(file, TokenFile | ChatFile)
    )
    origins = np.concatenate([NO_HASHES, *map(origin_hashes, tables)])
    found = [NO_HASHES]
    for file in (*dataset.manifest.token_files("validation"), *dataset.manifest.chat_files("validation")):
        rows = read_columns(dataset.store, file, [*COLUMNS, *ORIGIN])
        is_trained = np.isin(origin_hashes(rows), origins)
        # With a tail split, a cut document's end was held out then too.
        if tail_share(before) and "split_hash" in rows.column_names:
            is_trained &= rows["split_hash"].to_numpy() != CUT_HASH
        found.append(hashes_of(rows)[is_trained].ravel())
    return np.concatenate(found)


def _shaping(settings: Mapping[str, Any], sources: Iterable[str]) -> object:
    """Return those of a version's settings that decide the text of these sources' records."""
    fields = {
        name: (source["text"], source.get("columns") or {})
        for name, source in settings.get("sources", {}).items()
        if name in sources
    }
    clean = settings.get("clean", {})
    return fields, [clean.get(key) for key in ("filters", "secrets", "pii")], tail_share(settings) is None


def _outside_its_split(run: Run, dataset: Dataset) -> np.ndarray:
    """Return the hashes of the validation rows that a run whose version is lost would not have held out."""
    split = run.record.recipe.get("split")
    if not split or split == dataset.manifest.settings["split"]:
        return NO_HASHES
    hashes = all_hashes(dataset.store, dataset.manifest.shards("validation")).reshape(-1, 2)
    if split["by"] == "document":
        hashes = hashes[~held_out(hashes[:, 1], split["validation"])]
    return hashes.ravel()
