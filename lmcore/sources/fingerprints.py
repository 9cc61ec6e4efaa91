"""The content hashes of input files, remembered so that an unchanged file is not read."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from lmcore.base.errors import is_decoding_error
from lmcore.base.hashing import digest
from lmcore.base.urls import is_url
from lmcore.sources.files import READ_WHOLE_BYTES, InputFile, one_thread_for_tiny_files
from lmcore.sources.readers import fault, file_format
from lmcore.sources.readers.records import Request, Span
from lmcore.sources.readers.streams import count_lines, read_chunks
from lmcore.storage.cache import JobCache
from lmcore.storage.integrity import CLOCK_TICK_SECONDS
from lmcore.storage.jobs import Job
from lmcore.storage.remote import UNRELIABLE
from lmcore.storage.store import Store, Stored

SPAN_BYTES = 32 << 20
JOB_BYTES, JOB_FILES = 128 << 20, 10_000


class Fingerprint(NamedTuple):
    checksum: str
    # Of a large file that can be read in pieces, each with its checksum.
    spans: tuple[tuple[Span, str], ...] = ()


class FileGroup(NamedTuple):
    files: Sequence[InputFile]
    request: Request | None = None  # how they are read, if they may be read in spans


@dataclass(frozen=True)
class FingerprintJob(Job[list[Fingerprint]]):
    name = "check files"

    group: str
    files: Sequence[InputFile]
    request: Request | None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def label(self) -> str:
        return files_label(self.group.lstrip("\0"), self.files)

    def run(self, store: Store) -> list[Fingerprint]:
        _wait_until_edits_would_show(self.files)
        with one_thread_for_tiny_files(self.files):
            return [_checked_fingerprint(file, self.request) for file in self.files]

    def preview(self, store: Store) -> list[Fingerprint]:
        return self.run(store)


class _Remembered(Stored):
    groups: dict[str, dict[str, tuple[str, Fingerprint]]]  # group: file name: stamp, fingerprint


def fingerprint(
    cache: JobCache, record: str, groups: Mapping[str, FileGroup]
) -> dict[str, dict[str, Fingerprint]]:
    """Return each file's fingerprint, by group and name. Files that are as `record` remembers are not read."""
    remembered = cache.store.load_record(record, _Remembered)
    earlier = remembered.groups if remembered else {}
    current: dict[str, dict[str, tuple[str, Fingerprint]]] = {group: {} for group in groups}
    jobs = []
    for group, (files, request) in groups.items():
        changed = []
        for file in files:
            known = earlier.get(group, {}).get(file.name)
            if known and not file.stamp.endswith(UNRELIABLE) and known[0] == _stamp(file, request):
                current[group][file.name] = known
            else:
                changed.append(file)
        jobs += [FingerprintJob(group, batch, request) for batch in _batches(changed)]
    for job, fingerprints in zip(jobs, cache.run(jobs), strict=True):
        for file, result in zip(job.files, fingerprints, strict=True):
            current[job.group][file.name] = (_stamp(file, job.request), result)
    if current != earlier and not cache.executor.dry_run:
        cache.store.save_record(record, _Remembered.model_construct(groups=current))
    return {group: {name: entry[1] for name, entry in entries.items()} for group, entries in current.items()}


def files_label(source: str, files: Sequence[InputFile]) -> str:
    return f"{source}: {files[0].name}" + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")


def _batches(files: Sequence[InputFile]) -> list[list[InputFile]]:
    batches: list[list[InputFile]] = []
    size = 0
    for file in files:
        if not batches or size + file.size > JOB_BYTES or len(batches[-1]) == JOB_FILES:
            batches.append([])
            size = 0
        batches[-1].append(file)
        size += file.size
    return batches


def _checked_fingerprint(file: InputFile, request: Request | None) -> Fingerprint:
    try:
        return _fingerprint(file, request)
    except PermissionError as error:
        raise fault(file, None, error.strerror or "it cannot be opened") from None
    finally:
        file.check_unchanged()


def _wait_until_edits_would_show(files: Sequence[InputFile]) -> None:
    """Wait out the clock tick of the latest edit, since another edit within it would leave the stamp as it is."""
    ctimes = [int(file.stamp.rpartition(":")[2]) for file in files if not is_url(file.location)]
    if ctimes:
        tick = 2 if max(ctimes) % 10**9 == 0 else CLOCK_TICK_SECONDS  # some file systems count whole seconds
        time.sleep(min(tick, max(0, max(ctimes) / 1e9 + tick - time.time())))


def _fingerprint(file: InputFile, request: Request | None) -> Fingerprint:
    format, compressed = "", False
    if request and file.size > SPAN_BYTES and file.can_seek:
        format, compressed = file_format(file, request)
    if not format and file.size <= READ_WHOLE_BYTES and not is_url(file.location):
        return Fingerprint(xxhash.xxh3_128_hexdigest(file.read()))
    with file.open() as stream:
        if request and format == "jsonl" and not compressed:
            is_utf16 = stream.read(2) in (b"\xff\xfe", b"\xfe\xff")
            stream.seek(0)
            if request.encoding == "utf-8" and not is_utf16:
                spans = tuple(_line_spans(stream))
                return Fingerprint(digest(spans), spans)
        hasher = xxhash.xxh3_128()
        for chunk in read_chunks(stream):
            hasher.update(chunk)
        checksum = hasher.hexdigest()
        groups = _row_group_spans(stream) if format == "parquet" and not compressed else ()
        return Fingerprint(checksum, tuple((span, checksum) for span in groups))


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


def _stamp(file: InputFile, request: Request | None) -> str:
    # Whether a large file can be read in parts depends on how it is read.
    return file.stamp + (digest(asdict(request)) if request and file.size > SPAN_BYTES else "")
