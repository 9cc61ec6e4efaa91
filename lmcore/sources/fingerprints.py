"""The content hashes of input files, remembered so that an unchanged file is not read."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from lmcore.base.errors import is_decoding_error
from lmcore.base.hashing import digest
from lmcore.sources.files import READ_WHOLE_BYTES, InputFile, one_thread_for_tiny_files
from lmcore.sources.readers import fault, file_format
from lmcore.sources.readers.records import Request, Span
from lmcore.sources.readers.streams import count_lines, read_chunks
from lmcore.storage.integrity import CLOCK_TICK_SECONDS
from lmcore.storage.remote import UNRELIABLE
from lmcore.storage.store import Store, Stored

REMEMBERED = "cache/fingerprints.json"
SPAN_BYTES = 32 << 20
JOB_BYTES, JOB_FILES = 128 << 20, 10_000

# A file's checksum, and for one that can be read in parts, each part with its own.
Fingerprint = tuple[str, tuple[tuple[Span, str], ...]]


@dataclass(frozen=True)
class FingerprintJob:
    source: str
    files: Sequence[InputFile]
    request: Request | None  # None for files that are never read in parts

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def label(self) -> str:
        return name_files(self.source, self.files)


def name_files(source: str, files: Sequence[InputFile]) -> str:
    return f"{source}: {files[0].name}" + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")


def fingerprint_files(job: FingerprintJob) -> list[Fingerprint]:
    _wait_until_edits_would_show(job.files)
    with one_thread_for_tiny_files(job.files):
        return [_checked_fingerprint(file, job.request) for file in job.files]


def _checked_fingerprint(file: InputFile, request: Request | None) -> Fingerprint:
    try:
        return _fingerprint(file, request)
    except PermissionError as error:
        raise fault(file, None, error.strerror or "it cannot be opened") from None
    finally:
        file.check_unchanged()


def _wait_until_edits_would_show(files: Sequence[InputFile]) -> None:
    """An edit in the same clock tick as the last one leaves the stamp as it is, so let that tick pass."""
    ctimes = [int(file.stamp.rpartition(":")[2]) for file in files if "://" not in file.location]
    if ctimes:
        tick = 2 if max(ctimes) % 10**9 == 0 else CLOCK_TICK_SECONDS  # some file systems count whole seconds
        time.sleep(min(tick, max(0, max(ctimes) / 1e9 + tick - time.time())))


def _fingerprint(file: InputFile, request: Request | None) -> Fingerprint:
    format, compressed = "", False
    if request and file.size > SPAN_BYTES and file.can_seek:
        format, compressed = file_format(file, request)
    if not format and file.size <= READ_WHOLE_BYTES and "://" not in file.location:
        return xxhash.xxh3_128_hexdigest(file.read()), ()
    with file.open() as stream:
        if request and format == "jsonl" and not compressed:
            two_byte = stream.read(2) in (b"\xff\xfe", b"\xfe\xff")
            stream.seek(0)
            if request.encoding == "utf-8" and not two_byte:
                spans = tuple(_line_spans(stream))
                return digest(spans), spans
        hasher = xxhash.xxh3_128()
        for chunk in read_chunks(stream):
            hasher.update(chunk)
        checksum = hasher.hexdigest()
        groups = _row_group_spans(stream) if format == "parquet" and not compressed else ()
        return checksum, tuple((span, checksum) for span in groups)


def _line_spans(stream: IO[bytes]) -> Iterator[tuple[Span, str]]:
    """Cut at the first line end after every SPAN_BYTES. Appending then changes only the last span."""
    hasher = xxhash.xxh3_128()
    start = position = 0
    first_line = line = 1
    for chunk in read_chunks(stream):
        while chunk:
            cut = chunk.find(b"\n", max(0, start + SPAN_BYTES - position)) + 1
            taken, chunk = (chunk[:cut], chunk[cut:]) if cut else (chunk, b"")
            hasher.update(taken)
            position += len(taken)
            line += count_lines(taken)
            if cut:
                yield Span("jsonl", start, position, first_line), hasher.hexdigest()
                hasher, start, first_line = xxhash.xxh3_128(), position, line
    if position > start:
        yield Span("jsonl", start, position, first_line), hasher.hexdigest()


def _row_group_spans(stream: IO[bytes]) -> Iterator[Span]:
    try:
        metadata = pq.read_metadata(stream)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and not is_decoding_error(error):
            raise
        return  # the reader will say what is wrong with it
    start = size = 0
    first_row = row = 1
    for index in range(metadata.num_row_groups):
        size += metadata.row_group(index).total_byte_size
        row += metadata.row_group(index).num_rows
        if size >= SPAN_BYTES or index == metadata.num_row_groups - 1:
            yield Span("parquet", start, index + 1, first_row)
            start, size, first_row = index + 1, 0, row


class _Remembered(Stored):
    sources: dict[str, dict[str, tuple[str, Fingerprint]]]  # source: file name: stamp, fingerprint


class Fingerprints:
    """The fingerprints of one build's files."""

    def __init__(self, store: Store) -> None:
        self.store = store
        remembered = store.load_record(REMEMBERED, _Remembered)
        self._earlier = remembered.sources if remembered else {}
        self._current: dict[str, dict[str, tuple[str, Fingerprint]]] = {}

    def jobs(self, source: str, files: Sequence[InputFile], request: Request | None) -> list[FingerprintJob]:
        """The work that remains before `of` knows all of `files`."""
        earlier, current = self._earlier.get(source, {}), self._current.setdefault(source, {})
        batches: list[list[InputFile]] = []
        size = 0
        for file in files:
            known = earlier.get(file.name)
            if known and not file.stamp.endswith(UNRELIABLE) and known[0] == _stamp(file, request):
                current[file.name] = known
                continue
            if not batches or size + file.size > JOB_BYTES or len(batches[-1]) == JOB_FILES:
                batches.append([])
                size = 0
            batches[-1].append(file)
            size += file.size
        return [FingerprintJob(source, batch, request) for batch in batches]

    def add(self, job: FingerprintJob, found: Sequence[Fingerprint]) -> None:
        for file, fingerprint in zip(job.files, found, strict=True):
            self._current[job.source][file.name] = (_stamp(file, job.request), fingerprint)

    def of(self, source: str, file: InputFile) -> Fingerprint:
        return self._current[source][file.name][1]

    def save(self) -> None:
        if self._current != self._earlier:
            self.store.save_record(REMEMBERED, _Remembered.model_construct(sources=self._current))


def _stamp(file: InputFile, request: Request | None) -> str:
    # Whether a large file can be read in parts depends on how it is read.
    return file.stamp + (digest(asdict(request)) if request and file.size > SPAN_BYTES else "")
