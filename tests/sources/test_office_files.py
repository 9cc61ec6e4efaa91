"""PDFs, Word documents, books, workbooks and notebooks."""

import datetime
import json
import re
from collections import Counter

import docx
import pytest
from docx.oxml import parse_xml

from lmcore import Dataset
from lmcore.documents.loading import LoadJob
from lmcore.errors import InputError
from lmcore.sources.extraction import docx as word
from lmcore.sources.extraction import epub, pdf

from sample_documents import docx_of, epub_of, locked_pdf, pdf_of, saved, workbook_of
from support import examples_of, prepare_folder, record_jobs, texts_by_path, why_passed_over

LOCKED_OFFICE_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + "EncryptedPackage".encode("utf-16le")
DRM = {"META-INF/encryption.xml": '<encryption><CipherReference URI="book/c%200.xhtml"/></encryption>'}


def test_a_pdf_gives_paragraphs_without_running_heads():
    def page(number, name):
        lines = [
            f"The {name} rises in the hills and runs down to a wide val-",
            f"ley, where {name} farmers have worked the land with",
            f"care for {name}.",
            f"So ends the {name}.",
        ]
        return ["Annual report", *lines, f"Page {number} of 3"]

    names = ["Rhine", "Rhone", "Seine"]
    assert pdf.text_of(pdf_of([page(*pair) for pair in enumerate(names, 1)])) == "\n".join(
        f"The {name} rises in the hills and runs down to a wide valley, where {name} farmers have worked the land with "
        f"care for {name}.\nSo ends the {name}."
        for name in names
    )


def test_a_number_that_does_not_rise_with_the_page_is_text():
    assert pdf.text_of(pdf_of([["Total", "4200"], ["1999", "A year."]])) == "Total\n4200\n1999\nA year."


def test_word_reads_with_its_changes_accepted():
    document = docx.Document()
    document.add_heading("Rules", 2)
    paragraph = document.add_paragraph("Be ")
    for change in ("<del><r><delText>rude</delText></r></del>", "<ins><r><t>kind</t></r></ins>"):
        namespace = ' xmlns="http://schemas.openxmlformats.org/wordprocessingml/2006/main">'
        paragraph._p.append(parse_xml(change.replace(">", namespace, 1)))
    paragraph.add_run(" (a note to self)").font.hidden = True
    for text, style in (("First", "List Number"), ("Second", "List Number"), ("Also", "List Bullet")):
        document.add_paragraph(text, style)
    for cell, text in zip(document.add_table(2, 2)._cells, "abcd", strict=True):
        cell.text = text
    assert word.text_of(saved(document)).split("\n\n") == [
        "## Rules",
        "Be kind",
        "1. First\n2. Second\n- Also",
        "| a | b |\n| --- | --- |\n| c | d |",
    ]


def test_a_book_follows_its_spine():
    book = epub_of(["<h1>One</h1><p>A line,<br/>and another.</p>", "<p>Two</p>"])
    assert epub.text_of(book) == "# One\n\nA line,\nand another.\n\nTwo"


def test_real_documents_have_the_words_that_docling_finds(shared):
    for expected in (shared / "data/documents/expected").iterdir():
        kind = expected.suffixes[-2][1:]
        text = {"pdf": pdf, "docx": word}[kind].text_of(
            (expected.parents[1] / kind / expected.stem).read_bytes()
        )
        ours, theirs = (
            Counter(re.findall(r"[^\W_]+", one))
            for one in (text, re.sub("<!--.*?-->", "", expected.read_text()))
        )
        assert 2 * (ours & theirs).total() / (ours.total() + theirs.total()) > 0.85, expected.name


def test_files_with_no_text_are_counted_and_named_and_the_rest_is_cached(tmp_path, monkeypatch):
    cells = [
        {"cell_type": "markdown", "source": ["# Plot\n", "It rises."]},
        {"cell_type": "code", "source": "plot(x)", "outputs": [{"text": "noise"}]},
    ]
    files = {
        "A.PDF": pdf_of([["A letter."]]),
        "B.DOCX": docx_of("A memo."),
        "c.epub": epub_of(["<p>A tale.</p>"]),
        "d.ipynb": json.dumps({"cells": cells, "metadata": {"kernelspec": {"language": "python"}}}),
        "scan.pdf": pdf_of([None, None]),
        "empty.pdf": b"",
        "locked.pdf": locked_pdf(),
        "locked.docx": LOCKED_OFFICE_FILE,
        "locked.xlsx": LOCKED_OFFICE_FILE,
        "locked.epub": epub_of(["x"], DRM),
    }
    summary = prepare_folder(tmp_path, files, clean={"min_chars": 1})
    assert texts_by_path(tmp_path) == {
        "A.PDF": "A letter.",
        "B.DOCX": "A memo.",
        "c.epub": "A tale.",
        "d.ipynb": "# Plot\nIt rises.\n\n```python\nplot(x)\n```",
    }
    assert summary["documents"] == {"read": 10, "kept": 4, "dropped": {"empty": 1, "scan": 1, "locked": 4}}
    assert {example["path"] for example in examples_of(tmp_path, "locked")} == {
        name for name in files if "locked" in name
    }
    assert summary["unread"][0] == {"path": "scan.pdf", "reason": "scan"}
    loaded = record_jobs(monkeypatch, LoadJob)
    assert prepare_folder(tmp_path, {})["documents"] == summary["documents"]
    assert not loaded


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", pdf_of([["A letter."]])[:-40], "cut short"),
        ("a.pdf", b"<html>Access denied</html>", "not a PDF"),
        ("a.docx", docx_of("A memo.")[:900], "cut short"),
        ("a.docx", LOCKED_OFFICE_FILE[:8] + bytes(99), r"old \.doc format"),
        ("a.docx", workbook_of(A=[["text"]]), "not a Word document"),
        ("a.epub", docx_of("A memo."), "not an EPUB"),
        ("a.ipynb", b'{"cells": [\n<<<<<<< HEAD', "line 2.*merge conflict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_a_broken_record(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        prepare_folder(tmp_path, {name: content, "b.txt": "Good."})
    assert prepare_folder(tmp_path, {}, bad_records="skip")["documents"]["dropped"]["bad_record"] == 1


def test_a_sheet_is_a_table_under_its_title(tmp_path):
    rows = [
        [],
        [None, "Text of all tickets, 2026"],
        [],
        [None, "ID", " Text ", "Day"],
        [None, 7, "Line one,\r\nline two", datetime.date(2026, 1, 2)],
        [],
        [None, 8, 12.0, None],
        [None, "ID", " Text ", "Day"],
        [None, 9, "007", None],
    ]
    prepare_folder(tmp_path, {"A.XLSX": workbook_of(Tickets=rows, Blank=[])}, {"keep": ["id", "day"]})
    dataset = Dataset.open(tmp_path / "out")
    assert list(dataset.documents()) == ["Line one,\nline two", "12", "007"]
    assert next(dataset.row_groups(["path", "line", "id", "day"])).to_pydict() == {
        "path": ["A.XLSX"] * 3,
        "line": [5, 7, 9],
        "id": ["7", "8", "9"],
        "day": ["2026-01-02", "", ""],
    }


def test_sheets_are_chosen_as_files_are(tmp_path):
    sheets = {name: [["text"], [f"From {name}"]] for name in ("Jan", "Feb", "Drafts", "Hidden")}
    files = {"a.xlsx": workbook_of(**sheets, Sums=[["month", "total"], [1, 2]])}
    summary = prepare_folder(tmp_path, files, {"exclude": "a.xlsx/Drafts"})
    assert texts_by_path(tmp_path) == {"a.xlsx/Jan": "From Jan", "a.xlsx/Feb": "From Feb"}
    assert why_passed_over(summary, tmp_path) == {
        "a.xlsx/Drafts": "excluded",
        "a.xlsx/Hidden": "a hidden sheet",
        "a.xlsx/Sums": "a sheet without the column",
    }
    prepare_folder(tmp_path, {}, {"path": "data/a.xlsx/Feb"})
    assert texts_by_path(tmp_path) == {"a.xlsx/Feb": "From Feb"}
    with pytest.raises(InputError, match=r"a\.xlsx/Jan.*'body'.*Columns found: 'text'"):
        prepare_folder(tmp_path, {}, {"text": "body"})


def test_an_xls_that_is_really_text(tmp_path):
    prepare_folder(tmp_path, {"a.xls": "id\ttext\n1\tHello\n"})
    assert texts_by_path(tmp_path) == {"a.xls": "Hello"}


@pytest.mark.parametrize(
    ("name", "field", "first"), [("test.xls", "Alpha", "89"), ("table_with_title.xlsx", "Year", "2019")]
)
def test_real_workbooks(shared, tmp_path, name, field, first):
    prepare_folder(tmp_path, {}, {"path": str(shared / "data/documents/xlsx" / name), "text": field})
    assert next(Dataset.open(tmp_path / "out").documents()) == first
