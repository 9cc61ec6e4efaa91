"""report.html: the monitor's view of an output, in one file that loads nothing and runs nothing."""

from lmcore.base.errors import DamagedError, InputError
from lmcore.report.overview import Overview
from lmcore.report.rendering import render
from lmcore.storage import layout
from lmcore.storage.store import Store

ENTRIES_SHOWN = 60


def write_report(store: Store, title: str) -> None:
    output = Overview(store, ENTRIES_SHOWN)
    try:
        page = render("report.html", title=title, output=output, damage=None)
    except (DamagedError, InputError) as error:  # in a part of the output that the command did not need
        page = render("report.html", title=title, output=output, damage=str(error))
    store.write(layout.REPORT, page.encode(), scratch=layout.LOCKS)
