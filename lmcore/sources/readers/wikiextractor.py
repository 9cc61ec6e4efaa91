"""WikiExtractor's <doc> form. Its JSON form is JSON Lines."""

import html
import re
from collections.abc import Iterator

from lmcore.sources.readers.records import MAX_RECORD_BYTES, TOO_LARGE, Broken, Record, Request, Unreadable
from lmcore.sources.readers.streams import Content, text_lines

# It is not XML: titles hold bare quotes and articles bare ampersands.
OPENING = re.compile(r'<doc (\w+=".*")\s*>\s*')
ATTRIBUTE = re.compile(r'(\w+)="(.*?)"(?= \w+="|$)')
UNCLOSED = "this <doc> has no </doc>"


def read(content: Content, request: Request) -> Iterator[Record | Broken]:
    fields: dict[str, str] | None = None  # of the open <doc>
    body: list[str] = []
    start = size = 0
    reported_stray_text = False
    for number, line in enumerate(text_lines(content.text(request.encoding)), 1):
        if opening := OPENING.fullmatch(line):
            if fields is not None:
                yield Broken(start, UNCLOSED)
            fields = {name: html.unescape(value) for name, value in ATTRIBUTE.findall(opening[1])}
            body, size = [], 0
            start = number
            reported_stray_text = False
        elif fields is None:
            if line.strip("\x1a \t\n") and not reported_stray_text:
                reported_stray_text = True
                yield Broken(number, "there is text outside any <doc>")
        elif line.rstrip() == "</doc>":
            yield Record(start, {**fields, "text": "".join(body).strip("\n")})
            fields = None
        else:
            body.append(line)
            size += len(line)
            if size > MAX_RECORD_BYTES:
                raise Unreadable(TOO_LARGE, start)
    if fields is not None:
        yield Broken(start, f"{UNCLOSED}; the file may be cut short")
