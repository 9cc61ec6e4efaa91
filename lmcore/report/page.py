"""report.html: the monitor's view of an output, in one file that loads nothing and runs nothing."""

import os
import warnings

from lmcore.base.errors import DamagedError, InputError, explain, is_explainable
from lmcore.preparation.ownership import recipe_name
from lmcore.report.overview import Overview
from lmcore.report.rendering import render
from lmcore.storage import layout
from lmcore.storage.store import Store

ENTRIES_SHOWN = 60


def write_report(store: Store) -> None:
    """Write the report, or warn that it could not be. The work that it tells of is done either way."""
    try:
        store.write(layout.REPORT, _page(store).encode(), scratch=layout.LOCKS)
    except Exception as error:
        if not is_explainable(error):
            raise
        warnings.warn(f"{store.path(layout.REPORT)} was not updated: {explain(error)}", stacklevel=2)


def _page(store: Store) -> str:
    values = {
        "title": recipe_name(store) or os.path.basename(store.root),
        "output": Overview(store, ENTRIES_SHOWN),
    }
    try:
        return render("report.html", damage=None, **values)
    except (DamagedError, InputError) as error:  # in a part of the output that the command did not need
        return render("report.html", damage=str(error), **values)
