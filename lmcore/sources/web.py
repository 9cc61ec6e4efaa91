"""Files on web servers.

fsspec's client reports every failure as a missing file, and cannot read from a server that lacks Range.
"""

import functools
import hashlib
import html
import io
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import parsedate_tz
from typing import IO, Any, NamedTuple
from urllib.parse import urljoin

import httpx

from lmcore.base import stopping
from lmcore.base.errors import FileChangedError, InputError, UnavailableError
from lmcore.base.redaction import without_user
from lmcore.storage.remote import UNRELIABLE

TIMEOUT_SECONDS = 60
RANGE_BYTES = 8 << 20
ASSUMED_BYTES = 8 << 20  # for a file of unknown size, so that it is not taken for a small one
TRY_LATER = (408, 425, 429)  # and every status from 500 up
# What S3, Google Cloud, CloudFront and Azure add to sign a URL, by the key of the signature.
# These change while the file does not.
SIGNING_KEYS = {
    "x-amz-signature": re.compile(r"x-amz-.*"),
    "x-goog-signature": re.compile(r"x-goog-.*"),
    "signature": re.compile(r"signature|expires|awsaccesskeyid|googleaccessid|policy|key-pair-id|x-amz-.*"),
    "sig": re.compile(r"sig|s[teprv]|spr|srt|ss|sk\w+"),
}
LINK = re.compile(r"""<a\s[^>]*?href=["']?([^"'\s>]+)""", re.IGNORECASE)


class WebFile(NamedTuple):
    size: int
    stamp: str
    has_ranges: bool
    is_page: bool


def identity(url: str) -> str:
    """Return a hash of what the URL points to, whoever asks for it and however it is signed."""
    address, _, query = without_user(url).partition("?")
    pairs = [(pair.partition("=")[0].lower(), pair) for pair in query.split("&")]
    signing = [SIGNING_KEYS[key] for key, _ in pairs if key in SIGNING_KEYS]
    kept = [pair for key, pair in pairs if not any(keys.fullmatch(key) for keys in signing)]
    return hashlib.sha256(f"{address}?{'&'.join(kept)}".encode()).hexdigest()[:32]


def describe(url: str) -> WebFile:
    with _request("HEAD", url) as response:
        headers = response.headers
    if not response.is_success:  # a URL is often signed for GET alone
        with _get(url) as response:
            headers = response.headers
    length = None if "content-encoding" in headers else headers.get("content-length")
    version = headers.get("etag") or _settled_time(headers)
    return WebFile(
        size=int(length or ASSUMED_BYTES),
        stamp=f"{identity(url)} {length} {version or UNRELIABLE}",
        has_ranges=bool(length) and headers.get("accept-ranges") == "bytes",
        is_page=headers.get("content-type", "").startswith("text/html"),
    )


def links(folder: str) -> list[str]:
    """Return the names on a server's index page. Those of folders end in a slash."""
    base = without_user(folder) + "/"
    with _get(folder + "/") as response:
        page = response.read().decode(errors="replace")
    targets = {urljoin(base, html.unescape(link)) for link in LINK.findall(page)}
    names = [target.removeprefix(base) for target in targets if target.startswith(base)]
    return [name for name in names if re.fullmatch(r"[^/?#]+/?", name)]


def open_file(url: str, size: int, has_ranges: bool) -> IO[bytes]:
    """Open a file for reading at any position. Without ranges, that takes a temporary copy."""
    if has_ranges and size > RANGE_BYTES:
        return io.BufferedReader(_Ranges(url, size), RANGE_BYTES)
    copy = tempfile.SpooledTemporaryFile(RANGE_BYTES)  # noqa: SIM115 (the caller closes it)
    with _get(url) as response:
        for chunk in response.iter_bytes():
            stopping.check()
            copy.write(chunk)
    copy.seek(0)
    return copy


class _Ranges(io.RawIOBase):
    """A seekable file that fetches each read with a Range request."""

    def __init__(self, url: str, size: int) -> None:
        self.url = url
        self.size = size
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self.size - self.position)
        if count <= 0:
            return 0
        with _get(self.url, {"Range": f"bytes={self.position}-{self.position + count - 1}"}) as response:
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                raise InputError(f"The server of {self.url} offers ranges, but sends the whole file.")
            data = response.read()
        if not 0 < len(data) <= count:
            raise FileChangedError(f"{self.url} changed while it was being read.")
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def _settled_time(headers: httpx.Headers) -> str | None:
    """Return Last-Modified, unless that is this very second, in which the file may change again."""
    modified, now = parsedate_tz(headers.get("last-modified")), parsedate_tz(headers.get("date"))
    if modified is None or (now and modified[:6] == now[:6]):
        return None
    return headers["last-modified"]


@functools.cache
def _client() -> httpx.Client:
    return httpx.Client(
        headers={"Accept-Encoding": "identity"}, timeout=TIMEOUT_SECONDS, follow_redirects=True
    )


@contextmanager
def _request(method: str, url: str, headers: dict[str, str] | None = None) -> Iterator[httpx.Response]:
    try:
        with _client().stream(method, url, headers=headers) as response:
            if response.status_code in TRY_LATER or (response.is_server_error and method == "GET"):
                raise UnavailableError(f"Cannot read {url} now: {_status(response)}.")
            yield response
    except (httpx.InvalidURL, httpx.TooManyRedirects) as error:
        raise InputError(f"Cannot read {url}: {error}") from None
    except httpx.HTTPError as error:
        raise UnavailableError(f"Cannot reach {url}: {str(error) or type(error).__name__}") from None


@contextmanager
def _get(url: str, headers: dict[str, str] | None = None) -> Iterator[httpx.Response]:
    with _request("GET", url, headers) as response:
        if response.status_code in (httpx.codes.NOT_FOUND, httpx.codes.GONE):
            raise FileNotFoundError(_status(response))
        if not response.is_success:
            raise InputError(f"Cannot read {url}: {_status(response)}.")
        yield response


def _status(response: httpx.Response) -> str:
    return f"the server answered {response.status_code} {response.reason_phrase}"
