"""Noticing damage to cached files without reading them all on every run."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmcore.base import stopping
from lmcore.storage.store import R, Store, Stored, StoredFile

CHECKED = "cache/checked.json"
CLOCK_TICK_SECONDS = 0.02  # file times are this coarse, so two changes within one tick look like one
JOB_BYTES, JOB_FILES = 128 << 20, 1000


class _Checked(Stored):
    files: dict[str, tuple[str, str]]  # path: stamp, checksum


@dataclass
class ChecksumJob:
    store: Store
    stamps: dict[str, str] = field(default_factory=dict)  # by path
    size: int = 0

    @property
    def label(self) -> str:
        return f"({len(self.stamps):,} files)"


def sum_files(job: ChecksumJob) -> list[StoredFile]:
    found = []
    for path in job.stamps:
        stopping.check()
        try:
            found.append(job.store.describe(path))
        except FileNotFoundError:  # on object storage, another run may have removed it
            continue
    return found


class Integrity:
    """Checks files against their checksums, and remembers each checksum by the file's stamp."""

    def __init__(self, store: Store) -> None:
        self.store = store
        checked = store.load_record(CHECKED, _Checked)
        self._earlier = checked.files if checked else {}
        self._known: dict[str, tuple[str, str]] = {}

    def jobs(self, folders: Iterable[str]) -> list[ChecksumJob]:
        """The reading that `intact` would otherwise do itself, as it must after a kill or a move."""
        jobs: list[ChecksumJob] = []
        for folder in folders:
            for path, size, stamp in self.store.stamps(folder):
                if (earlier := self._earlier.get(path)) and earlier[0] == stamp:
                    self._known[path] = earlier
                elif not path.endswith(".json"):  # a record holds its own checksum
                    if not jobs or jobs[-1].size + size > JOB_BYTES or len(jobs[-1].stamps) == JOB_FILES:
                        jobs.append(ChecksumJob(self.store))
                    jobs[-1].stamps[path] = stamp
                    jobs[-1].size += size
        return jobs

    def add(self, job: ChecksumJob, found: Sequence[StoredFile]) -> None:
        self._known |= {file.path: (job.stamps[file.path], file.checksum) for file in found}

    def intact(self, file: StoredFile) -> bool:
        stopping.check()
        if file.path not in self._known:
            try:
                stamp = self.store.stamp(file.path)
            except FileNotFoundError:
                return False
            earlier = self._earlier.get(file.path)
            if earlier and earlier[0] == stamp:
                self._known[file.path] = earlier
            else:
                self._known[file.path] = (stamp, self.store.describe(file.path).checksum)
        return self._known[file.path][1] == file.checksum

    def reusable(self, names: Iterable[str], kind: type[R]) -> Iterator[R | None]:
        """Each cached record, if it and all the `files` that it lists are whole."""
        record: Any
        for record in self.store.load_records(names, kind):
            yield record if record and all(map(self.intact, record.files)) else None

    def trust(self, files: Iterable[StoredFile]) -> None:
        """Note files that were written and summed a moment ago."""
        for file in files:
            self._known[file.path] = (
                self.store.stamp(file.path) if self.store.is_local else "",
                file.checksum,
            )

    def save(self) -> None:
        """Call after linking and unlinking, which change a local file's ctime but not its content."""
        files = self._restamped() if self.store.is_local else self._listed()
        if files != self._earlier:
            self.store.save_record(CHECKED, _Checked.model_construct(files=files))

    def _listed(self) -> dict[str, tuple[str, str]]:
        """New objects get their stamps from a listing, which saves a request for each."""
        return {
            path: (known[0] or stamp, known[1])
            for folder in {os.path.dirname(path) for path in self._known}
            for path, _, stamp in self.store.stamps(folder)
            if (known := self._known.get(path))
        }

    def _restamped(self) -> dict[str, tuple[str, str]]:
        time.sleep(CLOCK_TICK_SECONDS)
        files = {}
        for path, (before, checksum) in self._known.items():
            try:
                now = self.store.stamp(path)
            except FileNotFoundError:  # it went with an old version
                continue
            if now.rpartition(":")[0] == before.rpartition(":")[0]:
                files[path] = (now, checksum)
        return files
