"""Working out how a file should be read, from its first records."""

from contextlib import closing, suppress
from dataclasses import dataclass, replace

import charset_normalizer

from lmcore.base.errors import InputError, quoted_names
from lmcore.chat.messages import USUAL_COLUMNS, read_chat
from lmcore.chat.values import Media, RowError
from lmcore.commands.init.columns import NoTextColumn, check_is_text, field_sizes, text_field
from lmcore.commands.init.wrappers import Wrapper
from lmcore.masking.masker import masker_for
from lmcore.masking.settings import PERSONAL_KINDS
from lmcore.retrieval.items import Pair
from lmcore.retrieval.rows import ItemReader, fields_by_role, is_pair, read_pairs
from lmcore.sources.extraction.failures import CAUSES
from lmcore.sources.files import InputFile
from lmcore.sources.kinds import CODE_SUFFIXES, plain_name, suffix_of
from lmcore.sources.readers import delimited, fault, read_files
from lmcore.sources.readers.compression import decompressed
from lmcore.sources.readers.fields import document_text
from lmcore.sources.readers.formats import HEAD_BYTES, guess_reader
from lmcore.sources.readers.members import Member
from lmcore.sources.readers.reading import open_content, opened
from lmcore.sources.readers.records import UNDECODABLE, Broken, Dropped, PassedOver, Record, Request
from lmcore.sources.readers.streams import BAD_CHARACTER, count_non_ascii, decode
from lmcore.tokenizer.settings import END_OF_TEXT

SAMPLE_RECORDS = 200
SAMPLE_BYTES = 1 << 20
COMPRESSION_RATIO = 3
MIN_BYTES_TO_GUESS = 4096  # an encoding
PAGES_TEXT_SHARE = 0.1  # of a crawl's bytes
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
    personal: frozenset[str]  # the kinds of personal data in the text that was read
    no_text: str | None  # why it gives none, as a scan does
    kind: str = "text"  # of source
    has_media: bool = False  # in its pairs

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


def probe_file(file: InputFile, likely_encoding: str | None = None) -> Probe | PassedOver:
    """Work out how to read a file, or raise InputError. `likely_encoding` is that of the files around it."""
    if isinstance(file, Member) and isinstance(file.instead, PassedOver):
        return file.instead
    if isinstance(file, Member) and isinstance(file.instead, Dropped):
        return Probe("text", None, {}, None, None, "", 0, 0, frozenset(), CAUSES[file.instead.reason])
    head = read_head(file)
    reader = guess_reader(plain_name(file.name), head)
    is_a_page = reader is not None and reader.name == "html"
    if is_a_page:
        with suppress(InputError):  # most pages say which encoding they are in
            return _probe(file, head, None)
    encoding = None if reader and reader.is_binary and not is_a_page else guess_encoding(head)
    is_doubtful = encoding and len(head) < MIN_BYTES_TO_GUESS and not _decodes(head, "utf-8")
    if is_doubtful and likely_encoding and _decodes(head, likely_encoding):
        encoding = likely_encoding
    return _probe(file, head, encoding)


def _probe(file: InputFile, head: bytes, encoding: str | None) -> Probe | PassedOver:
    request = Request(fields=(), whole_rows=True, encoding=encoding or "utf-8")
    with open_content(file, request) as content:
        format, is_compressed = content.format, content.is_compressed
    if content.not_data:
        return PassedOver(content.not_data)
    separator = None
    if format == "text" and END_OF_TEXT in "".join(decode([head], request.encoding)):
        # Code and Markdown only speak of the token.
        separator = "" if suffix_of(file.name) in (*CODE_SUFFIXES, ".md", ".rst") else END_OF_TEXT
        request = replace(request, separator=separator or None)
    if format in ("jsonl", "csv", "tsv"):
        request = replace(request, format=format)

    wrapper = Wrapper.of(file, request) if format == "json" else None
    path = wrapper.training_key if wrapper else None
    records, is_whole, no_text = _first_records(file, replace(request, records=path))
    pairs = _pairs_in(records, format)
    kind, samples = "pairs", ["\n".join(item.text for item in pair.items).encode() for pair in pairs]
    if not pairs:
        kind, samples = "chat", _chats_in(records)
    for record in records[:1]:
        cells = map(record.value.get, USUAL_COLUMNS["messages"]) if isinstance(record.value, dict) else ()
        if any(isinstance(cell, str) and cell.startswith("[{'") for cell in cells):
            raise fault(
                file, record.line, "its messages are written as Python, and not JSON. Save it as JSON Lines"
            )
    sizes = {} if samples else _field_sizes(file, records, format)
    field = text_field(sizes)
    if wrapper and not samples:
        path, sampled_others = wrapper.records_for(field)
        if sampled_others:
            records, is_whole, no_text = _first_records(
                file, replace(request, fields=(field or "text",), records=path)
            )
    results = [document_text(record, [field or ""]) for record in records]
    texts = samples or [text for text in results if isinstance(text, bytes)]
    if results and not texts and isinstance(results[0], Broken):
        raise fault(file, *results[0])
    scale = 1.0  # from the sample to the whole file
    if not is_whole:
        size = file.size * COMPRESSION_RATIO if is_compressed or format == "parquet" else file.size
        size = int(size * PAGES_TEXT_SHARE) if format == "warc" and ".wet" not in file.name else size
        scale = max(1, size / max(1, sum(len(str(record.value)) for record in records)))
    sample = b"\n".join(texts)[:20_000].decode(errors="ignore")
    text_bytes = sum(map(len, texts)) * scale
    personal = frozenset(
        mask.kind for mask in masker_for(PERSONAL_KINDS).mask(b"\n".join(texts)[:SAMPLE_BYTES])[1]
    )
    return Probe(
        format,
        encoding,
        sizes,
        separator,
        path,
        sample,
        len(texts) * scale,
        text_bytes,
        personal,
        no_text,
        kind if samples else "text",
        has_media=any(item.media for pair in pairs for item in pair.items),
    )


def _pairs_in(records: list[Record], format: str) -> list[Pair[Media]]:
    """Return the records' pairs, if most of them have a query and a positive under the usual names."""
    rows = [record.value for record in records if is_pair(record.value)]
    reader, pairs = ItemReader(format), []
    for row in rows if len(rows) * 2 >= len(records) else ():
        with suppress(RowError):
            pairs += read_pairs(row, fields_by_role(row, {}), reader)
    return pairs


def _chats_in(records: list[Record]) -> list[bytes]:
    """Return the text of each conversation, if most of the records are conversations."""
    texts = []
    for record in records:
        if isinstance(record.value, dict) and {"text", "question"} <= record.value.keys():
            continue  # a text with a question about it
        with suppress(RowError):
            texts.append(read_chat(record.value, USUAL_COLUMNS).text.encode(errors="replace"))
    return texts if len(texts) * 2 >= len(records) else []


def _decodes(head: bytes, encoding: str) -> bool:
    return BAD_CHARACTER not in "".join(decode([head], encoding))


def _first_records(file: InputFile, request: Request) -> tuple[list[Record], bool, str | None]:
    """Return a sample of records, whether it is the whole file, and why it has none if it is a scan or the like."""
    records: list[Record] = []
    broken: list[Broken] = []
    size = 0
    is_whole, no_text = True, None
    with closing(read_files([file], request)) as found:
        for _, _, item in found:
            if len(records) + len(broken) >= SAMPLE_RECORDS or size > SAMPLE_BYTES:
                is_whole = False
                break
            if isinstance(item, Record):
                records.append(item)
                size += len(str(item.value))
            elif isinstance(item, Broken):
                broken.append(item)
            elif isinstance(item, Dropped):
                no_text = CAUSES.get(item.reason, "it has no main text")
    if len(broken) > len(records):
        raise fault(file, *broken[0])
    return records, is_whole, None if records else no_text


def _field_sizes(file: InputFile, records: list[Record], format: str) -> dict[str, int]:
    rows = [record.value for record in records if isinstance(record.value, dict)]
    if not (sizes := field_sizes(rows)):
        return {}
    if any(BAD_CHARACTER in name for name in sizes):
        raise fault(file, None, UNDECODABLE)
    if delimited.holds_private_values(sizes):
        raise fault(file, None, delimited.NO_HEADER)
    best = max(sizes, key=sizes.__getitem__)
    as_long_as_its_cells = len(best.split()) > 2 and len(best) * len(rows) * 2 > sizes[best] > 0
    if (
        format in ("csv", "tsv", "excel")
        and sizes[best]
        and (delimited.NOT_A_NAME.fullmatch(best) or as_long_as_its_cells)
    ):
        reason = f"its first row looks like data, not a header ({quoted_names(sizes)}). Add a header row"
        raise fault(file, None, reason)
    try:
        if format != "warc":
            check_is_text(rows, sizes, file.name)
    except NoTextColumn as error:
        raise fault(file, None, str(error)) from None
    return sizes
