"""Web pages and crawls."""

import gzip
import json

import pyarrow.parquet as pq
import pytest

from lmcore.errors import InputError
from lmcore.sources.extraction.pages import main_text

from sample_documents import ARTICLE, MENU, news_page, response, warc_record
from support import examples_of, prepare_folder, texts_by_path

WHOLE_ARTICLE = "\n\n".join(["# A river", *ARTICLE])
MANUAL = f"""<html><head><meta property="og:title" content="x"><meta name="generator" content="Sphinx"></head><body>
<div class="sidebar"><ul>{MENU}</ul></div><div role="main">
<section id="comments"><h1>Install<a class="headerlink" href="#a">¶</a></h1><p>Run <code>make</code>.</p>
<pre>def f(x):
    return  x &lt; 2</pre>
<ol><li>One<ul><li>Inner</li></ul></li><li><a href="two.html">Two</a></li></ol>
<table><tr><th>Key</th><th>Default</th></tr><tr><td>a|b</td><td></td></tr></table>
<div id="pagination"><h2>See also</h2><p>Line<br>break, *stars* and snake_case.</p></div></section></div>
<footer>Built with a tool</footer></body></html>"""


def test_an_article_loses_all_that_is_around_it():
    assert main_text(news_page().encode(), "utf-8") == WHOLE_ARTICLE


def test_documentation_comes_out_whole():
    assert main_text(MANUAL.encode(), "utf-8").split("\n\n") == [
        "# Install",
        "Run make.",
        "```\ndef f(x):\n    return  x < 2\n```",
        "1. One\n   - Inner\n2. Two",
        "| Key | Default |\n| --- | --- |\n| a\\|b |  |",
        "## See also",
        "Line\nbreak, *stars* and snake_case.",
    ]


def test_a_page_that_was_typed_keeps_its_short_lines_and_loses_its_menu():
    page = f"<div><ul>{MENU}</ul></div><h2>Notes</h2>"
    page += "<ul><li>Buy milk and bread</li><li>Call the plumber today</li></ul>Done."
    assert (
        main_text(page.encode(), "utf-8")
        == "## Notes\n\n- Buy milk and bread\n- Call the plumber today\n\nDone."
    )


@pytest.mark.parametrize(
    ("declared", "saved_as", "words"),
    [
        ("iso-8859-1", "cp1252", "café “crème”"),
        ("gb2312", "gb18030", "床前明月光"),
        ("shift_jis", "cp932", "吾輩は猫である"),
        ("windows-1251", "cp1251", "Мороз и солнце"),
        ("iso-8859-1", "utf-8", "café 明月"),
        ("utf-16", "utf-8", "café"),
        ("utf-8", "utf-16", "café 明月"),
        ("utf-8", "utf-8-sig", "café"),
    ],
)
def test_a_page_is_read_in_its_own_charset(declared, saved_as, words):
    page = news_page([*ARTICLE, f"{words} {ARTICLE[0]}"], declared).encode(saved_as)
    assert main_text(page, "utf-8") == f"{WHOLE_ARTICLE}\n\n{words} {ARTICLE[0]}"


def test_a_page_that_hides_its_charset_asks_for_it(tmp_path):
    files = {"a.HTM": "<p>Un café crème.</p>".encode("cp1252")}
    with pytest.raises(InputError, match=r"a\.HTM.*Set `encoding`"):
        prepare_folder(tmp_path, files)
    prepare_folder(tmp_path, files, {"encoding": "windows-1252"})
    assert texts_by_path(tmp_path) == {"a.HTM": "Un café crème."}


def test_pages_with_no_main_text_are_named_and_markup_is_still_to_be_had(tmp_path):
    shell = "<html><body><noscript>Please enable JavaScript.</noscript><div id=app></div></body></html>"
    files = {
        "a.html": news_page(),
        "app.html": shell,
        "menu.html": news_page([]).replace("<h1>A river</h1>", ""),
    }
    summary = prepare_folder(tmp_path, files | {"index": news_page()})
    assert texts_by_path(tmp_path) == {"a.html": WHOLE_ARTICLE, "index": WHOLE_ARTICLE}
    assert summary["unread"] == [
        {"path": name, "reason": "no_main_text"} for name in ("app.html", "menu.html")
    ]
    prepare_folder(tmp_path, {}, {"format": "text"})
    assert files.items() <= texts_by_path(tmp_path).items()


def test_real_pages(shared):
    found = missed = extra = 0
    for name, snippets in json.loads((shared / "data/html_expected.json").read_text()).items():
        text = " ".join(main_text((shared / "data/html" / name).read_bytes(), "utf-8").split())
        wanted, unwanted = (
            [" ".join(one.split()) in text for one in snippets[key]] for key in ("with", "without")
        )
        found, missed, extra = found + sum(wanted), missed + wanted.count(False), extra + sum(unwanted)
    assert 2 * found / (2 * found + missed + extra) >= 0.92


CRAWL = [
    warc_record("warcinfo", "", b"software: a crawler"),
    warc_record("request", "http://a.test/", b"GET / HTTP/1.1\r\n\r\n"),
    response("http://a.test/", news_page().encode(), packed=True),
    response("http://a.test/gone", news_page().encode(), status="404 Not Found"),
    response("http://a.test/a.png", b"\x89PNG", kind="image/png"),
    response(
        "http://me:hunter22@b.test/",
        "<p>Мороз и солнце</p>".encode("koi8-r"),
        kind="text/html; charset=KOI8-R",
    ),
    response("http://c.test/", "<p>Мороз и солнце.</p>".encode("koi8-r")),
]


@pytest.mark.parametrize("name", ["a.warc", "A.WARC.GZ"])
def test_a_crawl_gives_each_page_with_its_url_and_counts_the_rest(tmp_path, name):
    summary = prepare_folder(tmp_path, {name: b"".join(map(gzip.compress, CRAWL) if "GZ" in name else CRAWL)})
    assert summary["documents"]["dropped"] == {"empty": 0, "not_a_page": 2, "bad_page": 1}
    rows = pq.read_table(tmp_path / "out/dataset/tokens/train", columns=["line", "url"]).to_pylist()
    assert rows == [{"line": 1, "url": "http://a.test/"}, {"line": 4, "url": "http://me:[PASSWORD]@b.test/"}]
    assert texts_by_path(tmp_path) == {name: "Мороз и солнце"}
    assert [example["line"] for example in examples_of(tmp_path, "not_a_page")] == [2, 3]


@pytest.mark.parametrize("line_end", [b"\r\n", b"\n"])
def test_wet(tmp_path, line_end):
    record = warc_record("conversion", "http://a.test/", "Título\nText".encode())
    prepare_folder(tmp_path, {"a.warc.wet": record.replace(b"\r\n", line_end)})
    assert texts_by_path(tmp_path) == {"a.warc.wet": "Título\nText"}


@pytest.mark.parametrize("kept", [3, 30, 90, -20])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_crawl_is_an_error(tmp_path, kept, pack):
    with pytest.raises(InputError, match="cut short"):
        prepare_folder(tmp_path, {"a.warc": pack(CRAWL[2]) + pack(CRAWL[3])[:kept]}, bad_records="skip")


def test_real_crawls(shared, tmp_path):
    summary = prepare_folder(tmp_path, {}, {"path": str(shared / "data/warc")})
    rows = pq.read_table(tmp_path / "out/dataset/tokens/train").to_pylist()
    assert summary["documents"]["read"] == 18
    assert len({row["path"] for row in rows}) == 4
    assert all(row["url"].startswith("http") for row in rows)
    assert [row["url"] for row in rows].count("https://an.wikipedia.org/wiki/Escopete") == 2


def test_a_published_page_that_is_mostly_lists_keeps_them():
    body = (
        "<h1>On call</h1><p>Read this first, all 10<sup>3</sup> words.</p><h2>Steps</h2><ol><li>Check it</li>"
    )
    body += "<li>Restart it</li></ol><h2>Contacts</h2><ul><li>The desk</li></ul>"
    page = f'<script src="https://a.test/a.js"></script><body>{body}</body></html><p>Added later.</p>'
    assert main_text(page.encode(), "utf-8").split("\n\n") == [
        "# On call",
        "Read this first, all 10³ words.",
        "## Steps",
        "1. Check it\n2. Restart it",
        "## Contacts",
        "- The desk",
        "Added later.",
    ]
