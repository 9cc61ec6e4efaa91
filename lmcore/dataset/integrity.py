"""Noticing damage to cached files without reading them all on every run."""

import time
from collections.abc import Iterable
from typing import Any

from lmcore import stopping
from lmcore.dataset.store import R, Store, Stored, StoredFile

CHECKED = "cache/checked.json"
CLOCK_TICK_SECONDS = 0.02  # file times are this coarse, so two changes within one tick look like one


class _Checked(Stored):
    files: dict[str, tuple[str, str]]  # path: stamp, checksum


class Integrity:
    """Checks files against their checksums, and remembers by their stamps those that passed."""

    def __init__(self, store: Store) -> None:
        self.store = store
        checked = store.load_record(CHECKED, _Checked)
        self._earlier = checked.files if checked else {}
        self._passed: dict[str, tuple[str, str]] = {}

    def intact(self, file: StoredFile) -> bool:
        stopping.check()
        try:
            now = (self.store.stamp(file.path), file.checksum)
        except FileNotFoundError:
            return False
        known = now in (self._earlier.get(file.path), self._passed.get(file.path))
        if not known and self.store.describe(file.path).checksum != file.checksum:
            return False
        self._passed[file.path] = now
        return True

    def reusable(self, name: str, kind: type[R]) -> R | None:
        """A cached record, if it and all the `files` that it lists are whole."""
        record: Any = self.store.load_record(name, kind)
        return record if record and all(map(self.intact, record.files)) else None

    def trust(self, files: Iterable[StoredFile]) -> None:
        """Note files that were written and summed a moment ago."""
        for file in files:
            self._passed[file.path] = (self.store.stamp(file.path), file.checksum)

    def save(self) -> None:
        """Call after linking and unlinking, which change a file's ctime but not its content."""
        time.sleep(CLOCK_TICK_SECONDS)
        files = {}
        for path, (before, checksum) in self._passed.items():
            try:
                now = self.store.stamp(path)
            except FileNotFoundError:  # it went with an old version
                continue
            if now.rpartition(":")[0] == before.rpartition(":")[0]:
                files[path] = (now, checksum)
        self.store.save_record(CHECKED, _Checked(files=files))
