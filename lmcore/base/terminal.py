"""Showing users' text so that it cannot drive a terminal."""

import re

# Control characters but tab and line feed, the marks that reorder text, and halves of surrogate pairs.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Return the text with its unsafe characters written as escapes."""
    return UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def one_line(text: object) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
