"""File systems other than the local one, through fsspec."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import fsspec

from lmcore.errors import InputError, LmcoreError, needs_extra
from lmcore.hashing import digest

UNRELIABLE = "?"  # ends a stamp that is only a size, and so cannot stand for the content


def filesystem(url: str) -> tuple[Any, str]:
    # A listing that is remembered would hide a change.
    try:
        if url.count("://") == 1 and "::" in url.partition("://")[2].partition("/")[2]:
            # Here it is part of a name, where fsspec would take it for a chain of file systems.
            fs, _ = fsspec.url_to_fs(url.rpartition("/")[0].partition("::")[0], use_listings_cache=False)
            return fs, fs._strip_protocol(url)
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        way_out = needs_extra("It", "s3") if url.startswith("s3://") else error
        raise InputError(f"Cannot open {url}. {way_out}") from None


def remote_stamp(info: Mapping[str, Any]) -> str:
    """What changes whenever content does, and is the same from a listing as from one object's details."""
    marks = [info.get(key) for key in ("ETag", "etag", "LastModified", "last_modified", "mtime", "created")]
    mark = next((mark for mark in marks if mark), None)
    return digest(info.get("size"), str(mark)) + ("" if mark else UNRELIABLE)


@contextmanager
def reaching(url: str) -> Iterator[None]:
    """The first contact with a place. Each client has errors of its own for credentials and connections."""
    try:
        yield
    except LmcoreError:
        raise
    except Exception as error:
        kind = InputError if isinstance(error, FileNotFoundError | PermissionError) else LmcoreError
        raise kind(f"Cannot reach {url}: {error or type(error).__name__}") from None
