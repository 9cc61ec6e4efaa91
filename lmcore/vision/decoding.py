"""What decoding a picture and a clip share: telling a damaged file from one that cannot be read just now."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple, cast

from lmcore.base.errors import LmcoreError
from lmcore.storage.watched_file import WatchedFile
from lmcore.vision.geometry import MediaError, Visual


class Decoded(NamedTuple):
    visual: Visual
    source_hash: int  # of the pixels before resizing, so the same under any settings, metadata or container


@contextmanager
def decoding(file: IO[bytes], message: str) -> Iterator[IO[bytes]]:
    """Give a decoder its stream. An error of `file` passes unchanged, and any other becomes a MediaError.

    The type of an error does not tell which it is: Pillow raises OSError for damage, and so does a bucket
    for a timeout. `message` starts the MediaError's message.
    """
    watched = None if type(file) is io.BytesIO else _NonRaisingFile(file)
    try:
        with as_media_error(message):
            yield cast(IO[bytes], watched) if watched else file
    finally:
        # Also after a success, since a decoder may make do with the part that it got.
        if watched and watched.error:
            raise watched.error from None


@contextmanager
def as_media_error(message: str) -> Iterator[None]:
    """Turn whatever a decoder raises into a MediaError. On odd files they raise errors of any type."""
    try:
        yield
    except Exception as error:
        # FFmpeg has a subclass of MemoryError, which it raises for absurd sizes in a header.
        if isinstance(error, LmcoreError) or type(error) is MemoryError:
            raise
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise MediaError(f"{message} ({cause})") from None


class _NonRaisingFile(WatchedFile):
    """Keeps an error and then reads as empty, since FFmpeg's callbacks cannot raise one.

    Positions and sizes come from the file's own headers, so wrong ones never reach the real stream.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._position = 0
        self._size = file.seek(0, os.SEEK_END)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(0, start + offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        remaining = self._size - self._position
        if self.error or remaining <= 0:
            return b""
        try:
            self.file.seek(self._position)
            data = self.file.read(remaining if size is None or size < 0 else min(size, remaining))
        except Exception as error:
            self.error = error
            return b""
        self._position += len(data)
        return data
