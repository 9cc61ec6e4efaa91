"""Working out how a file should be read, from its first records."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import charset_normalizer

from lmcore.documents.files import InputFile
from lmcore.documents.readers import delimited, fault, file_format, read_records
from lmcore.documents.readers.fields import document_text, field_names, fold, lookup
from lmcore.documents.readers.formats import BINARY_FORMATS, HEAD_BYTES
from lmcore.documents.readers.records import UNDECODABLE, Broken, Record, Request, Unreadable
from lmcore.documents.readers.streams import BAD_CHARACTER, decode, decompressed
from lmcore.errors import listing
from lmcore.tokenizer.settings import END_OF_TEXT

SAMPLE_RECORDS, SAMPLE_BYTES = 200, 1 << 20
COMPRESSION_RATIO = 3
# Python's name for each encoding that is worth guessing, and the recipe's.
LIKELY_ENCODINGS = {
    "cp1252": "windows-1252",
    "gb18030": "gb18030",
    "big5": "big5",
    "cp932": "shift_jis",
    "euc_jp": "euc-jp",
    "cp949": "euc-kr",
    "cp1251": "windows-1251",
    "koi8_r": "koi8-r",
    "cp1250": "windows-1250",
    "cp1253": "windows-1253",
    "cp1255": "windows-1255",
    "cp1256": "windows-1256",
    "utf_16_le": "utf-16le",
    "utf_16_be": "utf-16be",
}
NOT_A_COLUMN_NAME = re.compile(r".{60,}|[-+\d.,:/ ]+|.*[.!?。！？]", re.DOTALL)


@dataclass(frozen=True)
class Probe:
    format: str
    encoding: str | None  # None where any would do
    field: str | None  # None for plain text
    separator: str | None
    sample: str
    documents: float  # estimates for the whole file
    text_bytes: float


def head_of(file: InputFile) -> bytes:
    try:
        with file.open() as raw, decompressed(raw, file.name) as stream:
            return stream.read(HEAD_BYTES * 16)
    except Unreadable as error:
        raise fault(file, error.line, str(error)) from None


def guess_encoding(head: bytes) -> str | None:
    """None if the file says its own, or has nothing that any encoding would read differently."""
    if head.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        return None
    two_byte = head.count(0) * 10 > len(head)
    if not two_byte:
        if head.isascii():
            return None
        text = next(decode([head], "utf-8"))
        # A few bad bytes among many good characters are damage, not another encoding.
        if text.count(BAD_CHARACTER) * 10 < len(text) - len(text.encode("ascii", "ignore")):
            return "utf-8"
        head = (
            b"\n".join(
                line
                for line in head.split(b"\n")[: -1 if len(head) > HEAD_BYTES else None]
                if not line.isascii()
            )
            or head
        )
    candidates = [name for name in LIKELY_ENCODINGS if name.startswith("utf_16") == two_byte]
    matches = list(charset_normalizer.from_bytes(head, cp_isolation=candidates, enable_fallback=False))
    best = matches[0].encoding if matches else None
    # Western text fits several encodings about equally well, and the commonest is the best bet.
    western = any("cp1252" in match.could_be_from_charset for match in matches)
    mostly_ascii = sum(byte >= 0x80 for byte in head[:10_000]) * 8 < len(head[:10_000])
    if not two_byte and ((western and best == "cp1250") or (mostly_ascii and (western or not best))):
        best = "cp1252"
    return LIKELY_ENCODINGS.get(best or "", "utf-8")


def probe(file: InputFile) -> Probe:
    """Raises InputError for a file that cannot be read."""
    head = head_of(file)
    request = Request(fields=(), whole_rows=True, encoding="utf-8")
    binary = head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")) or ".tfrecord" in file.name
    encoding = None if binary else guess_encoding(head)
    request = replace(request, encoding=encoding or "utf-8")
    format, compressed = file_format(file, request)
    separator = None
    if format in BINARY_FORMATS:
        encoding = None
    elif format == "text":
        text = "".join(decode([head], request.encoding))
        separator = END_OF_TEXT if END_OF_TEXT in text else None
        format = _table_in_disguise(file, text, request) or format
    request = replace(request, separator=separator, format="auto" if format == "text" else format)

    records, whole = _first_records(file, request)
    field = None if format == "text" else _text_field(file, records, format)
    texts = [document_text(record, [field or ""]) for record in records]
    usable = [text for text in texts if isinstance(text, bytes)]
    if texts and not usable and isinstance(texts[0], Broken):
        raise fault(file, *texts[0])
    size = sum(map(len, usable))
    packed = compressed or format == "parquet"
    scale = (
        1
        if whole
        else max(
            1,
            file.size
            * (COMPRESSION_RATIO if packed else 1)
            / max(1, sum(len(str(r.value)) for r in records)),
        )
    )
    sample = b"\n".join(usable)[:20_000].decode(errors="ignore")
    return Probe(format, encoding, field, separator, sample, len(usable) * scale, size * scale)


def _table_in_disguise(file: InputFile, text: str, request: Request) -> str | None:
    """Excel's "Unicode text" is a table with tabs, named .txt."""
    lines = text.splitlines(keepends=True)[: delimited.HEADER_LINES]
    widths = {line.count("\t") for line in lines[:-1] or lines}
    names = lines[0].strip("\r\n").split("\t") if lines else []
    regular = len(lines) > 2 and len(widths) == 1 and len(names) > 1 and all(names)
    named = regular and not any(NOT_A_COLUMN_NAME.fullmatch(name) for name in names)
    return "tsv" if named and file.name.lower().endswith(".txt") else None


def _first_records(file: InputFile, request: Request) -> tuple[list[Record], bool]:
    records: list[Record] = []
    broken: list[Broken] = []
    size, whole = 0, True
    for item in read_records(file, request):
        if len(records) + len(broken) >= SAMPLE_RECORDS or size > SAMPLE_BYTES:
            whole = False
            break
        if isinstance(item, Record):
            records.append(item)
            size += len(str(item.value))
        elif isinstance(item, Broken):
            broken.append(item)
    if len(broken) > len(records):
        raise fault(file, *broken[0])
    return records, whole


def _text_field(file: InputFile, records: list[Record], format: str) -> str | None:
    """The field with the most text, or `text` if that has a fair part of it."""
    sizes: Counter[str] = Counter()
    names: dict[str, None] = {}
    for record in records:
        for name in field_names(record.value) if isinstance(record.value, dict) else ():
            names[name] = None
            sizes[name] += _text_size(lookup(record.value, name))
    if not names:
        return None
    if any(BAD_CHARACTER in name for name in names):
        raise fault(file, None, UNDECODABLE)
    best, most = sizes.most_common(1)[0]
    if not most:
        raise fault(file, None, f"no field holds text. Fields found: {listing(names)}")
    if any(fold(name) == "text" and size * 5 >= most for name, size in sizes.items()):
        return "text"
    if format in ("csv", "tsv") and NOT_A_COLUMN_NAME.fullmatch(best):
        raise fault(
            file, None, f"its first row looks like data, not a header ({listing(names)}). Add a header row"
        )
    return best.strip()


def _text_size(value: Any) -> int:
    pieces = value if isinstance(value, list) else [value]
    if isinstance(value, bytes) and "\ufffd" in value[:200].decode(errors="replace")[:-1]:
        return 0
    return sum(len(piece) for piece in pieces if isinstance(piece, str | bytes))
