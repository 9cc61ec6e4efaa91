"""The files that only their content shows not to be data."""

import re

from lmcore.sources import kinds
from lmcore.sources.passing_over import CREDENTIALS, MINIFIED

TAR_START = re.compile(rb".{257}ustar(  )?\x00", re.DOTALL)
STARTS = {
    kinds.PICTURE: rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\x00|MM\x00\*",
    kinds.SOUND_OR_VIDEO: rb"\x00...ftyp|\x1aE\xdf\xa3|OggS\x00",
    kinds.OTHER_DOCUMENT: rb"\{\\rtf1|\xd0\xcf\x11\xe0",
    "an archive; name it .zip or .tar to have it read": rb"PK\x03\x04|" + TAR_START.pattern,
    kinds.DATABASE: rb"SQLite format 3\x00",
    kinds.BINARY: rb"\x7fELF",
}
ANY_START = re.compile(b"|".join(STARTS.values()), re.DOTALL)
# No text has these. NUL is not among them, since UTF-16 does.
CONTROL = re.compile(rb"[\x01-\x06\x0e-\x19\x1c\x1d]")
KEY_FILE = re.compile(
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[^\n]*\n.*-----$|PuTTY-User-Key-File|\{\s*\"type\": ?\"service_account\"",
    re.DOTALL,
)
BUNDLE_SUFFIXES = (".js", ".mjs", ".cjs", ".css")
MINIFIED_LINE_CHARS = 500  # on average


def kind_by_start(head: bytes) -> str | None:
    if not ANY_START.match(head):
        return None
    return next(kind for kind, start in STARTS.items() if re.match(start, head, re.DOTALL))


def is_binary(head: bytes) -> bool:
    """Whether a file whose name says nothing holds something other than text."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return False
    if b"\0" in head:
        return b"\0\0\0\0" in head or bool(CONTROL.search(head))
    return len(CONTROL.findall(head, 0, 1024)) * 25 > min(len(head), 1024)


def kind_of_text(text: str, suffix: str) -> str | None:
    if suffix in BUNDLE_SUFFIXES and len(text) > MINIFIED_LINE_CHARS * max(2, text.count("\n")):
        return MINIFIED
    return CREDENTIALS if text[:1] in "-P{" and KEY_FILE.match(text.rstrip()) else None
