"""The errors that reach users as a message instead of a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable

from lmcore.base.redaction import redact
from lmcore.base.terminal import printable
from lmcore.base.urls import is_url

# What a message about a damaged file advises.
REBUILD_HINT = "`lmcore prepare` rebuilds the current version's files, but not an older one's."

PERMANENT_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ELOOP, errno.ENAMETOOLONG}
# Not FileExistsError, which os.makedirs also raises when it fails to look at a folder that is there.
PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
# When a connection fails, the clients under fsspec raise errors of their own that are no OSError.
STORAGE_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "httpx", "httpx2", "httpcore")


class LmcoreError(Exception):
    """A failure that lmcore can explain. The command exits with `exit_status`."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        # A file's name may have bytes that are not UTF-8, which Python holds as surrogates.
        text = re.sub("[\udc80-\udcff]", lambda match: f"\\x{ord(match[0]) - 0xDC00:02x}", message)
        super().__init__(redact(text))


class InputError(LmcoreError, ValueError):
    """A wrong recipe, argument or input file."""

    exit_status = 2


class DamagedError(LmcoreError):
    """Something that lmcore wrote is missing or no longer what it was."""


class BusyError(LmcoreError):
    """Another process holds what this one needs."""


class FileChangedError(LmcoreError):
    """An input file was written to while it was being read."""


class UnavailableError(LmcoreError, OSError):
    """Something cannot be read now, which says nothing about whether it is there or whole."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.errno = errno.EIO


def is_storage_client_error(error: BaseException) -> bool:
    return type(error).__module__.partition(".")[0] in STORAGE_CLIENTS


def is_transient(error: BaseException) -> bool:
    """Return whether trying again may get past this error."""
    if isinstance(error, OSError):
        return not isinstance(error, PERMANENT_ERRORS) and error.errno not in PERMANENT_ERRNOS
    return is_storage_client_error(error)


def is_explainable(error: BaseException) -> bool:
    """Return whether an error comes from the user's input or surroundings, and so is no bug."""
    return isinstance(error, LmcoreError | OSError) or is_storage_client_error(error)


def explain(error: BaseException) -> str:
    """Return what to tell a user about any error."""
    if isinstance(error, LmcoreError):
        return str(error)
    return printable(
        redact(str(error) if is_explainable(error) and str(error) else f"{type(error).__name__}: {error}")
    )


def is_decoding_error(error: BaseException) -> bool:
    """Return whether Arrow found damaged content. An I/O error would have an errno or be a subclass."""
    return type(error) is OSError and error.errno is None


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Return the message for an unknown name, with the nearest known one and then all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {kind} {name!r}.{hint} Known: {', '.join(names) or 'none'}."


def quoted_names(names: Iterable[object], limit: int = 20) -> str:
    """Quote names from a user's file, few and short enough for a message."""
    quoted = [repr(str(name)[:60]) for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return (", ".join(quoted[:limit]) or "none") + more


def matches_nothing(path: str) -> str:
    hint = "" if is_url(path) else " Relative paths start at the recipe's folder."
    return f"The path {path} matches no file.{hint}"


def needs_extra(what: str, extra: str) -> str:
    return (
        f"{what} needs the extra lmcore[{extra}]. Add [{extra}] to what you installed lmcore from: "
        f"in its checkout, pip install '.[{extra}]'"
    )
