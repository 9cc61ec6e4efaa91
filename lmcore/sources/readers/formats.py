"""Detecting a file's format from its name and its first bytes."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from lmcore.sources.files import InputFile
from lmcore.sources.kinds import (
    BINARY,
    NOT_TEXT,
    PROSE_SUFFIXES,
    TAR_SUFFIXES,
    ZIP_SUFFIXES,
    plain_name,
    suffix_of,
)
from lmcore.sources.readers import not_data
from lmcore.sources.readers.delimited import is_table
from lmcore.sources.readers.fields import fields_present
from lmcore.sources.readers.records import MAX_RECORD_BYTES, Request, Unreadable
from lmcore.sources.readers.streams import count_non_ascii, decode, read_chunks, unix_line_ends
from lmcore.sources.readers.tfrecord import is_tfrecord
from lmcore.sources.registry import READERS, Reader, reader_for_suffix

HEAD_BYTES = 1 << 16
JSON_FORMATS = ("json", "jsonl")
ARCHIVES = ("zip", "tar")
PAGE_START = re.compile(
    r"(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype html|html)\b", re.IGNORECASE | re.DOTALL
)
MEDIAWIKI = re.compile(r"(<\?xml[^>]*>\s*)?<mediawiki\b")
OBJECT_START = re.compile(r'(\[\s*)?\{\s*"[^"\n]*"\s*:')


class Detected(NamedTuple):
    format: str
    is_one_line: bool = False  # known for JSON only
    not_data: str | None = None  # why the file is passed over, if it is


def detect(file: InputFile, stream: IO[bytes], request: Request) -> Detected:
    """Return the format of a decompressed file. Moves the stream."""
    head = stream.read(HEAD_BYTES)
    name = plain_name(file.name)
    suffix = os.path.splitext(name)[1]
    if archive := _archive_format(file, suffix, head):
        return Detected(archive)
    reader = _reader_for(name, head, request)
    if kind := _kind_if_not_text(file, suffix, head, reader, request):
        return Detected("", not_data=kind)
    if reader and reader.is_binary:
        return Detected(reader.name)

    format = reader.name if reader else "auto"
    text = "".join(unix_line_ends(decode([head], request.encoding)))
    if not file.is_named and (kind := not_data.kind_of_text(text, suffix)):
        return Detected("", not_data=kind)
    _check_encoding(head, text, request.encoding)
    start = text.lstrip()
    if MEDIAWIKI.match(start) and format != "text":
        raise Unreadable(
            "this is a raw MediaWiki XML dump. Extract its articles with "
            "`python -m wikiextractor.WikiExtractor DUMP --json -o FOLDER`, and point `path` at FOLDER"
        )
    if format == "wikiextractor" and start.startswith("{"):
        return Detected("jsonl")
    if format == "auto":
        format = _format_of_text(text, suffix, request)
    if format not in JSON_FORMATS:
        return Detected(format)

    expects_lines = declares_lines(name, request)
    if start.startswith("{") and not start.partition("\n")[2].strip():
        if len(head) < HEAD_BYTES:
            return Detected("json", True)
        stream.seek(0)
        boundary = _around_first_line_end(decode(read_chunks(stream), request.encoding))
        if boundary is None:
            return Detected("jsonl" if expects_lines else "json")
        if not boundary.partition("\n")[2].strip():
            return Detected("json", True)
        start = "{ " + boundary
    return Detected(_json_or_lines(start, expects_lines))


def _archive_format(file: InputFile, suffix: str, head: bytes) -> str | None:
    is_a_download = file.is_named and not suffix_of(file.name)
    if suffix in ZIP_SUFFIXES or (is_a_download and head.startswith(b"PK\x03\x04")):
        return "zip"
    return "tar" if suffix in TAR_SUFFIXES or (is_a_download and not_data.TAR_START.match(head)) else None


def _reader_for(name: str, head: bytes, request: Request) -> Reader | None:
    guessed = guess_reader(name, head)
    if request.format == "auto":
        if name.endswith(".jl") and not re.match(
            rb'\W*\{\s*"|\xff\xfe|\xfe\xff', head
        ):  # Julia, not JSON Lines
            return None
        # Many programs that "export to Excel" write a table of text.
        is_text = guessed and guessed.name == "excel" and head and not guessed.recognizes(head)
        return READERS["tsv"] if is_text and b"\t" in head and b"<" not in head[:100] else guessed
    # `format: text` is for markup and notebooks. A PDF beside them can be read in only one way.
    is_document = guessed and (guessed.is_loose or guessed.name == "excel") and guessed.recognizes(head)
    return guessed if is_document else READERS[request.format]


def guess_reader(name: str, head: bytes) -> Reader | None:
    """Return the reader that a file's first bytes point to, or else the one that its `plain_name` does."""
    by_suffix = reader_for_suffix(os.path.splitext(name)[1])
    if by_suffix and by_suffix.recognizes(head):  # formats may share their first bytes, as zip and DOCX do
        return by_suffix
    refused = not_data.ANY_START.match(head)
    for reader in READERS.values():
        match = reader.magic.match(head) if reader.magic else None
        if match and not (refused and refused.end() >= match.end()):  # so any zip is not taken for a DOCX
            return reader
    # TFRecord starts with a checksum, which no pattern can match.
    return READERS["tfrecord"] if is_tfrecord(name, head) else by_suffix


def _kind_if_not_text(
    file: InputFile, suffix: str, head: bytes, reader: Reader | None, request: Request
) -> str | None:
    """Return what a file is that no reader takes. That is an error if its name or `path` says that it is data."""
    if reader and reader.recognizes(head):
        return None
    if head.startswith(b"version https://git-lfs"):
        raise Unreadable(
            "no reader takes this file, which is a Git LFS pointer; fetch its content with `git lfs pull`"
        )
    is_called_text = suffix in PROSE_SUFFIXES or reader_for_suffix(suffix) is not None
    kind = not_data.kind_by_start(head) or (None if reader else NOT_TEXT.get(suffix))
    if not (kind or is_called_text or (reader and reader.is_binary) or request.encoding.startswith("utf-16")):
        kind = BINARY if not_data.is_binary(head) else None
    if kind and (file.is_named or is_called_text):
        raise Unreadable(f"no reader takes this file, which is {kind}. `exclude` can leave it out")
    return kind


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
    if not suffix[1:].isalpha() and PAGE_START.match(start):  # as most addresses on the web have no suffix
        return "html"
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
