"""`lmcore find`: where a text is, which versions have it, which runs trained on them, and what else holds it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import re2

from lmcore.base.errors import DamagedError, InputError
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.searching import KEPT_SAMPLE, Hit, Search, rows_with
from lmcore.dataset.shard_text import REMAINDER_SUFFIX
from lmcore.export.writing import export_folders
from lmcore.preparation.retention import versions_to_keep
from lmcore.runs.run import Run, all_runs
from lmcore.storage import layout
from lmcore.storage.opening import open_output
from lmcore.storage.store import Store, Stored

MAX_DOCUMENTS = 1000
CHUNK_BYTES = 8 << 20
MAX_TEXT_CHARS = 2000
# These hold ids, weights and numbers, or are the pages of Prefect's UI.
NOT_SEARCHED = (
    ".parquet",
    ".pack",
    ".npy",
    ".safetensors",
    ".pt",
    ".bin",
    ".idx",
    ".tfrecord",
    ".png",
    ".js",
    ".css",
)
PART_FOLDERS = tuple(f"{layout.CACHE}/{folder}/" for folder in ("documents", "samples", "clean"))
SHARD_FOLDER = f"{layout.CACHE}/tokens"


class FoundDocument(Stored):
    source: str
    path: str
    line: int
    fate: str  # train, validation, or why it is in neither
    versions: list[str]


class FoundVersion(Stored):
    id: str
    kept_because: str | None  # None if `lmcore gc` would remove it


class FoundRun(Stored):
    id: str
    name: str | None
    dataset: str
    through: str | None  # the earlier run that trained on the text, if this one only began with its model


class Findings(Stored):
    documents: list[FoundDocument]  # the first MAX_DOCUMENTS
    count: int
    versions: list[FoundVersion]
    runs: list[FoundRun]
    unknown_runs: list[str]  # whose versions have been removed, so that nothing tells what they trained on
    other_files: list[str]


def find(output: str, text: str, other_folders: Sequence[str] = ()) -> Findings:
    """Search an output, the exports that its recipe keeps, and `other_folders`."""
    if not text.strip() or len(text) > MAX_TEXT_CHARS:
        raise InputError(f"Give a text to find, of up to {MAX_TEXT_CHARS:,} characters.")
    store = open_output(output)
    search = Search(store, text)
    kept_because = versions_to_keep(store, 1)
    stored = [id for id in store.names(layout.VERSIONS) if store.exists(layout.manifest(layout.version(id)))]
    versions: dict[Hit, list[str]] = {}
    published = set()  # the starts of the shards' keys
    for id in stored:
        dataset = Dataset.open(output, id)
        published |= {layout.key_of_shard(file.path) for file in dataset.manifest.tokens}
        for hit in dict.fromkeys(search.hits(dataset)):
            versions.setdefault(hit, []).append(id)
    trained = {id for hit, ids in versions.items() if hit.fate in ("train", KEPT_SAMPLE) for id in ids}
    runs = [run for run in all_runs(store) if run.has_begun or run.finished]
    found_runs = list(_runs_that_trained(runs, trained))
    folders = [store, *map(Store, [*export_folders(store), *other_folders])]
    return Findings(
        documents=[
            FoundDocument(**hit._asdict(), versions=versions[hit]) for hit in sorted(versions)[:MAX_DOCUMENTS]
        ],
        count=len({hit[:3] for hit in versions}),
        versions=[
            FoundVersion(id=id, kept_because=kept_because.get(id))
            for id in sorted({id for ids in versions.values() for id in ids})
        ],
        runs=found_runs,
        unknown_runs=sorted(
            {run.record.id for run in runs if run.record.dataset not in stored}
            - {run.id for run in found_runs}
        ),
        other_files=[
            *(folder.path(name) for folder in folders for name in _other_files(folder, search)),
            *map(store.path, _unpublished_shards(search, published)),
        ],
    )


def _runs_that_trained(runs: Sequence[Run], versions: Collection[str]) -> Iterator[FoundRun]:
    records = {run.record.id: run.record for run in runs}
    for record in records.values():
        ancestor = record
        while ancestor.dataset not in versions and ancestor.started_from in records:
            ancestor = records[ancestor.started_from]
        if ancestor.dataset in versions:
            through = None if ancestor is record else ancestor.id
            yield FoundRun(id=record.id, name=record.name, dataset=record.dataset, through=through)


def _other_files(folder: Store, search: Search) -> Iterator[str]:
    """Yield the files that hold a text and are no version's documents: reports, examples and spare cache."""
    pattern = re2.compile(search.pattern.encode())
    for name in sorted(folder.walk("")):
        with suppress(FileNotFoundError, DamagedError):  # a run may be at work
            if name.endswith(".parquet") and name not in search.searched:
                is_of_documents = name.startswith(PART_FOLDERS) or name.endswith(REMAINDER_SUFFIX)
                has_text = is_of_documents or folder is not search.store
                if has_text and rows_with(folder, name, search.pattern):
                    yield name
            elif not name.endswith(NOT_SEARCHED) and _file_holds(folder, name, pattern):
                yield name


def _unpublished_shards(search: Search, published: Collection[str]) -> Iterator[str]:
    """Yield the cached shards that hold a text and are in no version, as after a run that was held back."""
    for name in search.store.names(SHARD_FOLDER):
        is_shard = name.endswith(".parquet") and not name.endswith(REMAINDER_SUFFIX)
        with suppress(DamagedError):  # a run may be at work
            is_spare = is_shard and name[: layout.SHORT_KEY_CHARS] not in published
            if is_spare and search.is_in_shard(f"{SHARD_FOLDER}/{name}"):
                yield f"{SHARD_FOLDER}/{name}"


def _file_holds(folder: Store, name: str, pattern: Any) -> bool:
    end = b""
    with folder.open(name) as file:
        while chunk := file.read(CHUNK_BYTES):
            if pattern.search(end + chunk):
                return True
            end = chunk[-12 * MAX_TEXT_CHARS :]  # an escaped character takes up to 12 bytes
    return False
