"""Small real documents, archives and crawls, made on the spot."""

import gzip
import io
import tarfile
import zipfile

import docx
import openpyxl

ARTICLE = [
    "The river rises in the hills and runs down to a wide valley, where farmers have worked the land for centuries.",
    "Their barley goes by barge toward the markets of the coast, and in winter floods cover every field on both banks.",
    "Nobody minds much, because the silt makes the next harvest better, and the barges wait in port until spring.",
]
MENU = "".join(
    f'<li><a href="/{name}">{name}</a></li>' for name in ("Home", "News", "Shop", "About", "Contact")
)


def news_page(paragraphs=ARTICLE, charset="utf-8"):
    """A published page, with menus, a teaser and comments around its article."""
    body = "".join(f"<p>{text}</p>" for text in paragraphs)
    return f"""<!doctype html><html><head><meta charset="{charset}"><meta property="og:type" content="article">
<title>Site</title><script>var tracker = "x";</script></head><body><nav><ul>{MENU}</ul></nav>
<main><article><h1>A river</h1>{body}</article>
<div id="comments"><p>First! What a fine piece of writing this is, I must say, and I will say so again.</p></div></main>
<aside><a href="/other">You may also like our other stories</a></aside>
<footer>Imprint and privacy</footer></body></html>"""


def pdf_of(pages, trailer=""):
    """Each page is a list of lines, or None for a picture alone."""
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Count {len(pages)} /Kids [{' '.join(f'{5 + 2 * n} 0 R' for n in range(len(pages)))}] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        "<< /Subtype /Image /Width 1 /Height 1 /ColorSpace /DeviceGray /BitsPerComponent 8 /Length 1 >>"
        "\nstream\nA\nendstream",
    ]
    for lines in pages:
        shown = "".join(f"({line}) Tj T* " for line in lines or ())
        content = f"BT /F 10 Tf 14 TL 50 750 Td {shown}ET" if lines else "500 0 0 700 0 0 cm /I Do"
        resources = "<< /Font << /F 3 0 R >> /XObject << /I 4 0 R >> >>"
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources {resources} "
            f"/Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        ]
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(text):010d} 00000 n \n"
        text += f"{number} 0 obj\n{content}\nendobj\n"
    ending = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + table + ending).encode("latin1")


def locked_pdf():
    keys = (
        f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<00> <00>]"
    )
    return pdf_of([["Secret"]], keys)


def saved(document):
    document.save(content := io.BytesIO())
    return content.getvalue()


def docx_of(*paragraphs):
    document = docx.Document()
    for text in paragraphs:
        document.add_paragraph(text)
    return saved(document)


def workbook_of(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in rows:
            sheet.append(row)
    return saved(book)


def zip_of(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def tar_of(members, compression=""):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, data in members.items():
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


def epub_of(chapters, others=()):
    """The chapters are stored in reverse, so that only the spine gives their order."""
    items = "".join(
        f'<item id="c{n}" href="c%20{n}.xhtml" media-type="application/xhtml+xml"/>'
        for n in range(len(chapters))
    )
    spine = "".join(f'<itemref idref="c{n}"/>' for n in range(len(chapters)))
    members = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container><rootfiles><rootfile full-path="book/a.opf"/></rootfiles></container>',
        "book/a.opf": f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>",
    }
    for number, body in reversed(list(enumerate(chapters))):
        members[f"book/c {number}.xhtml"] = f"<html><head><title/></head><body>{body}</body></html>"
    return zip_of(members | dict(others))


def warc_record(kind, url, block):
    head = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: <{url}>\r\nContent-Length: {len(block)}\r\n\r\n"
    )
    return head.encode() + block + b"\r\n\r\n"


def response(url, body, status="200 OK", kind="text/html", packed=False):
    headers = f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\n"
    if packed:
        body = gzip.compress(body)
        body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        headers += "Content-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n"
    return warc_record("response", url, f"{headers}\r\n".encode() + body)
