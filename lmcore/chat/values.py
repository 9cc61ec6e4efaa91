"""A value in a table's row, as text or as a picture or clip."""

import base64
import math
import os
import re
from typing import Any, NamedTuple

from lmcore.chat.names import URL, public_name
from lmcore.chat.turns import Kind
from lmcore.sources.kinds import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from lmcore.sources.readers.records import UNDECODABLE

DATA_URL = re.compile(r"data:[\w/+.-]+;base64,")
FILE_KEYS = ("bytes", "path", "url")  # Hugging Face's {bytes, path}, and OpenAI's {url}


class RowError(Exception):
    """A row cannot be used. The message says why."""


class Media(NamedTuple):
    """A picture or clip as a row gives it."""

    kind: Kind
    value: str | bytes  # a path, or the file itself


def kind_of(name: str) -> Kind | None:
    """Return whether a file's name is that of a picture or of a clip, or None if it is neither."""
    suffix = os.path.splitext(name)[1].lower()
    if suffix in IMAGE_SUFFIXES:
        return "image"
    return "video" if suffix in VIDEO_SUFFIXES else None


def is_absent(value: Any) -> bool:
    """Return whether a value is empty. For a key that a row lacks, Parquet fills in null and pandas NaN."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str | bytes | list | dict) and not value)


def non_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not is_absent(value)}


def as_list(value: Any) -> list[Any]:
    """Return a single value, or a list of them, as a list with no absent values."""
    return [item for item in (value if isinstance(value, list) else [value]) if not is_absent(item)]


def as_text(value: Any, role: str) -> str | None:
    """Return a value as text, or None if it is blank. `role` names it in an error."""
    if is_absent(value):
        return None
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str | int | float):
        raise RowError(f"its {role} is {describe(value)}, which is not text")
    return str(value) if str(value).strip() else None


def as_media(kind: Kind, value: Any) -> Media:
    """Read a path, a data URL, a file's bytes, or a mapping that holds one of them."""
    if isinstance(value, dict):
        value = next((value[key] for key in FILE_KEYS if not is_absent(value.get(key))), None)
    if isinstance(value, bytes) and len(value) < 4096 and kind_of(value.decode(errors="replace")):
        value = value.decode(errors="surrogateescape")  # TFRecord holds names as bytes too
    if isinstance(value, bytes):
        return Media(kind, value)
    if not isinstance(value, str) or not value.strip():
        raise RowError(f"its {kind} is {describe(value)}, which is neither a path nor a file's bytes")
    if prefix := DATA_URL.match(value):
        try:
            return Media(kind, base64.b64decode(value[prefix.end() :]))
        except ValueError:
            raise RowError(f"its {kind} is not valid base64") from None
    return Media("video" if kind_of(value.strip()) == "video" else kind, value.strip())


def check_encodes(text: str) -> None:
    """Refuse a text that holds bytes which could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError(UNDECODABLE) from None


def check_not_url(medium: Media) -> None:
    """Refuse a URL before it is cached, since it may hold a password."""
    if isinstance(medium.value, str) and URL.match(medium.value):
        raise RowError(
            f"{public_name(medium.value)!r} is a URL, and lmcore fetches none from a table. "
            "Download it, and give its path"
        )


def describe(value: Any) -> str:
    """Describe a value for a message. The content of a list or mapping is left out: it may be a signed URL."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "a mapping"
    return repr(public_name(value) if isinstance(value, str) else value)[:40]
