"""The cells of a workbook, as text."""

import io
from datetime import datetime, time
from typing import Any

import python_calamine as calamine

from lmcore.sources.extraction.failures import LOCKED, Damaged, NoText
from lmcore.sources.extraction.packages import check_not_locked


def cells_of(content: bytes) -> dict[str, list[tuple[int, list[str]]] | None]:
    """Return the numbers and cells of each sheet's rows, leaving out what is empty. A hidden sheet has None."""
    check_not_locked(content)
    if content[:100].lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<"):
        raise Damaged("it is HTML or XML under a workbook's name. Open it in Excel, and save it as .xlsx")
    try:
        workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    except calamine.PasswordError:
        raise NoText(LOCKED) from None
    sheets: dict[str, Any] = {}
    for about in workbook.sheets_metadata:
        if about.visible != calamine.SheetVisibleEnum.Visible:
            sheets[about.name] = None
        elif about.typ == calamine.SheetTypeEnum.WorkSheet:
            sheet = workbook.get_sheet_by_name(about.name)
            rows = enumerate(sheet.to_python(), sheet.start[0] + 1 if sheet.start else 1)
            texts = ((number, list(map(_as_text, cells))) for number, cells in rows)
            if filled := [(number, cells) for number, cells in texts if any(map(str.strip, cells))]:
                sheets[about.name] = filled
    return sheets


def _as_text(cell: object) -> str:
    if isinstance(cell, str):
        return cell.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 1e20 else f"{cell:.15g}"
    if isinstance(cell, datetime) and cell.time() == time():
        return str(cell.date())
    return str(cell)
