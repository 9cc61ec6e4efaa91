"""Names of media files that are safe to store: with no password, no query and no path of this machine."""

import re

from lmcore.base.hashing import digest
from lmcore.base.redaction import public_url, without_user

URL = re.compile(r"[a-zA-Z][\w+.-]+://")
ABSOLUTE_PATH = re.compile(r"[/\\]|[a-zA-Z]:[/\\]|file:")


def stored_name(location: str) -> str:
    """Return a file's location as a key in the cache. URLs that differ only in their query get different keys."""
    if not URL.match(location):
        return location
    public, with_query = public_url(location), without_user(location)
    return public if public == with_query else f"{public}#{digest(with_query)[:16]}"


def public_name(name: str) -> str:
    """Return a path or URL as bad_records.jsonl may hold it, with no credentials or absolute folder."""
    if URL.match(name) or "=" in name.partition("?")[2]:
        name = without_user(name).partition("?")[0]
    if ABSOLUTE_PATH.match(name):
        name = ".../" + re.split(r"[/\\]", name)[-1]
    return name[:200]
