"""Telling a failure to read a file from a fault in its content."""

import io
from typing import IO, Any

READ_BYTES = 16 << 20


class WatchedFile(io.BufferedIOBase):
    """A file that remembers the error of a failed read, which a decoder above it would report as damage."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.error: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        try:
            return self.file.read(-1 if size is None else size)
        except Exception as error:
            self.error = error
            raise

    def readinto(self, buffer: Any) -> int:
        """Read in pieces, so that a large tensor is not in memory twice."""
        view, done = memoryview(buffer).cast("B"), 0
        while done < len(view) and (data := self.read(min(READ_BYTES, len(view) - done))):
            view[done : done + len(data)] = data
            done += len(data)
        return done
