"""Many small JSON Lines files parsed as one block, since setting a reader up costs more than reading one."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lmcore.base import stopping
from lmcore.base.arrays import offsets_of
from lmcore.sources.files import InputFile, one_thread_for_tiny_files
from lmcore.sources.readers.json_lines import parse_block
from lmcore.sources.readers.nesting import RECORDS_NAMES
from lmcore.sources.readers.records import Request, Texts
from lmcore.sources.readers.streams import count_lines

SUFFIXES = (".jsonl", ".ndjson", ".json")
LIST_OF_OBJECTS = re.compile(rb"\[\s*\{")
RECORDS_KEY = re.compile(rf'"({"|".join(RECORDS_NAMES)})"\s*:\s*\['.encode(), re.IGNORECASE)


def read(files: Sequence[InputFile], request: Request) -> tuple[pa.Array, Texts] | None:
    """Return each document's file name, and the documents. None means that each file must be read alone."""
    if request.format not in ("auto", "jsonl", "json") or request.encoding != "utf-8":
        return None
    if (
        not request.wants_one_field
        or len(files) < 2
        or not all(file.name.endswith(SUFFIXES) for file in files)
    ):
        return None
    contents = []
    with one_thread_for_tiny_files(files):
        for file in files:
            stopping.check()
            try:
                content = file.read()
            except (PermissionError, FileNotFoundError):
                return None
            if not content.startswith(b'{"'):
                return None
            file.check_unchanged()
            contents.append(content if content.endswith(b"\n") else content + b"\n")
    block = b"".join(contents)
    if (text := parse_block(block, request.fields[0])) is None:
        return None
    one_line_each = len(text) == len(files)
    counts = np.ones(len(files), int) if one_line_each else np.array(list(map(count_lines, contents)))
    # A file of one object may hold its records in a list, beside a field of the same name.
    if 1 in counts and LIST_OF_OBJECTS.search(block) and RECORDS_KEY.search(block):
        return None
    lines = np.arange(1, len(text) + 1) - np.repeat(offsets_of(counts)[:-1], counts)
    names = pa.array([file.name for file in files], pa.string())
    return names.take(np.repeat(np.arange(len(files)), counts)), Texts(lines, text)
