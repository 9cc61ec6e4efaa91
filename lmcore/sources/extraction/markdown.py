"""HTML as plain text that keeps headings, lists, tables and code in Markdown's notation, and escapes nothing.

Emphasis, links and code within a line become plain words. Their marks would count against a page in Gopher's rules.
"""

import re

from lxml import etree, html
from lxml.html import HtmlElement as Element

from lmcore.sources.extraction.notation import MAX_SPAN, fenced, heading, raised, table

HEADINGS = {f"h{level}": level for level in range(1, 7)}
BLOCKS = {
    *HEADINGS,
    *("address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "div", "dl"),
    *("dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hgroup", "hr", "li", "main"),
    *("menu", "nav", "ol", "p", "pre", "section", "summary", "table", "td", "th", "tr", "ul"),
}
NEVER_SHOWN = (
    "script",
    "style",
    "svg",
    "template",
    "noscript",
    "iframe",
    "canvas",
    "select",
    "button",
    "rt",
    "rp",
)
# XHTML may close these in their opening tag, and an HTML parser would then take the whole page for their content.
SELF_CLOSED = re.compile(rb"<(title|script|style|textarea|iframe)(\s[^<>]*)?/>")
PAGE_END = re.compile(rb"</(body|html|BODY|HTML)>")  # browsers show what follows it, and lxml would not
SPACES = re.compile(r"[ \t\n\r\f\xa0]+")
INVISIBLE = dict.fromkeys([0xAD, 0x200B, 0xFEFF])


def parse(page: str) -> Element:
    parser = html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    content = PAGE_END.sub(b"", SELF_CLOSED.sub(rb"<\1></\1>", page.encode()))
    root = etree.fromstring(content, parser) if content.strip() else None
    return html.Element("html") if root is None else root


def render(element: Element) -> str:
    return "\n\n".join(_blocks(element)).translate(INVISIBLE)


def _blocks(parent: Element) -> list[str]:
    """Return the paragraphs, lists and tables in an element."""
    blocks: list[str] = []
    pieces: list[str] = []  # of the open paragraph

    def end_paragraph() -> None:
        lines = [SPACES.sub(" ", line).strip() for line in "".join(pieces).split("\0")]
        blocks.extend(filter(None, re.split("\n\n+", "\n".join(lines).strip())))
        pieces.clear()

    def add_content(element: Element) -> None:
        pieces.append(element.text or "")
        for child in element:
            if child.tag in BLOCKS:
                end_paragraph()
                blocks.extend(filter(None, _block(child)))
            elif child.tag == "br":
                pieces.append("\0")  # which the parser lets through nowhere else
            elif child.tag == "sup" and not len(child):
                pieces.append(raised(child.text or ""))
            elif child.tag not in NEVER_SHOWN and child.tag != "head":
                add_content(child)
            pieces.append(child.tail or "")

    add_content(parent)
    end_paragraph()
    return blocks


def _block(element: Element) -> list[str]:
    if element.tag == "pre":
        return [_code(element)]
    if element.tag in ("ul", "ol", "menu"):
        return [_list(element)]
    if element.tag == "table" and not _is_layout(element):
        captions = [block for caption in element.iterchildren("caption") for block in _blocks(caption)]
        return [*captions, table(map(_cells, element.iter("tr")))]
    blocks = _blocks(element)
    if element.tag in HEADINGS and blocks:
        return [heading(" ".join(blocks), HEADINGS[element.tag])]
    if element.tag == "blockquote":
        return [re.sub("(?m)^", "> ", block) for block in blocks]
    return blocks


def _code(element: Element) -> str:
    # Some highlighters end each line with <br>, or put it in a <div>.
    for line in element.iter("br", "div"):
        if line.tag == "br" or not (line.text_content().endswith("\n") or (line.tail or "").startswith("\n")):
            line.tail = "\n" + (line.tail or "")
    etree.strip_elements(element, *NEVER_SHOWN, with_tail=False)
    code = element.text_content().replace("\xa0", " ").strip("\n").rstrip()
    return fenced(code) if code else ""


def _list(element: Element) -> str:
    start = element.get("start", "")
    number = int(start) if start.isdecimal() else 1
    items = []
    for child in element:
        if child.tag in NEVER_SHOWN:
            continue
        text = "\n".join(_block(child)).strip("\n")
        if text and child.tag in ("ul", "ol"):  # old pages nest a list beside its item
            items.append(re.sub("(?m)^", "  ", text))
        elif text:
            marker = f"{number}. " if element.tag == "ol" else "- "
            items.append(marker + re.sub("\n(?=.)", "\n" + " " * len(marker), text))
            number += 1
        if child.tail and child.tail.strip():
            items.append(SPACES.sub(" ", child.tail).strip())
    return "\n".join(filter(None, [SPACES.sub(" ", element.text or "").strip(), *items]))


def _is_layout(element: Element) -> bool:
    """Whether a table arranges the page, or holds what cannot be put on one line."""
    if next(element.iterdescendants("table", "pre", "h1", "h2", "h3"), None) is not None:
        return True
    rows = list(element.iter("tr"))
    if all(len(row) < 2 for row in rows):
        return True
    return any(len(cell.findall("p")) + len(cell.findall("br")) > 6 for row in rows for cell in row)


def _cells(row: Element) -> list[str]:
    cells = []
    for cell in row:
        span = cell.get("colspan", "")
        cells += [" ".join(_blocks(cell))] + [""] * (min(int(span), MAX_SPAN) - 1 if span.isdecimal() else 0)
    return cells
