"""JSON Lines. Arrow parses the blocks that are plainly regular; any other goes line by line."""

import io
import json
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.json

from lmcore.base.arrays import as_array
from lmcore.sources.readers.nesting import not_an_object, unnest
from lmcore.sources.readers.records import UNDECODABLE, Broken, Item, Record, Request, Texts
from lmcore.sources.readers.streams import Content, line_blocks, read_chunks, recode

# For a smaller block, setting up Arrow's parser costs more than it saves. A larger one needs too much memory.
ARROW_BLOCK_BYTES = range(64 << 10, 32 << 20)
# int() refuses very long numbers, which must not break a record from a field that nobody reads.
DECODER = json.JSONDecoder(strict=False, parse_int=lambda text: int(text) if len(text) < 99 else float(text))


def read(content: Content, request: Request) -> Iterator[Item]:
    if span := content.span:
        content.stream.seek(span.start)
        chunks = read_chunks(content.stream, span.end - span.start)
    else:
        chunks = read_chunks(content.stream)
    items = _parse(recode(chunks, request.encoding), request, span.first_line if span else 1)
    return unnest(items, request, whole_file=span is None)


def _parse(utf8: Iterable[bytes], request: Request, first_line: int) -> Iterator[Item]:
    for block in line_blocks(utf8, first_line):
        if isinstance(block, Broken):
            yield block
            continue
        line, data = block
        text = None
        if request.wants_one_field and len(data) in ARROW_BLOCK_BYTES:
            text = parse_block(data, request.fields[0])
        if text is None:
            yield from _parse_lines(data, line)
        else:
            yield Texts(np.arange(line, line + len(text)), text)


def parse_block(data: bytes, field: str) -> pa.LargeStringArray | None:
    """Return the field of every line, or None unless each line is one object that has it as a string."""
    if "." in field:
        return None
    raw = np.frombuffer(data, np.uint8)
    line_starts = np.flatnonzero(raw[:-1] == ord("\n")) + 1
    if raw[0] != ord("{") or (raw[line_starts] != ord("{")).any():
        return None
    line_ends = line_starts - 2 - (raw[line_starts - 2] == ord("\r"))
    if (raw[line_ends] != ord("}")).any():  # or else one object could run on into the next line
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            # Without a schema, Arrow turns 2020-01-01 into a timestamp and trips over other fields' types.
            pyarrow.json.ParseOptions(
                explicit_schema=pa.schema([(field, pa.large_string())]), unexpected_field_behavior="ignore"
            ),
        )
        text = as_array(table[field])
        text.validate(full=True)  # an escape can spell half of a surrogate pair
    except pa.ArrowInvalid:
        return None
    return text if len(text) == len(line_starts) + 1 and not text.null_count else None


def _parse_lines(data: bytes, first_line: int) -> Iterator[Record | Broken]:
    for line, raw in enumerate(io.BytesIO(data), first_line):
        try:
            text = raw.decode().lstrip("\ufeff").strip()  # files joined with cat keep their marks
            if not text.strip("\x1a"):
                continue
            value = DECODER.decode(text)
        except UnicodeDecodeError:
            yield Broken(line, UNDECODABLE)
        except json.JSONDecodeError as error:
            problem = error.msg.removesuffix(" at")
            yield Broken(line, f"it is not valid JSON ({problem} at column {error.colno})")
        except RecursionError:
            yield Broken(line, "the JSON is nested too deeply")
        else:
            yield Record(line, value) if isinstance(value, dict) else Broken(line, not_an_object(value))
