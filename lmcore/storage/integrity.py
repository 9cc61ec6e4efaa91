"""Noticing damage to cached files without reading them all on every run."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from lmcore.base import stopping
from lmcore.storage import layout
from lmcore.storage.jobs import Job
from lmcore.storage.store import Store, Stored, StoredFile

CLOCK_TICK_SECONDS = 0.02  # file times are this coarse, so two changes within one tick look like one
JOB_BYTES, JOB_FILES = 128 << 20, 1000


class _Checksums(Stored):
    files: dict[str, tuple[str, str]]  # path: stamp, checksum


@dataclass
class ChecksumJob(Job[list[StoredFile]]):
    name = "check cache"

    stamps: dict[str, str]  # by path
    total_bytes: int = 0

    @property
    def label(self) -> str:
        return f"({len(self.stamps):,} files)"

    @property
    def size(self) -> int:
        return self.total_bytes

    def run(self, store: Store) -> list[StoredFile]:
        files = []
        for path in self.stamps:
            stopping.check()
            with suppress(FileNotFoundError):  # in a bucket, another run may have removed it
                files.append(store.describe(path))
        return files


class Integrity:
    """Checks files against their checksums, and remembers each checksum by the file's stamp."""

    def __init__(self, store: Store) -> None:
        self.store = store
        saved = store.load_record(layout.CHECKSUMS, _Checksums)
        self._earlier = saved.files if saved else {}
        self._known: dict[str, tuple[str, str]] = {}

    def checksum_jobs(self) -> list[ChecksumJob]:
        """Return jobs for the cached files with a new stamp. After a kill or a move, that is many of them."""
        jobs: list[ChecksumJob] = []
        for folder in self.store.cache_folders():
            for path, size, stamp in self.store.stamps(folder):
                if (earlier := self._earlier.get(path)) and earlier[0] == stamp:
                    self._known[path] = earlier
                elif not path.endswith(".json"):  # a record holds its own checksum
                    if not jobs or jobs[-1].size + size > JOB_BYTES or len(jobs[-1].stamps) == JOB_FILES:
                        jobs.append(ChecksumJob({}))
                    jobs[-1].stamps[path] = stamp
                    jobs[-1].total_bytes += size
        return jobs

    def add(self, job: ChecksumJob, files: Sequence[StoredFile]) -> None:
        self._known |= {file.path: (job.stamps[file.path], file.checksum) for file in files}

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

    def trust(self, files: Iterable[StoredFile]) -> None:
        """Note files that were written and checksummed a moment ago."""
        for file in files:
            # An object's stamp costs a request, so `save` takes them all from one listing.
            stamp = self.store.stamp(file.path) if self.store.has_links else ""
            self._known[file.path] = (stamp, file.checksum)

    def save(self) -> None:
        """Store the checksums. Call it after linking and unlinking, which change a file's stamp."""
        files = self._restamped() if self.store.has_links else self._stamped_from_listing()
        if files != self._earlier:
            self.store.save_record(layout.CHECKSUMS, _Checksums.model_construct(files=files))

    def _stamped_from_listing(self) -> dict[str, tuple[str, str]]:
        return {
            path: (known[0] or stamp, known[1])
            for folder in {os.path.dirname(path) for path in self._known}
            for path, _, stamp in self.store.stamps(folder)
            if (known := self._known.get(path))
        }

    def _restamped(self) -> dict[str, tuple[str, str]]:
        """Return the checksums under their files' present stamps, if only the ctime has changed."""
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
