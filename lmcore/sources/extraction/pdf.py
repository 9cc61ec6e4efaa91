"""The text of a PDF, in paragraphs, without its running heads and page numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import pypdfium2 as pdfium

from lmcore.sources.extraction.failures import LOCKED, SCAN, Damaged, NoText

MIN_LETTERS_A_PAGE = 20  # a scanner may stamp each page with its name or a number
HYPHEN = "\ufffe"  # PDFium's mark for a hyphen at a line's end, where it leaves out the line break
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\uffff]")
LIGATURE = re.compile("[\ufb00-\ufb06\ufb50-\ufdef\ufe70-\ufefc]")
ALEF_LAM = re.compile("[اأإآ]ل")
PAGE_NUMBER = re.compile(r"[-–— ]*(page )?(?P<number>\d{1,4})(( of | ?/ ?)\d{1,4})?[-–— ]*", re.IGNORECASE)
ITEM_START = re.compile(r"\s*([-•◦▪●*–\uf0b7]|\(?(\d{1,2}|[a-z])[.)])\s")
SENTENCE_ENDS = tuple(".!?:;。！？؟{}")
# These scripts break lines within words.
BREAKS_ANYWHERE = re.compile("[\u3000-\u30ff\u3400-\u9fff\uac00-\ud7af\uff00-\uffef]")
EDGE_LINES = 2
MIN_WRAPPED_CHARS = 20


def text_of(content: bytes) -> str:
    try:
        document = pdfium.PdfDocument(content)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise NoText(LOCKED) from None
        raise Damaged("it is not a PDF, or is damaged or cut short") from None
    with document:
        # PDFium opens a file that lacks its end, and shows the missing pages as blank.
        if b"%%EOF" not in content.rstrip(b"\0")[-(1 << 16) :]:
            raise Damaged("the PDF is cut short. Fetch or save it again")
        pages = [_page_text(page) for page in document]
        letters = sum(character.isalnum() for page in pages for character in page)
        if letters < MIN_LETTERS_A_PAGE * len(pages) and any(map(_has_picture, document)):
            raise NoText(SCAN)
    lines = _without_running_heads([[line for line in page.split("\n") if line.strip()] for page in pages])
    return _without_hyphens("\n".join(_paragraphs(lines)))


def _has_picture(page: pdfium.PdfPage) -> bool:
    return next(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]), None) is not None


def _page_text(page: pdfium.PdfPage) -> str:
    characters = page.get_textpage()
    text = characters.get_text_range()

    def in_order(pair: re.Match[str]) -> str:
        # PDFium reverses the letters of a ligature along with the line. They are one glyph, and so share a box.
        first, second = (
            pdfium.raw.FPDFText_GetCharIndexFromTextIndex(characters, pair.start() + n) for n in (0, 1)
        )
        is_ligature = min(first, second) >= 0 and characters.get_charbox(first) == characters.get_charbox(
            second
        )
        return pair[0][::-1] if is_ligature else pair[0]

    text = ALEF_LAM.sub(in_order, text)
    characters.close()
    page.close()
    text = LIGATURE.sub(lambda glyph: unicodedata.normalize("NFKC", glyph[0]), text)
    return CONTROL.sub("", text.replace("\x02", HYPHEN))


def _without_running_heads(pages: list[list[str]]) -> Iterator[list[str]]:
    """Leave out page numbers, and lines that stand at the top or bottom of most pages."""

    def shape(line: str) -> str:
        return re.sub(r"^\d+\b|\b\d+$", "0", line.strip())

    def edges(lines: list[str]) -> list[str]:
        return lines[:EDGE_LINES] + lines[-EDGE_LINES:] if len(lines) > 2 * EDGE_LINES else []

    counts = Counter(line for lines in pages for line in set(map(shape, edges(lines))))
    running = {line for line, count in counts.items() if count >= max(3, len(pages) * 0.4) and line != "0"}

    def is_head(line: str) -> bool:
        return shape(line) in running

    def offset(line: str, page: int) -> int | None:
        return int(match["number"]) - page if (match := PAGE_NUMBER.fullmatch(line)) else None

    # A total or a year may stand alone too, but only page numbers rise with the page.
    offsets = Counter(
        offset(line, page) for page, lines in enumerate(pages) for line in {*lines[:1], *lines[-1:]}
    )
    numbering = {one for one, count in offsets.items() if count > 1 and one is not None}
    for page, lines in enumerate(pages):
        for end in (0, -1):
            if len(lines) > 1 and offset(lines[end], page) in numbering:
                del lines[end]
            for _ in range(EDGE_LINES):
                if len(lines) > EDGE_LINES and is_head(lines[end]):
                    del lines[end]
        yield lines


def _paragraphs(pages: Iterator[list[str]]) -> Iterator[str]:
    """Join the lines that were wrapped, which are nearly as long as most of their page's and end no sentence."""
    pieces: list[str] = []
    was_full = ended_in_space = False
    for lines in pages:
        widths = sorted(len(piece) for line in lines for piece in line.split(HYPHEN))
        full_width = max(MIN_WRAPPED_CHARS, 0.75 * widths[len(widths) * 3 // 4]) if widths else 0
        for spaced in lines:
            line = spaced.strip()
            if pieces and was_full and _continues(pieces[-1], line):
                within_a_word = BREAKS_ANYWHERE.match(line) and BREAKS_ANYWHERE.match(pieces[-1][-1])
                pieces.append("" if within_a_word and not ended_in_space else " ")
            elif pieces:
                yield "".join(pieces)
                pieces = []
            pieces.append(line)
            was_full = len(line.rpartition(HYPHEN)[2]) >= full_width
            ended_in_space = spaced.endswith(" ")
    yield "".join(pieces)


def _continues(previous: str, line: str) -> bool:
    return not (ITEM_START.match(line) or previous.endswith(SENTENCE_ENDS))


def _without_hyphens(text: str) -> str:
    """Join the words that a line's end broke. A hyphen stays if the document spells the word with one elsewhere."""
    pieces = text.split(HYPHEN)
    compounds = set(re.findall(r"\b(?=(\w+-\w+))", text.lower())) if len(pieces) > 1 else set()
    joined = pieces[:1]
    for before, after in pairwise(pieces):
        word = re.split(r"\W", before[-40:])[-1] + "-" + re.split(r"\W", after[:40])[0]
        joined += ["-" if word.lower() in compounds or not after[:1].islower() else "", after]
    return "".join(joined)
