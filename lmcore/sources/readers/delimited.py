"""CSV and TSV as spreadsheets and scripts save them. Every cell is text, exactly as typed.

csv.Sniffer will not do: it finds no header below a title, and takes prose with commas for a table.
"""

import csv
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lmcore.base.errors import quoted_names
from lmcore.masking.masker import mask_message
from lmcore.sources.readers.fields import fold, matching
from lmcore.sources.readers.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    UNDECODABLE,
    Broken,
    Quotes,
    Record,
    Request,
    Unreadable,
)
from lmcore.sources.readers.streams import BAD_CHARACTER, Content, text_lines

DELIMITERS = ",\t;|"
HEADER_LINES = 30  # how far down a header may be
GUESSED_HEADER_LINES = 5  # and in a file that is not said to be a table
HEADER_CHARS = 1 << 16
NO_DELIMITER = "\x1f"
NOT_A_NAME = re.compile(r".{60,}|[-+\d.,:/ ]+|.*[.!?。！？]", re.DOTALL)
ESCAPE = re.compile(r'\\["\\]')
UNESCAPED = {'\\"': '""', "\\\\": "\\"}
USUAL_TEXT_NAMES = ("text", "content", "body", "sentence", "message", "review", "comment", "内容")
NO_HEADER = (
    "its first row holds personal data or secrets, and so is no header. Add a header row, or `exclude` it"
)

csv.field_size_limit(MAX_RECORD_BYTES)


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def read(content: Content, request: Request) -> Iterator[Record | Broken]:
    request = replace(request, format=content.format)
    lines = text_lines(content.text(request.encoding))
    top = list(itertools.islice(lines, HEADER_LINES))
    if not any(line.strip() for line in top):
        top += next(([line] for line in lines if line.strip()), [])
        if not top or not top[-1].strip():
            return
    header = find_header(top, request)
    if header is None:
        raise Unreadable(no_header(top, request))
    names = header.names
    check_one_column_each(header, request)
    # With one column, a comma is text: a spreadsheet that delimits by semicolons leaves it unquoted.
    delimiter = header.delimiter if len(names) > 1 else NO_DELIMITER
    # Typed by hand as "a, b", the spaces belong to the delimiter.
    first_rows = [line for line in top[header.line - 1 :] if line.strip()][:2]
    spaced = len(names) > 1 and all(line.count(delimiter + " ") >= len(names) - 1 for line in first_rows)
    body = itertools.chain(top[header.line :], lines)
    for row in _rows(body, header.line + 1, delimiter, request.quotes, spaced, len(names)):
        if isinstance(row, Broken):
            yield row
            continue
        line, cells = row
        if len(names) == 1 and cells == [""]:
            yield Record(line, {names[0]: ""})  # a quoted empty cell, not a blank line
        elif not any(cell.strip(" \t\x1a") for cell in cells):
            continue
        elif len(names) > 1 and cells[-1] in names and sorted(cells) == sorted(names):
            names = cells  # files joined with cat repeat their header
        elif any(names[len(cells) :]) or any(cells[len(names) :]):
            cause = ", so it is cut short or a line break is not quoted"
            if len(cells) > len(names):
                cause = f". A cell that holds {delimiter!r} or a line break needs double quotes around it"
            yield Broken(line, f"the row has {len(cells)} cells but the header has {len(names)}{cause}")
        else:
            yield Record(line, dict(zip(names, cells, strict=False)))


def check_one_column_each(header: Header, request: Request) -> None:
    for field in request.fields:
        if len(matching(field, header.names)) > 1:
            raise Unreadable(f"several columns are called {field!r}. Rename all but one", header.line)


def find_header(top: Sequence[str], request: Request) -> Header | None:
    """Return the first line that names the fields, split by the delimiter that gives it the most columns."""
    if not request.fields:
        return _likely_header(top, request)
    filled = [(number, line) for number, line in enumerate(top, 1) if line.strip(DELIMITERS + " \n")]
    for index, (number, line) in enumerate(filled):
        if not (headers := _as_headers(number, line, request)):
            continue
        # A title may hold the field's name too, so the next line competes if it is all names.
        if index + 1 < len(filled):
            headers += [
                header for header in _as_headers(*filled[index + 1], request) if _all_names(header.names)
            ]
        best = max(headers, key=lambda header: (len(header.names), request.fields[0] in header.names))
        # Full rows above it mean that this is a row of data which happens to hold the field's name.
        widths = [sum(map(bool, _cells(above, best.delimiter))) for _, above in filled[:index]]
        return None if sum(width >= len(best.names) for width in widths) > 2 else best
    return None


def _as_headers(number: int, line: str, request: Request) -> list[Header]:
    """Split a line by each delimiter, and return the results that name the fields."""
    needed = any if request.whole_rows else all
    headers = [Header(number, delimiter, _cells(line, delimiter)) for delimiter in _delimiters(request)]
    return [header for header in headers if needed(matching(field, header.names) for field in request.fields)]


def is_table(start: str, request: Request) -> bool:
    """Whether a file that may well be prose has a row of names over rows just as wide."""
    top = start.split("\n", HEADER_LINES)[:-1]
    heading = fold(" ".join(top[:GUESSED_HEADER_LINES])[:2000])
    if request.fields and not any(fold(field) in heading for field in request.fields):
        return False
    header = find_header([line + "\n" for line in top[: GUESSED_HEADER_LINES + 1]], request)
    if not header or header.line > GUESSED_HEADER_LINES:
        return False
    # Some writers end each row with a delimiter.
    names = header.names if header.names[-1] else header.names[:-1]
    if len(names) < 2 or not _all_names(names):
        return False
    if header.delimiter != "\t" and header.delimiter + " " in top[header.line - 1]:
        return False
    body = (line[:HEADER_CHARS] + "\n" for line in top[header.line :])
    rows = _rows(body, 1, header.delimiter, request.quotes)
    widths = [len(row.value) for row in rows if isinstance(row, Record) and any(map(str.strip, row.value))]
    return len(widths) >= (1 if request.fields else 3) and set(widths) == {len(header.names)}


def _all_names(cells: Sequence[str]) -> bool:
    return all(cells[1:]) and not any(NOT_A_NAME.fullmatch(cell) for cell in cells)


def _delimiters(request: Request) -> str:
    return "\t" + DELIMITERS if request.format == "tsv" else DELIMITERS


def _cells(line: str, delimiter: str) -> list[str]:
    line = line[:HEADER_CHARS].rstrip("\n")
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _likely_header(top: Sequence[str], request: Request) -> Header | None:
    """Guess the header with no name to look for: the first row as wide as most, by the delimiter they agree on."""
    first = _cells(next((line for line in top if line.strip()), ""), NO_DELIMITER)
    if first and fold(first[0]) in USUAL_TEXT_NAMES:
        return find_header(top, replace(request, fields=(first[0],)))
    best, best_score = None, (False, 0, 0)
    for delimiter in _delimiters(request):
        items = _rows((line[:HEADER_CHARS] for line in top), 1, delimiter, request.quotes)
        rows = [row for row in items if isinstance(row, Record) and any(row.value)]
        widths = Counter(len(cells) for _, cells in rows)
        for width, count in widths.items():
            score = (width > 1 and count * 2 >= len(rows), count, width)
            if score > best_score:
                wide = [row for row in rows if len(row.value) == width]
                line, cells = _first_full_row(wide)
                best, best_score = Header(line, delimiter, cells), score
    return best


def _first_full_row(rows: Sequence[Record]) -> Record:
    """Return the first row that has as many cells filled as most. A spreadsheet pads a title to the table's width."""

    def filled(row: Record) -> int:
        return sum(map(bool, row.value))

    usual = max(2, statistics.median_high(map(filled, rows)))
    for row in rows:
        is_a_note = filled(row) == 2 and row.value[0].endswith(":")  # as in "Department:", "Support"
        has_an_index = not row.value[0] and all(row.value[1:])  # which pandas leaves unnamed
        if filled(row) > 1 and filled(row) + has_an_index >= usual and not is_a_note:
            return row
    return rows[0]


def no_header(top: Sequence[str], request: Request) -> str:
    if any(BAD_CHARACTER in line for line in top):
        return UNDECODABLE
    likely = _likely_header(top, request)
    names = likely.names if likely else []
    if holds_private_values(names):
        return NO_HEADER
    missing = [field for field in request.fields if not matching(field, names)] or request.fields
    return (
        f"no header row names the column {quoted_names(missing)}. Columns found: {quoted_names(names)}. "
        "Name the right one in `text`; if these are data, add a header row"
    )


def holds_private_values(cells: Iterable[str]) -> bool:
    """Whether a row has a secret or personal data. It is then no header, and none of its cells should be shown."""
    return any(mask_message(cell) != cell for cell in cells)


def _rows(
    lines: Iterable[str], line: int, delimiter: str, quotes: Quotes, spaced: bool = False, width: int = 0
) -> Iterator[Record | Broken]:
    """Parse lines into lists of cells, and go on after a row whose quoting is broken."""
    source = iter(lines)
    row_lines: list[str] = []  # the lines of the row being parsed
    pushed_back: list[str] = []  # lines to parse again, last first

    def feed() -> Iterator[str]:
        size = 0
        while text := (pushed_back.pop() if pushed_back else next(source, "")):
            size = size + len(text) if row_lines else len(text)
            row_lines.append(text)
            if size > MAX_RECORD_BYTES:
                raise Unreadable(f"{TOO_LARGE}, or a double quote is never closed", line)
            if quotes == "backslash" and "\\" in text:
                text = _unescape(text, delimiter, spaced, inside_cell=len(row_lines) > 1)
            yield text

    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    while True:
        try:
            reader = csv.reader(
                feed(), delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True
            )
            for cells in reader:
                if (
                    delimiter == "\t"
                    and len(row_lines) > 1
                    and _are_whole_rows(row_lines, width or len(cells))
                ):
                    raise csv.Error
                yield Record(line, cells)
                line += len(row_lines)
                row_lines.clear()
            return
        except csv.Error:
            yield Broken(line, _quoting_fault(row_lines[0], quotes))
            # An open quote swallows the rows after it, and they are not broken.
            pushed_back += reversed(row_lines[1:])
            row_lines.clear()
            line += 1


def _quoting_fault(line: str, quotes: Quotes) -> str:
    if BAD_CHARACTER in line:
        return UNDECODABLE
    way_out = "are ordinary characters, set `quotes: false`"
    if quotes is True and '\\"' in line:
        way_out = 'are written \\" inside cells, set `quotes: backslash`'
    return f"a double quote is not closed, or text follows it. If this file's quotes {way_out}"


def _are_whole_rows(lines: Sequence[str], width: int) -> bool:
    """Whether the lines of one TSV row are rows themselves, between two stray quotes of a file that does not quote."""
    first, *rest = (line for line in lines if line.strip())
    if width < 2 or not rest or first.count("\t") < width - 1:
        return False
    # A line that is indented with a tab, as code is, does not look like the row that it follows.
    is_row = [line.count("\t") == width - 1 and (line[0] != "\t" or first[0] == "\t") for line in rest]
    return is_row[-1] and sum(is_row) * 2 >= len(rest)


def _unescape(line: str, delimiter: str, spaced: bool, inside_cell: bool) -> str:
    """Rewrite the escapes of quoted cells as standard CSV. Any other backslash is text, as in a Windows path."""
    if inside_cell:
        return _unescape('"' + line, delimiter, spaced, inside_cell=False)[1:]
    spaces = " *" if spaced else ""
    quoted_cell = rf'(?s)(?:^|(?<={re.escape(delimiter)})){spaces}"(?:[^"\\]+|\\.|"")*+"?'
    return re.sub(quoted_cell, lambda cell: ESCAPE.sub(lambda escape: UNESCAPED[escape[0]], cell[0]), line)
