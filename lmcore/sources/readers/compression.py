"""Decompression that never takes part of an archive for the whole."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from lmcore.sources.kinds import COMPRESSED_NAME
from lmcore.sources.readers.records import Unreadable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_START = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<xz>\xfd7zXZ)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P))"
)
READ_BYTES = 1 << 16


@contextmanager
def decompressed(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    """Open the content of `file`. Its first bytes tell the compression, since names such as x.parquet.gzip mislead."""
    start = file.read(10)
    file.seek(0)
    match = COMPRESSED_START.match(start)
    if not match:
        if COMPRESSED_NAME.search(name) and len(start) < 10:
            raise Unreadable("the archive is cut short. Fetch or make it again")
        yield file
        return
    stream: Any
    if match["gzip"]:
        stream = gzip.GzipFile(fileobj=file)
    elif match["zstd"]:
        stream = zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    else:
        decompressor = lzma.LZMADecompressor if match["xz"] else bz2.BZ2Decompressor
        stream = io.BufferedReader(_Members(file, decompressor))
    try:
        with stream:
            yield stream
    except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise  # a disk's fault, not the archive's
        raise Unreadable(f"the archive is cut short or damaged ({error}). Fetch or make it again") from None


class _Members(io.RawIOBase):
    """Decompresses each member of an xz or bzip2 file. lzma.open and bz2.open stop silently at a damaged one."""

    def __init__(self, file: IO[bytes], decompressor: Callable[[], Any]) -> None:
        self._file = file
        self._decompressor = decompressor
        self._member = decompressor()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (self._position if whence == io.SEEK_CUR else 0)
        if target < self._position:
            self._file.seek(0)
            self._member = self._decompressor()
            self._position = 0
        while self._position < target and self.read(min(READ_BYTES, target - self._position)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._member.eof:
                packed = self._member.unused_data.lstrip(b"\0")
                while not packed:
                    if not (more := self._file.read(READ_BYTES)):
                        return 0
                    packed = more.lstrip(b"\0")
                self._member = self._decompressor()
            elif self._member.needs_input and not (packed := self._file.read(READ_BYTES)):
                raise EOFError("it ends before its end mark")
            if data := self._member.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                self._position += len(data)
                return len(data)
