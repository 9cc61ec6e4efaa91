"""The text of an EPUB book: its chapters, in reading order."""

import posixpath
from urllib.parse import unquote

from lmcore.sources.extraction import markdown
from lmcore.sources.extraction.charsets import decode, without_bad_bytes
from lmcore.sources.extraction.failures import LOCKED, Damaged, NoText
from lmcore.sources.extraction.packages import Package


def text_of(content: bytes) -> str:
    package = Package(content)
    root = package.xml("META-INF/container.xml").find(".//{*}rootfile")
    if root is None or root.get("full-path") not in package.names:
        raise Damaged("it is not an EPUB book")
    folder, contents = posixpath.dirname(root.get("full-path")), package.xml(root.get("full-path"))
    pages = {
        item.get("id"): posixpath.normpath(posixpath.join(folder, unquote(item.get("href", ""))))
        for item in contents.iter("{*}item")
        if "html" in item.get("media-type", "html") and "nav" not in item.get("properties", "").split()
    }
    chapters = [pages[ref.get("idref")] for ref in contents.iter("{*}itemref") if ref.get("idref") in pages]
    # Many books encrypt only their fonts.
    encrypted = package.xml("META-INF/encryption.xml").iter("{*}CipherReference")
    if {unquote(reference.get("URI", "")) for reference in encrypted}.intersection(chapters):
        raise NoText(LOCKED)
    if not package.names.issuperset(chapters):
        raise Damaged("the book lacks one of its chapters")
    texts = (markdown.render(markdown.parse(decode(package.read(name), "utf-8"))) for name in chapters)
    return without_bad_bytes("\n\n".join(filter(None, texts)))
