"""A workbook's sheets, each a table whose header is found as a CSV file's is."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from lmcore.sources.extraction.failures import OVERSIZE, Damaged, NoText
from lmcore.sources.extraction.pool import DOCUMENT_SECONDS, Call, Pool
from lmcore.sources.files import InputFile
from lmcore.sources.passing_over import EXCLUDED
from lmcore.sources.readers import delimited
from lmcore.sources.readers.members import Member, check_found, choice_of
from lmcore.sources.readers.records import Broken, Dropped, Item, PassedOver, Record, Request, Unreadable
from lmcore.sources.readers.streams import Content

Rows = Sequence[tuple[int, list[str]]]  # each with its number


def sheets_of(file: InputFile, content: Content, request: Request, pool: Pool) -> list[Member]:
    """Return a workbook's sheets as members. If it has just one, that goes by the workbook's own name."""

    def member(sheet: str | None, rows: Rows = (), instead: Item | None = None) -> Member:
        within, data = f"/{sheet}" if sheet else "", json.dumps(rows).encode()
        place = file.location + within, file.name + within
        return Member(*place, len(data), "", opener=partial(io.BytesIO, data), instead=instead, is_sheet=True)

    if (data := content.whole()) is None:
        return [member(None, instead=Dropped(1, OVERSIZE))]
    sheets = pool.result(pool.submit(Call("workbooks:cells_of", (data,), DOCUMENT_SECONDS))) if data else {}
    if isinstance(sheets, NoText):
        return [member(None, instead=Dropped(1, str(sheets)))]
    if isinstance(sheets, Damaged):
        return [member(None, instead=Broken(1, str(sheets)))]
    check_found(file, sheets)
    choice, is_alone = choice_of(file), sum(rows is not None for rows in sheets.values()) == 1
    sheets = {name: rows for name, rows in sheets.items() if choice.includes(name)}
    wanted = {name: rows for name, rows in sheets.items() if rows and not choice.excludes(name)}
    # If no sheet has the column, the first one says so.
    tables = [name for name, rows in wanted.items() if _header(rows, request)] or list(wanted)
    members = []
    for name, rows in sheets.items():
        if name in tables:
            members.append(member(None if is_alone else name, rows))
        elif name in wanted:
            members.append(member(name, instead=PassedOver("a sheet without the column")))
        else:
            members.append(member(name, instead=PassedOver(EXCLUDED if rows else "a hidden sheet")))
    return members


def read(content: Content, request: Request) -> Iterator[Record]:
    """Read one of the members that `sheets_of` returns."""
    rows: Rows = json.load(content.stream)
    if not (header := _header(rows, request)):
        raise Unreadable(delimited.no_header(_as_lines(rows), replace(request, format="tsv")))
    delimited.check_one_column_each(header._replace(line=rows[header.line - 1][0]), request)
    names = rows[header.line - 1][1]
    for number, cells in rows[header.line :]:
        if cells != names:  # a long sheet may repeat its header
            yield Record(
                number, {name: cell for name, cell in zip(names, cells, strict=False) if name.strip()}
            )


def _header(rows: Rows, request: Request) -> delimited.Header | None:
    return delimited.find_header(_as_lines(rows), replace(request, format="tsv", quotes=True))


def _as_lines(rows: Rows) -> list[str]:
    """Return the first rows as lines of a TSV file. Every cell is quoted, so that none splits at a comma."""
    lines = io.StringIO()
    writer = csv.writer(lines, delimiter="\t", quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows(
        [" ".join(cell.split()) for cell in cells] for _, cells in rows[: delimited.HEADER_LINES]
    )
    return [f"{line}\n" for line in lines.getvalue().split("\n")[:-1]]
