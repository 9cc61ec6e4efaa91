"""The same few texts in every format, and ways to read them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq

from lmcore.sources.listing import list_files
from lmcore.sources.readers import (
    read_records,
    tfrecord,
)
from lmcore.sources.readers.compression import zstd
from lmcore.sources.readers.fields import document_text
from lmcore.sources.readers.records import Broken, Record

from support import prepare, write_recipe

TEXTS = ["007", "NA", "2020-01-01", 'a, b; "c"\td', "two\nlines", "床前明月光\u2028é", " 1e5 "]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": zstd.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


def jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(delimiter=",", header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(row.values() for row in ROWS)]
    )
    return out.getvalue()


def columnar(writer, rows=ROWS):
    out, data = io.BytesIO(), pa.Table.from_pylist(rows)
    with writer(out, data.schema) as file:
        for batch in data.to_batches(2):
            file.write_batch(batch)
    return out.getvalue()


def examples():
    for text in TEXTS:
        example = tfrecord.example_class()()
        example.features.feature.add(key="text").value.bytes_list.value.append(text.encode())
        yield tfrecord.frame(example.SerializeToString())


TEXT_FILES = {
    "a.jsonl": jsonl(),
    "lines.json": jsonl(),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "pretty.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "from_jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "excel.txt": table("\t"),
    "titled.csv": "sep=;\nPoems, 2020;\n\n" + table(";", (" ID ", " Text ")).replace("\n2;", "\n;\n\n2;"),
    "wiki_00": "".join(f'<doc id="1" url="u" title="A "b" & c">\n{text}\n\n</doc>\n' for text in TEXTS),
    "wiki_01": jsonl(),
}
FILES = {name: text.encode() for name, text in TEXT_FILES.items()} | {
    "a.parquet": columnar(pq.ParquetWriter),
    "stream.arrow": columnar(pa.ipc.new_stream),
    "file.arrow": columnar(pa.ipc.new_file),
    "a.tfrecord-00000-of-00008": b"".join(examples()),
}


def items(path, request):
    (file,) = list_files([str(path)]).files
    for item in read_records(file, request):
        if isinstance(item, Record):
            text = document_text(item, request.fields)
            yield text if isinstance(text, Broken) else (item.line, text.decode())
        elif isinstance(item, Broken):
            yield item
        else:
            yield from zip(item.lines.tolist(), item.text.to_pylist(), strict=True)


def prepare_file(folder, name, content, *overrides, **source):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data" / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return prepare(write_recipe(folder, sources={"docs": {"path": "data", **source}}), *overrides)


def chunked(text, size):
    return (text[start : start + size] for start in range(0, len(text), size))
