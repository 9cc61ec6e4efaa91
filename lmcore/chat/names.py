"""Names of media files that are safe to store: with no password, no query and no path of this machine."""

import re

from lmcore.base.hashing import digest
from lmcore.base.redaction import public_url, without_user

URL = re.compile(r"[a-zA-Z][\w+.-]+://")
ABSOLUTE = re.compile(r"[/\\]|[a-zA-Z]:[/\\]|file:")


def stored_name(location: str) -> str:
    """A file's location as a key in the cache. URLs that differ only in their query keep different names."""
    if not URL.match(location):
        return location
    public, whole = public_url(location), without_user(location)
    return public if public == whole else f"{public}#{digest(whole)[:16]}"


def shown(name: str) -> str:
    """A path or URL as bad_records.jsonl may hold it."""
    if URL.match(name) or "=" in name.partition("?")[2]:
        name = without_user(name).partition("?")[0]
    if ABSOLUTE.match(name):
        name = ".../" + re.split(r"[/\\]", name)[-1]
    return name[:200]
