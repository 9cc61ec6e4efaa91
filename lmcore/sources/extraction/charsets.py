"""Decoding a page in its own charset."""

import re

import webencodings

from lmcore.sources.extraction.failures import Damaged

DECLARED_CHARSET = re.compile(
    rb"""<(?:meta\b[^<>]*?charset|\?xml[^<>]*?encoding)\s*=\s*["']?\s*([\w:.-]+)""", re.I
)
BAD_BYTES = "\ufdd0"  # a noncharacter, which stands for bytes that do not decode


def decode(content: bytes, encoding: str, sent_as: str | None = None) -> str:
    """Decode by the byte-order mark, else by the first charset that fits: the header's, the page's or the source's."""
    declared = DECLARED_CHARSET.search(content, 0, 1 << 16)
    labels = [sent_as or "", declared[1].decode() if declared else "", encoding]
    asked_for = []
    for label in labels:
        charset = webencodings.lookup(label)
        # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
        if charset and charset.name != "replacement" and (label == encoding or "16" not in charset.name):
            asked_for.append(charset.name)
    # Saving a page again as UTF-8 leaves its old declaration in place.
    may_be_utf8 = not content.isascii() and not encoding.startswith("utf-16")
    for name in ["utf-8", *asked_for] if may_be_utf8 else asked_for:
        try:
            return webencodings.decode(content, name, errors="strict")[0]
        except UnicodeDecodeError:
            continue
    # None fits, so take the first that was asked for.
    return webencodings.decode(content, asked_for[0])[0].replace("\ufffd", BAD_BYTES)


def without_bad_bytes(text: str) -> str:
    """Refuse a text in which bytes did not decode. Those in scripts and menus do no harm, so this comes last."""
    text = text.removesuffix(BAD_BYTES)  # a crawler may cut a page in the middle of a character
    if BAD_BYTES in text:
        raise Damaged(
            "its bytes are not valid in the charset that it declares, or else in the source's. Set `encoding` to "
            "the one it was saved in, such as gb18030 (GBK), shift_jis or windows-1252"
        )
    return text
