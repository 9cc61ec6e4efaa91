"""Working out how a file should be read, from its first records."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import charset_normalizer

from lmcore.base.errors import quoted_names
from lmcore.commands.init.wrappers import Wrapper
from lmcore.sources.files import InputFile
from lmcore.sources.readers import delimited, fault, file_format, read_records
from lmcore.sources.readers.archives import decompressed
from lmcore.sources.readers.fields import document_text, field_names, fold, lookup
from lmcore.sources.readers.formats import HEAD_BYTES, guess_reader, plain_name
from lmcore.sources.readers.reading import opened
from lmcore.sources.readers.records import UNDECODABLE, Broken, Record, Request
from lmcore.sources.readers.streams import BAD_CHARACTER, count_non_ascii, decode
from lmcore.tokenizer.settings import END_OF_TEXT

SAMPLE_RECORDS = 200
SAMPLE_BYTES = 1 << 20
COMPRESSION_RATIO = 3
MIN_BYTES_TO_GUESS = 4096  # an encoding
URL = re.compile(r"https?://\S+")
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
    "cp1254": "windows-1254",
    "cp1253": "windows-1253",
    "cp1255": "windows-1255",
    "cp1256": "windows-1256",
    "utf_16_le": "utf-16le",
    "utf_16_be": "utf-16be",
}


@dataclass(frozen=True)
class Probe:
    format: str
    encoding: str | None  # None where any would do
    sizes: dict[str, int]  # of the text in each field; none for plain text
    separator: str | None
    records: str | None  # where the reader would not find them by itself
    sample: str
    documents: float  # estimates for the whole file
    text_bytes: float

    @property
    def field(self) -> str | None:
        return text_field(self.sizes)


def read_head(file: InputFile) -> bytes:
    with opened(file) as raw, decompressed(raw, file.name) as stream:
        return stream.read(SAMPLE_BYTES)


def guess_encoding(head: bytes) -> str | None:
    """Return the likeliest encoding, or None for a file that has a byte-order mark or is plain ASCII."""
    if head.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        return None
    two_byte = head.count(0) * 10 > len(head)
    if not two_byte:
        if head.isascii():
            return None
        text = next(decode([head], "utf-8"))
        # A few bad bytes among many good characters are damage, not another encoding.
        if text.count(BAD_CHARACTER) * 10 < count_non_ascii(text):
            return "utf-8"
        lines = head.split(b"\n")
        if len(head) > HEAD_BYTES:
            lines.pop()  # it may end in the middle of a character
        head = b"\n".join(line for line in lines if not line.isascii()) or head
    candidates = [name for name in LIKELY_ENCODINGS if name.startswith("utf_16") == two_byte]
    matches = list(charset_normalizer.from_bytes(head, cp_isolation=candidates, enable_fallback=False))
    best = matches[0].encoding if matches else None
    # Western text fits several encodings about equally well, and the commonest is the best bet.
    western = any("cp1252" in match.could_be_from_charset for match in matches)
    mostly_ascii = sum(byte >= 0x80 for byte in head[:10_000]) * 8 < len(head[:10_000])
    if not two_byte and ((western and best == "cp1250") or (mostly_ascii and (western or not best))):
        best = "cp1252"
    return LIKELY_ENCODINGS.get(best or "", "utf-8")


def probe_file(file: InputFile, likely_encoding: str | None = None) -> Probe:
    """Work out how to read a file, or raise InputError. `likely_encoding` is that of the files around it."""
    head = read_head(file)
    reader = guess_reader(plain_name(file.name), head)
    encoding = None if reader and reader.is_binary else guess_encoding(head)
    is_doubtful = encoding and len(head) < MIN_BYTES_TO_GUESS and not _decodes(head, "utf-8")
    if is_doubtful and likely_encoding and _decodes(head, likely_encoding):
        encoding = likely_encoding
    request = Request(fields=(), whole_rows=True, encoding=encoding or "utf-8")
    format, is_compressed = file_format(file, request)
    if format == "text" and END_OF_TEXT in "".join(decode([head], request.encoding)):
        request = replace(request, separator=END_OF_TEXT)
    if format not in ("text", "json"):
        request = replace(request, format=format)

    wrapper = Wrapper.of(file, request) if format == "json" else None
    path = wrapper.training_key if wrapper else None
    records, is_whole = _first_records(file, replace(request, records=path))
    sizes = _field_sizes(file, records, format)
    field = text_field(sizes)
    if wrapper:
        path, sampled_others = wrapper.records_for(field)
        if sampled_others:
            records, is_whole = _first_records(
                file, replace(request, fields=(field or "text",), records=path)
            )
    results = [document_text(record, [field or ""]) for record in records]
    texts = [text for text in results if isinstance(text, bytes)]
    if results and not texts and isinstance(results[0], Broken):
        raise fault(file, *results[0])
    scale = 1.0  # from the sample to the whole file
    if not is_whole:
        size = file.size * COMPRESSION_RATIO if is_compressed or format == "parquet" else file.size
        scale = max(1, size / max(1, sum(len(str(record.value)) for record in records)))
    sample = b"\n".join(texts)[:20_000].decode(errors="ignore")
    text_bytes = sum(map(len, texts)) * scale
    return Probe(format, encoding, sizes, request.separator, path, sample, len(texts) * scale, text_bytes)


def _decodes(head: bytes, encoding: str) -> bool:
    return BAD_CHARACTER not in "".join(decode([head], encoding))


def _first_records(file: InputFile, request: Request) -> tuple[list[Record], bool]:
    """Return a sample of records, and whether it is the whole file."""
    records: list[Record] = []
    broken: list[Broken] = []
    size = 0
    is_whole = True
    for item in read_records(file, request):
        if len(records) + len(broken) >= SAMPLE_RECORDS or size > SAMPLE_BYTES:
            is_whole = False
            break
        if isinstance(item, Record):
            records.append(item)
            size += len(str(item.value))
        elif isinstance(item, Broken):
            broken.append(item)
    if len(broken) > len(records):
        raise fault(file, *broken[0])
    return records, is_whole


def text_field(sizes: dict[str, int]) -> str | None:
    """Return the field with the most text, or `text` if that has a fair part of it."""
    if any(fold(name) == "text" and size * 5 >= max(sizes.values()) for name, size in sizes.items()):
        return "text"
    return max(sizes, key=sizes.__getitem__).strip() if sizes else None


def _field_sizes(file: InputFile, records: list[Record], format: str) -> dict[str, int]:
    rows = [record.value for record in records if isinstance(record.value, dict)]
    sizes: Counter[str] = Counter()
    for row in rows:
        sizes.update({name: _text_size(lookup(row, name)) for name in field_names(row)})
    if not sizes:
        return {}
    if any(BAD_CHARACTER in name for name in sizes):
        raise fault(file, None, UNDECODABLE)
    best, best_size = sizes.most_common(1)[0]
    if not best_size:
        raise fault(file, None, f"no field holds text. Fields found: {quoted_names(sizes)}")
    as_long_as_its_cells = len(best.split()) > 2 and len(best) * len(rows) * 2 > best_size
    if format in ("csv", "tsv") and (delimited.NOT_A_NAME.fullmatch(best) or as_long_as_its_cells):
        reason = f"its first row looks like data, not a header ({quoted_names(sizes)}). Add a header row"
        raise fault(file, None, reason)
    return dict(sizes)


def _text_size(value: Any) -> int:
    """Count the characters of text in a field. Binary data is not text, and a URL counts as one."""
    if isinstance(value, bytes) and "\ufffd" in value[:200].decode(errors="replace")[:-1]:
        return 0
    pieces = value if isinstance(value, list) else [value]
    texts = [piece for piece in pieces if isinstance(piece, str | bytes)]
    return sum(1 if isinstance(text, str) and URL.fullmatch(text) else len(text) for text in texts)
