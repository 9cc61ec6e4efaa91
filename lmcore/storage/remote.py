"""File systems other than the local one, through fsspec."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import fsspec

from lmcore.base.errors import InputError, LmcoreError, UnavailableError, is_transient, needs_extra
from lmcore.base.hashing import digest

UNRELIABLE = "?"  # ends a stamp that is only a size, and so cannot stand for the content
# What file systems call a file's revision, those that follow its content first.
REVISION_KEYS = (
    "ETag",
    "etag",
    "blob_id",
    "xet_hash",
    "LastModified",
    "last_modified",
    "mtime",
    "modify",
    "created",
)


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
    """Return a string that changes whenever a file's content does, from a listing or from the file's details."""
    mark = next((info[key] for key in REVISION_KEYS if info.get(key)), None)
    return digest(info.get("size"), str(mark)) + ("" if mark else UNRELIABLE)


@contextmanager
def explaining_remote_errors(url: str) -> Iterator[None]:
    """Turn a storage client's errors into lmcore's own. FileNotFoundError is left as it is."""
    try:
        yield
    except (LmcoreError, FileNotFoundError):
        raise
    except Exception as error:
        message = f"Cannot reach {url}: {str(error) or type(error).__name__}"
        raise (UnavailableError if is_transient(error) else InputError)(message) from None
