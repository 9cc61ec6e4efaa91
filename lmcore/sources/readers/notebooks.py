"""A Jupyter notebook as one document: its prose, and its code between fences. Outputs are left out."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lmcore.sources.extraction.failures import OVERSIZE
from lmcore.sources.extraction.notation import fenced
from lmcore.sources.readers.records import Broken, Dropped, Record, Request
from lmcore.sources.readers.streams import Content, decode, unix_line_ends

EMBEDDED_PICTURE = re.compile(r"data:[\w/+.-]+;base64,[A-Za-z0-9+/=]+")


def read(content: Content, request: Request) -> Iterator[Record | Broken | Dropped]:
    if (data := content.whole()) is None:
        yield Dropped(1, OVERSIZE)
        return
    try:
        text = "".join(decode([data], request.encoding))
        yield Record(1, "\n\n".join(_cells(json.loads(text))) if text.strip() else "")
    except json.JSONDecodeError as error:
        yield Broken(error.lineno, f"the notebook is not valid JSON ({error.msg}), as after a merge conflict")
    except (KeyError, TypeError, AttributeError, RecursionError):
        yield Broken(1, "it is not a Jupyter notebook, which has a list of `cells`")


def _cells(notebook: dict[str, Any]) -> Iterator[str]:
    about = notebook.get("metadata") or {}
    language = (about.get("kernelspec") or {}).get("language") or (about.get("language_info") or {}).get(
        "name"
    )
    # Version 3 has worksheets, and calls code `input`.
    for sheet in notebook.get("worksheets") or [notebook]:
        for cell in sheet["cells"]:
            source = (
                "".join(unix_line_ends(cell.get("source") or cell.get("input") or "")).strip("\n").rstrip()
            )
            if source and cell["cell_type"] == "code":
                yield fenced(source, language or "")
            elif source:
                yield EMBEDDED_PICTURE.sub("", source)
