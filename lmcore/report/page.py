"""report.html: the dashboard's content in one file that loads nothing and runs nothing."""

from datetime import datetime
from html import escape

from lmcore.report.sections import Section
from lmcore.storage import layout
from lmcore.storage.store import Store, Stored

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h2 { font-size: 1.1rem; margin-top: 2rem } p { color: #666 } img { max-width: 100% }
table { border-collapse: collapse; width: 100% } td { overflow-wrap: anywhere; min-width: 5rem }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #ddd }
"""
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
PARTS = ("dataset", "training")


class _Part(Stored):
    sections: list[Section]


def update_page(store: Store, title: str, part: str, sections: list[Section]) -> None:
    """Replace one of PARTS. `prepare` and `train` may be separate commands, so the other is remembered."""
    store.save_record(layout.report_part(part), _Part(sections=sections), scratch=layout.LOCKS)
    parts = [store.load_record(layout.report_part(name), _Part) for name in PARTS]
    body = "".join(_html(section) for saved in parts if saved for section in saved.sections)
    page = (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}"><style>{STYLE}</style>\n'
        f"<h1>{escape(title)}</h1><p>{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}</p>\n{body}</html>\n"
    )
    store.write(layout.REPORT, page.encode(errors="backslashreplace"), scratch=layout.LOCKS)


def _html(section: Section) -> str:
    title = escape(section.title)
    if section.image:
        return f'<h2>{title}</h2><img alt="{title}" src="{escape(section.image)}">\n'
    rows = section.rows or []
    head = "".join(f"<th>{escape(name)}</th>" for name in (rows[0] if rows else ()))
    cells = "".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row.values())}</tr>\n" for row in rows
    )
    return f"<h2>{title}</h2><table><tr>{head}</tr>\n{cells}</table>\n"
