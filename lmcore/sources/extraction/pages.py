"""The main text of a web page.

trafilatura finds an article among menus, adverts and comments, but drops short lines, lists of links and some code.
So a page of documentation, or a plain one with nothing but menus around its text, is taken whole instead.
"""

import re

import trafilatura
from lxml import etree
from lxml.html import HtmlElement as Element
from trafilatura.settings import Extractor

from lmcore.sources.extraction import markdown
from lmcore.sources.extraction.charsets import decode, without_bad_bytes
from lmcore.sources.extraction.failures import NO_MAIN_TEXT, NoText
from lmcore.sources.extraction.notation import heading, raised

DOCUMENTATION_TOOLS = re.compile(
    r"sphinx|docutils|mkdocs|docusaurus|rustdoc|mdbook|doxygen|javadoc|gitbook|v[iu]t?epress|starlight|antora"
    r"|asciidoc|docbook|pandoc|quarto|makeinfo|texi2|docfx|pdoc|gtk-doc|nextra|mintlify|latex2html|microsoft word",
    re.IGNORECASE,
)
DOCUMENTATION_CLASSES = re.compile(
    r"\b(headerlink|sphinxsidebar|rst-content|md-content|markdown-body|mdbook\w*|hash-link|wiki-content|td-content)\b"
)
# Where pages keep their own text, the surest first.
CONTAINERS = [
    etree.XPath(path)
    for path in (
        "//*[@itemprop='articleBody' or @id='main-content' or contains(@class, 'markdown-body')][.//p]",
        "//main//article",
        "//main | //*[@role='main']",
        "//article",
        "//*[@id='content' or @id='apicontent' or @id='main'"
        " or @class='content' or @class='contents' or @class='body']",
        "//body",
    )
]
FURNITURE = etree.XPath(
    ".//nav | .//footer[not(ancestor::blockquote)] | .//dialog | .//*[@aria-hidden='true' or @hidden and not(.//pre)]"
    " | .//*[@role='navigation' or @role='search' or @role='banner' or @role='contentinfo']"
)
FURNITURE_NAMES = re.compile(
    r"(?:^|\s)(?:[a-z]+[-_]{1,2})?(?:sidebar|sphinxsidebar|breadcrumbs?|navbar|navheader|navfooter|navigation|footer|toc"
    r"|pagination|cookie[\w-]*|sr-only|visually-hidden|skip-link|linenos?|edit-?section|edit-this-page|feedback|related"
    r"|comments|menu|ads?|advert\w*|share|social|out-of-band|sub-heading)(?:\s|$)",
    re.IGNORECASE,
)
# These are never a page's own text, and trafilatura keeps some of them.
APPEALS = re.compile(r"(?<![a-z])(?:byline|cta|newsletter|promo|subscribe|signup)(?![a-z])", re.IGNORECASE)
MAX_APPEAL_CHARS = 1000
SMALL_PRINT = re.compile(r"(\n\n(©|Copyright (©|\(c\)|\d)|(Tags|Categories|Permalink):)[^\n]{0,200}){1,5}\Z")
PERMALINKS = {"#", "¶", "§", "🔗", "\uf0c1", "\u200b", "[source]", "Source"}
# The marks of a site with adverts, teasers and comments. A page that was typed or exported from an editor has none.
IS_PUBLISHED = etree.XPath(
    "boolean(//meta[@property='og:type' and @content='article' or starts-with(@property, 'article:')]"
    " | //link[contains(@type, '+xml') and @rel='alternate'] | //script[contains(@src, '//')] | (//script[@src])[4]"
    " | //script[@type='application/ld+json'])"
)
LINKS = ".//a[@href]"
MAX_LINK_SHARE = 0.4  # of the text of such a page
MENU_LINK_SHARE, MAX_ARTICLE_LINK_SHARE = 0.7, 0.05
MIN_LEAD_CHARS = 60
MIN_CODE_SHARE = 0.1
TRAFILATURA_TAGS = {"item": "li", "quote": "blockquote", "lb": "br", "row": "tr", "cell": "td"}
OPTIONS = Extractor(fast=True, comments=False, formatting=True)


def main_text(content: bytes, encoding: str, sent_as: str | None = None) -> str:
    """Return a page's main text. `sent_as` is the charset in its HTTP header, and `encoding` the source's."""
    root = markdown.parse(decode(content, encoding, sent_as))
    is_published = IS_PUBLISHED(root)
    etree.strip_elements(root, *(tag for tag in markdown.NEVER_SHOWN if tag != "script"), with_tail=False)
    for script in list(root.iter("script")):
        if script.get("type") != "application/ld+json":  # by which trafilatura tells a forum
            script.drop_tree()
    for element in root.xpath("//div[@class] | //section[@class] | //aside[@class]"):
        is_named_so = is_published and APPEALS.search(element.get("class"))
        if is_named_so and _size(element) < MAX_APPEAL_CHARS and not element.xpath(".//h1 | .//pre"):
            element.drop_tree()
    for power in root.xpath("//sup[not(*)]"):  # trafilatura would take the tag away
        power.text = raised(power.text or "")
    is_plain = not is_published and _share(root, LINKS) < MAX_LINK_SHARE
    is_documentation = _is_documentation(root)
    text = "" if is_plain or is_documentation else _article(root)
    if is_plain or is_documentation or _has_lost_sections(text, _container(root)):
        text = _whole(root, is_documentation)
    text = without_bad_bytes(SMALL_PRINT.sub("", text))
    if not any(map(str.isalnum, text)):
        raise NoText(NO_MAIN_TEXT)
    return text


def _size(element: Element) -> int:
    return len("".join(element.text_content().split()))


def _share(element: Element, path: str) -> float:
    return sum(map(_size, element.iterfind(path))) / max(1, _size(element))


def _is_documentation(root: Element) -> bool:
    generators = " ".join(root.xpath("/html/head/meta[@name='generator' or @name='Generator']/@content"))
    if DOCUMENTATION_TOOLS.search(generators) or DOCUMENTATION_CLASSES.search(
        " ".join(root.xpath("//@class"))
    ):
        return True
    if root.find(".//pre") is None and root.find(".//code") is None:
        return False
    container = _container(root)
    return max(_share(container, ".//pre"), _share(container, ".//code")) >= MIN_CODE_SHARE


def _has_lost_sections(article: str, container: Element) -> bool:
    """Whether an article lacks most of the headings and lists of a page that has few links, and so little else."""
    if not article:
        return False
    marked = [part for part in container.iter("h2", "h3", "li") if _size(part) and not part.xpath(LINKS)]
    lines = {"".join(line.lstrip("#-0123456789. ").split()) for line in article.split("\n")}
    lost = sum("".join(part.text_content().lstrip("0123456789. ").split()) not in lines for part in marked)
    return lost >= 3 and lost * 2 > len(marked) and _share(container, LINKS) < MAX_ARTICLE_LINK_SHARE


def _container(root: Element) -> Element:
    """Return the innermost of the usual containers that holds most of the page's prose and code."""
    prose = sum(map(_size, root.iter("p", "pre")))
    for find in CONTAINERS:
        found = find(root)
        if len(found) == 1 and sum(map(_size, found[0].iter("p", "pre"))) * 3 >= prose * 2:
            return found[0]
    return root


def _whole(root: Element, is_documentation: bool) -> str:
    container = _container(root)
    size = _size(container)
    furniture = FURNITURE(container)
    for element in container.xpath(".//*[@class or @id][not(self::section or self::code)]"):
        # The id of a heading, a term or a section is made from its words, and so may be "comments" or "pagination".
        opens_a_section = is_documentation and len(element) > 0 and element[0].tag in markdown.HEADINGS
        is_named_freely = opens_a_section or element.tag in (*markdown.HEADINGS, "dt", "a", "span")
        names = f"{element.get('class', '')} {'' if is_named_freely else element.get('id', '')}"
        if FURNITURE_NAMES.search(names) and _size(element) * 2 < size:
            furniture.append(element)
    furniture += [part for part in container.iter("header", "aside") if _share(part, LINKS) > MENU_LINK_SHARE]
    if container.tag in ("html", "body"):
        furniture += _menus(container)
    furniture += [link for link in container.iter("a") if _is_permalink(link)]
    for element in dict.fromkeys(furniture):
        if element is not container:
            element.drop_tree()
    return _with_title(markdown.render(container), _title(root))


def _menus(body: Element) -> list[Element]:
    """Return the blocks of links that come before a page's first heading or paragraph, or after its last."""
    elements = list(body.iter())
    texts = [
        number
        for number, element in enumerate(elements)
        if element.tag in ("p", "pre", "h1", "h2")
        and _size(element)
        and _share(element, LINKS) < MENU_LINK_SHARE
    ]
    outside = elements[: texts[0]] + elements[texts[-1] + 1 :] if texts else elements
    blocks = (element for element in outside if element.tag in ("div", "ul", "table", "p", "center"))
    return [
        block
        for block in blocks
        if _share(block, LINKS) > MENU_LINK_SHARE and not block.xpath(".//h1 | .//pre")
    ]


def _is_permalink(link: Element) -> bool:
    return "href" in link.attrib and not len(link) and (link.text or "").strip() in PERMALINKS


def _article(root: Element) -> str:
    title, lead = _title(root), _lead(root)
    links = {" ".join(link.text_content().split()) for link in root.iter("a")}
    found = trafilatura.bare_extraction(root, options=OPTIONS)
    if not isinstance(found, trafilatura.settings.Document):
        return ""
    for element in found.body.iter():
        element.tag = _html_tag(element)
    text = markdown.render(markdown.parse(etree.tostring(found.body, encoding="unicode", method="html")))
    # Where trafilatura finds no article it gives all of the page, which is then menus.
    link_words = {word for link in links for word in link.split()}
    words = [word for word in text.split() if any(map(str.isalnum, word))]
    if len(words) < 200 and sum(word not in link_words for word in words) * 5 < len(words):
        return ""
    if lead and lead[:MIN_LEAD_CHARS] not in " ".join(text.split()):
        first_line, _, rest = text.partition("\n\n")
        text = f"{first_line}\n\n{lead}\n\n{rest}" if first_line.startswith("# ") else f"{lead}\n\n{text}"
    return _with_title(text, title)


def _lead(root: Element) -> str:
    """Return the summary under an article's heading, which trafilatura often misses. It is the page's description."""
    descriptions = root.xpath("//meta[@name='description' or @property='og:description']/@content")
    starts = tuple(
        " ".join(text.split())[:MIN_LEAD_CHARS] for text in descriptions if len(text) >= MIN_LEAD_CHARS
    )
    for element in root.xpath(
        "(//h1/following::*[self::p or self::h2 or self::div[not(div or p)]])[position() <= 12]"
    ):
        if (text := " ".join(element.text_content().split())).startswith(starts):
            return text
    return ""


def _html_tag(element: Element) -> str:
    """Return the HTML tag for an element of trafilatura's own markup."""
    kind = element.get("rend", "")
    if element.tag == "head":
        return kind if kind in markdown.HEADINGS else "h3"
    if element.tag == "list":
        return "ol" if kind == "ol" else "ul"
    if element.tag == "code":
        is_block = "\n" in "".join(element.itertext()).strip() or element.find("lb") is not None
        return "pre" if is_block or element.getparent().tag == "body" else "code"
    return TRAFILATURA_TAGS.get(element.tag, element.tag)


def _title(root: Element) -> str:
    """Return the page's one first-level heading, unless it is the site's name, which links to the home page."""
    headings = root.xpath("//h1[not(.//a[@href] or ancestor::a or ancestor::nav)]")
    return " ".join(markdown.render(headings[0]).split()) if len(headings) == 1 else ""


def _with_title(text: str, title: str) -> str:
    if text and title and title not in " ".join(text.split()):
        return f"{heading(title, 1)}\n\n{text}"
    return text
