"""The text of a Word document as it reads with all changes accepted, with its text boxes and footnotes.

It is taken from the XML, since python-docx loses text boxes.
"""

import re
from collections import Counter
from collections.abc import Iterator

from lxml.etree import _Element as Element

from lmcore.sources.extraction import notation
from lmcore.sources.extraction.failures import Damaged
from lmcore.sources.extraction.packages import Package

CHARACTERS = {"tab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Deleted text, the old-style copy of each text box, pronunciation guides, and properties.
UNSEEN = {"del", "moveFrom", "Fallback", "rt", "pPr", "rPr"}
HEADING_STYLE = re.compile(r"heading (\d)|title", re.IGNORECASE)
MAX_STYLE_DEPTH = 10


def text_of(content: bytes) -> str:
    package = Package(content)
    parts = package.xml("_rels/.rels")
    main = [part.get("Target", "") for part in parts if part.get("Type", "").endswith("/officeDocument")]
    body = package.xml(main[0].lstrip("/") if main else "word/document.xml").find("{*}body")
    if body is None:
        raise Damaged("it is not a Word document")
    document = _Document(package)
    blocks = list(document.blocks(body))
    for notes in ("footnotes", "endnotes"):
        blocks += document.blocks(package.xml(f"word/{notes}.xml"))
    text, was_item = [], False
    for block, is_item in blocks:
        text += ["\n" if is_item and was_item else "\n\n", block]
        was_item = is_item
    return "".join(text[1:])


def _name(element: Element) -> str:
    """Return a tag without its namespace, which differs between Word's two dialects."""
    return str(element.tag).rpartition("}")[2]


def _attribute(element: Element | None, name: str = "val") -> str | None:
    attributes = {} if element is None else element.attrib
    return next((value for key, value in attributes.items() if key.rpartition("}")[2] == name), None)


class _Document:
    def __init__(self, package: Package) -> None:
        styles, numbering = package.xml("word/styles.xml"), package.xml("word/numbering.xml")
        self.styles = {_attribute(style, "styleId"): style for style in styles.iter("{*}style")}
        kinds = {_attribute(kind, "abstractNumId"): kind for kind in numbering.iter("{*}abstractNum")}
        self.levels = {
            (_attribute(instance, "numId"), int(_attribute(level, "ilvl") or 0)): level
            for instance in numbering.iter("{*}num")
            for level in kinds.get(_attribute(instance.find("{*}abstractNumId")), instance).iter("{*}lvl")
        }
        self.counts = Counter[tuple[str, int]]()

    def blocks(self, parent: Element) -> Iterator[tuple[str, bool]]:
        """Yield each paragraph and table, and whether it is an item of a list."""
        for child in parent:
            name = _name(child)
            if name == "p":
                yield from self._paragraph(child)
            elif name == "tbl":
                yield from self._table(child)
            elif name not in UNSEEN:
                yield from self.blocks(child)

    def _paragraph(self, paragraph: Element) -> Iterator[tuple[str, bool]]:
        boxes: list[Element] = []
        if (text := "".join(self._runs(paragraph, boxes))).strip():
            if level := self._heading_level(paragraph):
                yield notation.heading(text, level), False
            elif marker := self._list_marker(paragraph):
                yield marker + text.strip(), True
            else:
                yield text.strip("\n").rstrip(), False
        for box in boxes:
            yield from self.blocks(box)

    def _runs(self, parent: Element, boxes: list[Element]) -> Iterator[str]:
        for child in parent:
            name = _name(child)
            if name == "t":
                is_raised = _attribute(parent.find("{*}rPr/{*}vertAlign")) == "superscript"
                yield notation.raised(child.text or "") if is_raised else child.text or ""
            elif name in CHARACTERS:
                yield CHARACTERS[name]
            elif name == "txbxContent":
                boxes.append(child)
            elif name not in UNSEEN and not (name == "r" and _is_hidden(child)):
                yield from self._runs(child, boxes)

    def _table(self, table: Element) -> Iterator[tuple[str, bool]]:
        rows = []
        for row in _parts(table, "tr"):
            cells: list[str] = []
            for cell in _parts(row, "tc"):
                span = min(int(_attribute(cell.find("{*}tcPr/{*}gridSpan")) or 1), notation.MAX_SPAN)
                cells += ["\n".join(text for text, _ in self.blocks(cell))] + [""] * (span - 1)
            rows.append(cells)
        is_a_frame = all(len(cells) < 2 for cells in rows)
        texts = [text for cells in rows for text in cells] if is_a_frame else [notation.table(rows)]
        yield from ((text, False) for text in texts if text)

    def _styles(self, paragraph: Element) -> Iterator[Element]:
        """Yield a paragraph's style, and those that it is based on."""
        style = self.styles.get(_attribute(paragraph.find("{*}pPr/{*}pStyle")) or "")
        for _ in range(MAX_STYLE_DEPTH):
            if style is None:
                return
            yield style
            style = self.styles.get(_attribute(style.find("{*}basedOn")) or "")

    def _property(self, paragraph: Element, path: str) -> str | None:
        values = (
            _attribute(owner.find(f"{{*}}pPr/{path}")) for owner in (paragraph, *self._styles(paragraph))
        )
        return next(filter(None, values), None)

    def _heading_level(self, paragraph: Element) -> int:
        """Return 0 for body text. A style's id is translated, but its name is always English."""
        names = [_attribute(style.find("{*}name")) for style in self._styles(paragraph)]
        for name in [*names, _attribute(paragraph.find("{*}pPr/{*}pStyle"))]:
            if match := HEADING_STYLE.fullmatch(re.sub(r"(?<=g)(?=\d)", " ", name or "")):
                return min(6, int(match[1] or 1))
        outline = int(self._property(paragraph, "{*}outlineLvl") or 9)
        return outline + 1 if outline < 6 else 0

    def _list_marker(self, paragraph: Element) -> str:
        instance = self._property(paragraph, "{*}numPr/{*}numId")
        if instance is None or instance == "0":
            return ""
        depth = min(int(self._property(paragraph, "{*}numPr/{*}ilvl") or 0), 8)
        level = self.levels.get((instance, depth))
        if level is None or _attribute(level.find("{*}numFmt")) in ("bullet", "none"):
            return "    " * depth + "- "
        for deeper in range(depth + 1, 9):
            del self.counts[instance, deeper]
        number = int(_attribute(level.find("{*}start")) or 1) + self.counts[instance, depth]
        self.counts[instance, depth] += 1
        return "    " * depth + f"{number}. "


def _is_hidden(run: Element) -> bool:
    mark = run.find("{*}rPr/{*}vanish")
    return mark is not None and _attribute(mark) not in ("0", "false")


def _parts(parent: Element, name: str) -> Iterator[Element]:
    """Yield a table's own rows or a row's own cells, which a content control may wrap."""
    for child in parent:
        if _name(child) == name:
            yield child
        else:
            yield from _parts(child, name)
