"""Headings, code and tables in Markdown's notation, which all extracted text shares."""

import re
from collections.abc import Iterable, Sequence

MAX_SPAN = 100  # the columns that one cell may cover
RAISED = str.maketrans("0123456789-−+", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻⁺")


def heading(text: str, level: int) -> str:
    return f"{'#' * level} {' '.join(text.split())}"


def fenced(code: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def table(rows: Iterable[Sequence[str]]) -> str:
    """Return a table whose first row is its header. Rows with no text are left out."""
    cells = [[" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows]
    if not (cells := [row for row in cells if any(row)]):
        return ""
    width = max(map(len, cells))
    header = cells[0] + [""] * (width - len(cells[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * width, *cells[1:]))


def raised(text: str) -> str:
    """Return a superscript. A number gets raised digits, since 10 to the 3 must not read as 103."""
    return text.translate(RAISED) if re.fullmatch(r"[-−+]?[0-9]+", text) else text
