"""Putting an export in place: once into a folder, or as a stage that keeps a link current."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from pydantic import Field

from lmcore.base.errors import InputError, unknown_name
from lmcore.base.hashing import digest
from lmcore.base.redaction import public_url
from lmcore.base.urls import is_url
from lmcore.dataset.dataset import Dataset
from lmcore.export.formats import pieces
from lmcore.export.pieces import Piece
from lmcore.export.settings import EXPORT_FORMATS, ExportSettings
from lmcore.storage import layout, locks
from lmcore.storage.integrity import Integrity
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store, Stored, StoredFile

RECORD, SCRATCH = ".export", ".scratch"
FILE_NAME = re.compile(
    r"(train|val)\.bin|meta\.pkl|blend(-validation)?\.txt|blend\.json|(train|validation)-\d{5,}-.*\.(bin|idx|tfrecord|jsonl|parquet)"
)


class ExportResult(Stored):
    format: str
    path: str
    files: list[str]
    written: int  # of those files; the others were shared with the last export


class _ExportRecord(Stored):
    pieces: dict[str, list[StoredFile]]  # by key
    # What a later export may remove: the files of a single export, or the versions of a recipe's, newest first.
    older: list[str] = Field(default_factory=list)
    output: str | None = None  # that a recipe's export follows: a URL, or a path from the export's own folder


class _Exports(Stored):
    settings: list[ExportSettings]


def export_once(dataset: Dataset, destination: str | Path, format: str) -> ExportResult:
    """Write into a new folder, or over an earlier export."""
    if format not in EXPORT_FORMATS:
        raise InputError(unknown_name("export format", format, EXPORT_FORMATS))
    store = open_store(destination, "export")
    if Path(dataset.store.root) in Path(store.root).resolve().parents:
        raise InputError(
            f"{destination} is inside the dataset, which must not change. Choose another folder."
        )
    planned = pieces(dataset, format, store.root)
    names = [name for piece in planned for name in piece.names]
    store.claim()
    with locks.hold(store, "export", "exporting"):
        earlier = store.load_record(RECORD, _ExportRecord)
        ours = earlier.older if earlier else []
        if taken := [name for name in names if store.exists(name) and name not in ours]:
            raise InputError(
                f"{store.path(taken[0])} exists, and lmcore did not write it. Choose another folder."
            )
        # Old files go first, so that a kill cannot leave a mixture that looks whole.
        for name in [SCRATCH, *ours]:
            store.remove(name)
        store.save_record(RECORD, _ExportRecord(pieces={}, older=names), SCRATCH)
        for piece in planned:
            _write(store, piece.names, piece)
        store.remove(SCRATCH)
    return ExportResult(format=format, path=store.root, files=names, written=len(names))


def _versions_store(settings: ExportSettings) -> Store:
    """Return the hidden folder, beside the link, that holds the exported versions."""
    parent, name = os.path.split(settings.path)
    return open_store(f"{parent}/.{name}.versions", "export")


def _version(dataset_id: str, settings: ExportSettings) -> str:
    return digest(dataset_id, settings.format, settings.path)[:16]


def is_current(dataset_id: str, settings: ExportSettings) -> bool:
    store = _versions_store(settings)
    linked = os.path.realpath(settings.path) == os.path.realpath(store.path(_version(dataset_id, settings)))
    written = store.load_record(RECORD, _ExportRecord) if linked else None
    return written is not None and all(map(Integrity(store).intact, chain(*written.pieces.values())))


def _output_from(holder: Store, output: str) -> str:
    return public_url(output) if is_url(output) else os.path.relpath(output, holder.root)


def check_destination(settings: ExportSettings, output: str) -> None:
    path, holder = settings.path, _versions_store(settings)
    holder.check_ours()
    written = holder.load_record(RECORD, _ExportRecord)
    if written and written.output not in (None, _output_from(holder, output)):
        other = str(written.output)
        other = other if is_url(other) else os.path.normpath(holder.path(other))
        if open_store(other).is_ours():
            raise InputError(
                f"export.path: {path} is the export of {other}. Choose a new path, or delete it and "
                f"{holder.root}."
            )
    ours = os.path.islink(path) and os.readlink(path).startswith(os.path.basename(holder.root) + "/")
    empty = os.path.isdir(path) and not os.path.islink(path) and not os.listdir(path)
    if os.path.lexists(path) and not (ours or empty):
        raise InputError(
            f"export.path: {path} exists, and a recipe's export did not make it. Choose a new path."
        )


def keep_current(
    dataset: Dataset, settings: ExportSettings, output: str, keep: int, pinned: Sequence[str]
) -> ExportResult:
    """Switch the link at `settings.path` to an export of `dataset`, sharing the files that have not changed."""
    check_destination(settings, output)
    store = _versions_store(settings)
    if settings not in (known := _exports_of(dataset.output)):
        dataset.output.save_record(layout.EXPORTS, _Exports(settings=[*known, settings]))
    version = _version(dataset.id, settings)
    planned = pieces(dataset, settings.format, store.path(version))
    store.claim()
    with locks.hold(store, "export", "exporting"):
        store.remove(SCRATCH)
        integrity = Integrity(store)
        earlier = store.load_record(RECORD, _ExportRecord) or _ExportRecord(pieces={})
        # Noted first, so that a version that a kill leaves unfinished is removed in its turn.
        history = [version, *(name for name in earlier.older if name != version)]
        store.save_record(RECORD, earlier.model_copy(update={"older": history}))
        now, written = {}, 0
        for piece in planned:
            names = [f"{version}/{name}" for name in piece.names]
            old = earlier.pieces.get(piece.key)
            if old and all(map(integrity.intact, old)):
                for file, name in zip(old, names, strict=True):
                    store.link(file.path, name)
                files = [
                    file.model_copy(update={"path": name}) for file, name in zip(old, names, strict=True)
                ]
            else:
                _write(store, names, piece)
                files = [store.describe(name) for name in names]
                written += len(names)
            integrity.trust(files)
            now[piece.key] = files

        if os.path.isdir(settings.path) and not os.path.islink(settings.path):
            os.rmdir(settings.path)
        store.point(f"../{os.path.basename(settings.path)}", f"{os.path.basename(store.root)}/{version}")
        pinned_versions = [_version(id, settings) for id in pinned]
        kept = [name for age, name in enumerate(history) if age < keep or name in pinned_versions]
        store.remove_files(_files_of(store, set(history) - set(kept)))
        store.save_record(RECORD, _ExportRecord(pieces=now, older=kept, output=_output_from(store, output)))
        integrity.save()
    names = [name for piece in planned for name in piece.names]
    return ExportResult(format=settings.format, path=settings.path, files=names, written=written)


def export_folders(output: Store) -> list[str]:
    """Return the folders that hold the versions of the recipe's export, and of any that it had before."""
    return list(dict.fromkeys(_versions_store(settings).root for settings in _exports_of(output)))


def remove_old_exports(output: Store, kept_ids: Collection[str], dry_run: bool) -> int:
    """Remove the recipe's exports of the versions that are not kept, and return how many files that is."""
    exports, count = _exports_of(output), 0
    kept = {_version(id, settings) for settings in exports for id in kept_ids}
    kept |= {os.path.basename(os.path.realpath(settings.path)) for settings in exports}
    for store in (open_store(folder, "export") for folder in export_folders(output)):
        with locks.hold(store, "export", "removing old exports"):
            written = store.load_record(RECORD, _ExportRecord)
            files = _files_of(store, set(written.older) - kept) if written else []
            if not dry_run:
                store.remove_files(files)
        count += len(files)
    return count


def _exports_of(output: Store) -> list[ExportSettings]:
    """Return the exports that an output has had, unless they are gone or now follow another output."""

    def is_ours(settings: ExportSettings) -> bool:
        holder = _versions_store(settings)
        written = holder.load_record(RECORD, _ExportRecord)
        return written is not None and written.output == _output_from(holder, output.root)

    known = output.load_record(layout.EXPORTS, _Exports)
    return list(filter(is_ours, known.settings if known else []))


def _files_of(store: Store, versions: Collection[str]) -> list[str]:
    return [
        f"{version}/{name}"
        for version in versions
        for name in store.names(version)
        if FILE_NAME.fullmatch(name)
    ]


def _write(store: Store, names: list[str], piece: Piece) -> None:
    with ExitStack() as stack:
        piece.write(
            *(stack.enter_context(store.create(name, durable=True, scratch=SCRATCH)) for name in names)
        )
