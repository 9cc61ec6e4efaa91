"""Detecting a file's format from its name and its first bytes."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from lmcore.sources.readers.archives import COMPRESSED_NAME
from lmcore.sources.readers.delimited import is_table
from lmcore.sources.readers.fields import fields_present
from lmcore.sources.readers.records import MAX_RECORD_BYTES, Request, Unreadable
from lmcore.sources.readers.streams import count_non_ascii, decode, read_chunks, unix_line_ends
from lmcore.sources.readers.tfrecord import is_tfrecord
from lmcore.sources.registry import READERS, Reader, reader_for_suffix

HEAD_BYTES = 1 << 16
JSON_FORMATS = ("json", "jsonl")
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


def detect(name: str, stream: IO[bytes], request: Request) -> tuple[str, bool]:
    """Return the format of a decompressed file, and whether it is JSON on a single line. Moves the stream."""
    head = stream.read(HEAD_BYTES)
    name = plain_name(name)
    suffix = os.path.splitext(name)[1]
    reader = guess_reader(name, head) if request.format == "auto" else READERS[request.format]
    _check_not_refused(suffix, head, reader)
    if reader and reader.is_binary:
        return reader.name, False

    format = reader.name if reader else "auto"
    text = "".join(unix_line_ends(decode([head], request.encoding)))
    _check_encoding(head, text, request.encoding)
    start = text.lstrip()
    if MEDIAWIKI.match(start) and format != "text":
        raise Unreadable(
            "this is a raw MediaWiki XML dump. Extract its articles with "
            "`python -m wikiextractor.WikiExtractor DUMP --json -o FOLDER`, and point `path` at FOLDER"
        )
    if format == "wikiextractor" and start.startswith("{"):
        return "jsonl", False
    if format == "auto":
        format = _format_of_text(text, suffix, request)
    if format not in JSON_FORMATS:
        return format, False

    expects_lines = declares_lines(name, request)
    if start.startswith("{") and not start.partition("\n")[2].strip():
        if len(head) < HEAD_BYTES:
            return "json", True
        stream.seek(0)
        boundary = _around_first_line_end(decode(read_chunks(stream), request.encoding))
        if boundary is None:
            return ("jsonl" if expects_lines else "json"), False
        if not boundary.partition("\n")[2].strip():
            return "json", True
        start = "{ " + boundary
    return _json_or_lines(start, expects_lines), False


def guess_reader(name: str, head: bytes) -> Reader | None:
    """Return the reader that a file's first bytes point to, or else the one that its `plain_name` does."""
    by_suffix = reader_for_suffix(os.path.splitext(name)[1])
    if by_suffix and by_suffix.recognizes(head):  # formats may share their first bytes, as zip and DOCX do
        return by_suffix
    refused = ANY_REFUSED_START.match(head)
    for reader in READERS.values():
        match = reader.magic.match(head) if reader.magic else None
        if match and not (refused and refused.end() >= match.end()):  # so any zip is not taken for a DOCX
            return reader
    # TFRecord starts with a checksum, which no pattern can match.
    return READERS["tfrecord"] if is_tfrecord(name, head) else by_suffix


def _check_not_refused(suffix: str, head: bytes, reader: Reader | None) -> None:
    if reader and reader.recognizes(head):
        return
    kind = None if reader else REFUSED_SUFFIXES.get(suffix)
    if not kind and ANY_REFUSED_START.match(head):
        kind = next(kind for kind, start in REFUSED_STARTS if start.match(head))
    if kind:
        raise Unreadable(f"no reader takes this file, which is {kind}. `exclude` can leave it out")


def plain_name(name: str) -> str:
    """Return a file's base name in lower case, without a suffix such as .gz."""
    return COMPRESSED_NAME.sub("", os.path.basename(name)).lower()


def declares_lines(name: str, request: Request) -> bool:
    """Whether the recipe or the file's name says that each line is a record."""
    return request.format == "jsonl" or plain_name(name).endswith(READERS["jsonl"].suffixes)


def _around_first_line_end(chunks: Iterator[str]) -> str | None:
    """Return the end of a long first line and the start of what follows, or None if it is too long for a record."""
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
        min_non_ascii = 1 if encoding.startswith(("windows-", "iso-8859")) else 4
        if "\ufffd" not in as_utf8 and count_non_ascii(as_utf8) >= min_non_ascii:
            raise Unreadable(f"it is UTF-8, but `encoding` is {encoding}. Give it a source of its own")


def _format_of_text(text: str, suffix: str, request: Request) -> str:
    """Return the format of a file whose name says nothing: text, unless it plainly holds the records asked for."""
    start = text.lstrip()
    if start.startswith("<doc id="):
        return "wikiextractor"
    if OBJECT_START.match(start):
        if request.records or not suffix[1:].isalpha():
            return "json"
        with suppress(ValueError, RecursionError):
            first = json.loads(start.partition("\n")[0])
            if isinstance(first, dict) and (not request.fields or fields_present(first, request.fields)):
                return "json"
    # Excel's "Unicode text" is a table named .txt, and Spark's parts have no suffix.
    may_be_table = request.separator is None and suffix in ("", ".txt")
    return "csv" if may_be_table and is_table(text, request) else "text"


def _json_or_lines(start: str, expects_lines: bool) -> str:
    """Tell JSON from JSON Lines by the first two lines. Names cannot: .json.gz is often JSON Lines."""
    first, _, rest = start.partition("\n")
    first, rest = first.rstrip(), rest.lstrip("\n")
    if first.startswith("["):
        return "jsonl" if first.endswith("]") and rest.startswith("{") else "json"
    if first == "{":
        return "json"
    if expects_lines:
        return "jsonl"
    runs_on = first.startswith("{") and (first.endswith(("[", "{", ",", ":")) or rest[:1] in (",", "]", "}"))
    indented = rest[:1] in (" ", "\t", '"') and not first.endswith("}")
    return "json" if runs_on or indented else "jsonl"
