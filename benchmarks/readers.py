"""Reading each format, against tokenizers encoding the same text. Both get one core."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import time
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

from lmcore.sources.listing import list_files
from lmcore.sources.readers import read_records, tfrecord
from lmcore.sources.readers.compression import zstd
from lmcore.sources.readers.fields import document_text
from lmcore.sources.readers.records import Record, Request

from harness import Bench, header, row

COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "": bytes,
    ".gz": lambda data: gzip.compress(data, 1),
    ".zst": zstd.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=1),
}
SEPARATOR = "<|next|>"


def as_files(texts: list[str]) -> Iterator[tuple[str, bytes]]:
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    yield "a.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    yield "a.json", json.dumps(rows, ensure_ascii=False, indent=1).encode()
    table = io.StringIO()
    csv.writer(table).writerows([["id", "text"], *enumerate(texts)])
    yield "a.csv", table.getvalue().encode()
    for name, writer in (("a.parquet", pq.ParquetWriter), ("a.arrow", pa.ipc.new_stream)):
        out, columns = io.BytesIO(), pa.Table.from_pylist(rows)
        with writer(out, columns.schema) as file:
            file.write_table(columns)
        yield name, out.getvalue()
    examples = [tfrecord.example_class()() for _ in texts]
    for example, text in zip(examples, texts, strict=True):
        example.features.feature.add(key="text").value.bytes_list.value.append(text.encode())
    yield "a.tfrecord", b"".join(tfrecord.frame(example.SerializeToString()) for example in examples)
    yield "wiki_00", "".join(f'<doc id="1" url="" title="">\n{text}\n</doc>\n' for text in texts).encode()
    yield "a.txt", SEPARATOR.join(texts).encode()


def main() -> None:
    bench = Bench(__doc__)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = tokenizers.Tokenizer.from_file(str(bench.gpt2() / "tokenizer.json"))
    with (bench.shared / "data/poetry/宋末元初.csv").open(encoding="utf-8-sig", newline="") as table:
        poems = [poem["内容"] for poem in csv.DictReader(table)]
    pages = [
        json.loads(line)["text"]
        for line in (bench.corpus() / "part-000.jsonl").read_bytes().splitlines()[:600]
    ]
    for kind, texts in (("Long documents", pages), ("Short poems", poems)):
        started = time.perf_counter()
        tokenizer.encode_batch_fast(texts)
        encoding = time.perf_counter() - started
        header(f"{kind}: times faster than tokenizers", *(suffix or "plain" for suffix in COMPRESSORS))
        for name, content in as_files(texts):
            ratios = []
            for suffix, compress in COMPRESSORS.items():
                (path := bench.work / (name + suffix)).write_bytes(compress(content))
                (file,) = list_files([str(path)]).files
                count = 0
                started = time.perf_counter()
                for item in read_records(file, Request(separator=SEPARATOR)):
                    if not isinstance(item, Record):
                        count += len(item[1])
                    elif isinstance(document_text(item, ["text"]), bytes):
                        count += 1
                ratios.append(f"{encoding / (time.perf_counter() - started):.0f}")
                assert count == len(texts), (path, count)
                path.unlink()
            row(name, *ratios)


if __name__ == "__main__":
    main()
