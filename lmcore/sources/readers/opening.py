"""Opening an input file, and telling a fault of the file from a failure to read it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from lmcore.base.errors import InputError
from lmcore.sources.files import InputFile
from lmcore.sources.readers.records import Unreadable
from lmcore.storage.watched_file import WatchedFile


def fault(file: InputFile, line: int | None, reason: str) -> InputError:
    return InputError(f"{file.location}{f', line {line}' if line else ''}: {reason}.")


@contextmanager
def opened(file: InputFile) -> Iterator[IO[bytes]]:
    """The file's bytes. A fault of the file becomes an InputError, and an I/O error passes, to be retried."""
    try:
        with file.open() as raw:
            if isinstance(raw, io.BytesIO):  # a small file, read already
                yield raw
                return
            watched = WatchedFile(raw)
            try:
                yield cast(IO[bytes], watched)
            except Exception:
                # Decoders raise OSError for damage too, so only the stream knows whose error this was.
                if watched.error:
                    raise watched.error from None
                raise
    except Unreadable as error:
        raise fault(file, error.line, str(error)) from None
    except (PermissionError, FileNotFoundError) as error:
        if isinstance(error, FileNotFoundError):
            file.check_unchanged()
        raise fault(file, None, error.strerror or "it cannot be opened") from None
