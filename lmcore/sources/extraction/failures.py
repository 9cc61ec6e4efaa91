"""The two ways in which an extractor gives no text."""

MAX_FILE_BYTES = 256 << 20  # of a document, and of all that it unpacks to

# The reasons for which a document is dropped before it has any text.
SCAN, LOCKED, OVERSIZE, TOO_SLOW = "scan", "locked", "too_large", "too_slow"
NO_MAIN_TEXT, NOT_A_PAGE, BAD_PAGE = "no_main_text", "not_a_page", "bad_page"
# These are each worth a person's look, unlike the many of a crawl.
CAUSES = {
    SCAN: "it is a scan with no text in it. Run OCR on it first",
    LOCKED: "it is locked by a password or by DRM. Save it without",
    OVERSIZE: "it is past the limit on size or on memory",
    TOO_SLOW: "its text took longer than the limit to extract",
}


class NoText(Exception):
    """The file is sound, but has no text to give. Its argument is one of the reasons above."""


class Damaged(Exception):
    """The file is not what its name says, or is cut short. The message must not quote it."""
