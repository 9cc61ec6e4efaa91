"""Which reader takes a file, from its name and its first bytes."""

import json
import os
import re
from collections.abc import Iterator
from typing import IO

from lmcore.sources.readers import delimited, tfrecord
from lmcore.sources.readers.archives import COMPRESSED_NAME
from lmcore.sources.readers.fields import MISSING, lookup
from lmcore.sources.readers.records import MAX_RECORD_BYTES, Request, Unreadable
from lmcore.sources.readers.streams import decode, read_chunks, unix_line_ends

HEAD_BYTES = 1 << 16
ONE_JSON_LINE = "json line"  # one record, or one object that holds them all
JSON_FORMATS = ("json", "jsonl", ONE_JSON_LINE)
BINARY_FORMATS = ("parquet", "arrow", "tfrecord")
BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".jl", ".json"), "json"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".arrows"), "arrow"),
    ".csv": "csv",
}
# What no reader takes: (what it is and the way out, suffixes, first bytes).
REFUSED = [
    (
        "a picture",
        ".jpg .jpeg .png .gif .webp .bmp .tif .tiff .heic .avif .ico .svg",
        rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\x00|MM\x00\*",
    ),
    (
        "sound or video",
        ".mp4 .webm .mov .mkv .avi .mp3 .wav .flac .ogg",
        rb"\x00...ftyp|\x1aE\xdf\xa3|OggS\x00",
    ),
    ("a Git LFS pointer; fetch its content with `git lfs pull`", "", rb"version https://git-lfs"),
    ("a PDF; extract its text first", ".pdf", rb"%PDF-"),
    ("a spreadsheet; save it as CSV", ".xlsx .xls .ods .numbers", None),
    ("a word processor's file; save it as plain text", ".docx .doc .odt .rtf .epub .pptx", rb"\{\\rtf1"),
    ("an archive of files; unpack it first", ".zip .tar .tgz .7z .rar", rb"PK\x03\x04|.{257}ustar(  )?\x00"),
    (
        "a database or an array",
        ".sqlite .db .npy .npz .orc .pickle .pkl .pt .safetensors",
        rb"SQLite format 3\x00",
    ),
]
REFUSED_SUFFIXES = {suffix: kind for kind, suffixes, _ in REFUSED for suffix in suffixes.split()}
REFUSED_STARTS = [(kind, re.compile(start, re.DOTALL)) for kind, _, start in REFUSED if start]
ANY_REFUSED_START = re.compile(b"|".join(start.pattern for _, start in REFUSED_STARTS), re.DOTALL)
MEDIAWIKI = re.compile(r"(<\?xml[^>]*>\s*)?<mediawiki\b")
OBJECT_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')


def detect(name: str, stream: IO[bytes], request: Request) -> str:
    """The format of a file, given its decompressed content. Leaves the stream at no particular place."""
    head = stream.read(HEAD_BYTES)
    name = _plain_name(name)
    suffix = os.path.splitext(name)[1]
    format = request.format
    if format == "auto":
        format = _binary_format(name, head) or BY_SUFFIX.get(suffix, "auto")
    kind = REFUSED_SUFFIXES.get(suffix) if format == "auto" else None
    if kind or ANY_REFUSED_START.match(head):
        kind = kind or next(kind for kind, start in REFUSED_STARTS if start.match(head))
        raise Unreadable(f"no reader takes this file, which is {kind}. `exclude` can leave it out")
    if format in BINARY_FORMATS:
        return format

    text = "".join(unix_line_ends(decode([head], request.encoding)))
    _check_encoding(head, text, request.encoding)
    start = text.lstrip()
    if MEDIAWIKI.match(start) and format != "text":
        raise Unreadable(
            "this is a raw MediaWiki XML dump. Extract its articles with "
            "`python -m wikiextractor.WikiExtractor DUMP --json -o FOLDER`, and point `path` at FOLDER"
        )
    if format in ("auto", "wikiextractor") and start.startswith("<doc id="):
        return "wikiextractor"
    if format == "wikiextractor":
        return "jsonl" if start.startswith("{") else format
    if format == "auto":
        format = _by_content(text, suffix, request)
    if format not in ("json", "jsonl"):
        return format
    is_lines = declares_lines(name, request)
    if start.startswith("{") and len(head) == HEAD_BYTES and not start.partition("\n")[2].strip():
        stream.seek(0)
        around = _around_first_line_end(decode(read_chunks(stream), request.encoding))
        if around is None:
            return "jsonl" if is_lines else "json"
        start = "{ " + around
    return _json_form(start, is_lines)


def _plain_name(name: str) -> str:
    return COMPRESSED_NAME.sub("", os.path.basename(name)).lower()


def declares_lines(name: str, request: Request) -> bool:
    """Whether the recipe or the file's name says that each line is a record."""
    return request.format == "jsonl" or _plain_name(name).endswith((".jsonl", ".ndjson", ".jsonlines", ".jl"))


def _around_first_line_end(chunks: Iterator[str]) -> str | None:
    """The end of a long first line and the start of what follows. None if it is too long for a record."""
    around, size = "", 0
    for chunk in chunks:
        size += len(chunk)
        first, line_end, rest = (around + chunk).lstrip().partition("\n")
        around = first[-100:] + line_end + rest.lstrip("\r\n")[:HEAD_BYTES]
        if rest.strip():
            break
        if size > MAX_RECORD_BYTES:
            return None
    return around


def _binary_format(name: str, head: bytes) -> str | None:
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if tfrecord.is_header(head) or re.search(r"\.tfrecords?(-\d+-of-\d+)?$", name):
        return "tfrecord"
    return None


def _check_encoding(head: bytes, text: str, encoding: str) -> None:
    """Refuse the two mistakes that decode without an error, and so would garble the text silently."""
    if text.count("\0") * 10 > len(text) > 3:
        raise Unreadable(
            "it is full of NUL bytes, so it is either not text, or UTF-32, or UTF-16 without a byte-order "
            "mark. For UTF-16, set `encoding` to utf-16le or utf-16be; otherwise save it as UTF-8"
        )
    if not encoding.startswith("utf-") and not head.startswith(b"\xef\xbb\xbf"):
        as_utf8 = head.decode(errors="replace").removesuffix("\ufffd")
        # A few bytes of a two-byte encoding can be valid UTF-8 by chance.
        enough = 1 if encoding.startswith(("windows-", "iso-8859")) else 4
        if "\ufffd" not in as_utf8 and len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) >= enough:
            raise Unreadable(f"it is UTF-8, but `encoding` is {encoding}. Give it a source of its own")


def _by_content(text: str, suffix: str, request: Request) -> str:
    """A file whose name says nothing is plain text, unless it plainly holds the records asked for."""
    if OBJECT_START.match(text.lstrip()):
        if request.records or not suffix[1:].isalpha():
            return "json"
        try:
            first = json.loads(text.lstrip().partition("\n")[0])
        except (ValueError, RecursionError):
            first = None
        if isinstance(first, dict) and (
            not request.fields or any(lookup(first, f) is not MISSING for f in request.fields)
        ):
            return "json"
    # Excel's "Unicode text" is a table named .txt, and Spark's parts have no suffix.
    may_be_table = request.separator is None and suffix in ("", ".txt")
    return "csv" if may_be_table and delimited.is_table(text, request) else "text"


def _json_form(start: str, is_lines: bool) -> str:
    """Names do not tell one record a line from one array: .json.gz is often JSON Lines."""
    first, _, rest = start.partition("\n")
    first, rest = first.rstrip(), rest.lstrip("\n")
    if first.startswith("["):
        one_of_many_lines = first.endswith("]") and rest.startswith("{")
        return "jsonl" if one_of_many_lines else "json"
    if first.startswith("{") and not rest.strip():
        return ONE_JSON_LINE
    if first == "{":
        return "json"
    if is_lines:
        return "jsonl"
    runs_on = first.startswith("{") and (first.endswith(("[", "{", ",", ":")) or rest[:1] in (",", "]", "}"))
    indented = rest[:1] in (" ", "\t", '"') and not first.endswith("}")
    return "json" if runs_on or indented else "jsonl"
