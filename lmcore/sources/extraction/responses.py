"""The text of one record of a crawl."""

import io
from email.message import Message

from warcio.recordloader import ArcWarcRecordLoader

from lmcore.sources.extraction import pages
from lmcore.sources.extraction.failures import MAX_FILE_BYTES, NOT_A_PAGE, NoText

PAGE_TYPES = ("text/html", "application/xhtml+xml")


def text_of(content: bytes, encoding: str) -> str:
    """Return the main text of a WARC response or resource."""
    record = ArcWarcRecordLoader(verify_http=False).parse_record_stream(
        io.BytesIO(content), known_format="warc"
    )
    if record.http_headers and record.http_headers.get_statuscode() != "200":
        raise NoText(NOT_A_PAGE)
    sent = Message()
    sent["Content-Type"] = (record.http_headers or record.rec_headers).get_header("Content-Type", "text/html")
    kind = record.rec_headers.get_header("WARC-Identified-Payload-Type") or sent.get_content_type()
    if kind not in PAGE_TYPES:
        raise NoText(NOT_A_PAGE)
    return pages.main_text(record.content_stream().read(MAX_FILE_BYTES), encoding, sent.get_content_charset())
