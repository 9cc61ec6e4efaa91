"""Opening input files and handing each to the reader of its format."""

import io
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import IO, Any, NamedTuple, cast

from lmcore.base.errors import InputError
from lmcore.base.machine import available_cores
from lmcore.masking.masker import mask_message
from lmcore.sources.extraction.failures import BAD_PAGE, CAUSES, Damaged, NoText
from lmcore.sources.extraction.pool import Pool, pool_of
from lmcore.sources.files import InputFile
from lmcore.sources.readers.archives import open_archive
from lmcore.sources.readers.compression import decompressed
from lmcore.sources.readers.fields import with_optional_fields
from lmcore.sources.readers.formats import ARCHIVES, JSON_FORMATS, detect
from lmcore.sources.readers.members import Member
from lmcore.sources.readers.records import (
    Absent,
    Broken,
    Dropped,
    Item,
    PassedOver,
    Pending,
    Record,
    Request,
    Span,
    Texts,
    Unreadable,
)
from lmcore.sources.readers.sheets import sheets_of
from lmcore.sources.readers.streams import Content
from lmcore.sources.registry import READERS
from lmcore.storage.watched_file import WatchedFile

# How far reading runs ahead of extraction, so that one slow page leaves no core idle.
AHEAD_PER_PROCESS, AHEAD_BYTES = 32, 64 << 20


class Found(NamedTuple):
    file: InputFile  # which may be a member of an archive
    format: str
    item: Item


def read_files(
    files: Iterable[InputFile],
    request: Request,
    span: Span | None = None,
    absent: dict[str, Absent] | None = None,
    processes: int | None = None,
) -> Generator[Found, None, None]:
    """Yield all that the files hold, in order, and nothing that is Pending. A fault of a whole file is an InputError.

    `absent` gets each file's missing fields. `processes` extract text, by default one for each core.
    """
    pool = pool_of(processes or available_cores())
    absent = {} if absent is None else absent
    return _extracted((found for file in files for found in _read(file, request, span, absent, pool)), pool)


def read_records(file: InputFile, request: Request) -> Iterator[Record | Texts | Broken]:
    """Yield a file's records, for a caller that counts no drops. To it, a scan or a locked file is broken."""
    with closing(read_files([file], request)) as items:
        for origin, _, item in items:
            if isinstance(item, Dropped) and item.reason in CAUSES:
                item = Broken(item.line, CAUSES[item.reason])
            if isinstance(item, Broken) and origin.name != file.name:
                item = Broken(item.line, f"in {origin.name.removeprefix(f'{file.name}/')}, {item.reason}")
            if isinstance(item, Record | Texts | Broken):
                yield item


def _read(
    file: InputFile, request: Request, span: Span | None, absent: dict[str, Absent], pool: Pool
) -> Iterator[Found]:
    if isinstance(file, Member) and file.instead:
        yield Found(file, "", file.instead)
        return
    with open_content(file, request, span) as content:
        if content.not_data:
            yield Found(file, "", PassedOver(content.not_data))
        elif holds_members(file, content):
            with open_members(file, content, request, pool) as members:
                for member in members:
                    yield from _read(member, request, None, absent, pool)
        else:
            if request.records and content.format not in JSON_FORMATS:
                raise Unreadable(
                    f"`records` says where a JSON file keeps its records, but this file's format is {content.format}. "
                    "Remove `records`, or give the file a source of its own"
                )
            items = READERS[content.format].read(content, request)
            if len(request.fields) > 1 and not request.whole_rows:
                items = with_optional_fields(items, request.fields, absent.setdefault(file.name, {}))
            for item in items:
                yield Found(file, content.format, item)


def holds_members(file: InputFile, content: Content) -> bool:
    return content.format in ARCHIVES or (content.format == "excel" and not _is_sheet(file))


def open_members(
    file: InputFile, content: Content, request: Request, pool: Pool
) -> AbstractContextManager[Iterable[Member]]:
    if content.format in ARCHIVES:
        return open_archive(file, content)
    return nullcontext(sheets_of(file, content, request, pool))


def _is_sheet(file: InputFile) -> bool:
    return isinstance(file, Member) and file.is_sheet


class _Waiting(NamedTuple):
    found: Found
    future: Future[Any] | None  # if it is Pending
    size: int  # the most memory that it holds


def _extracted(items: Iterator[Found], pool: Pool) -> Generator[Found, None, None]:
    """Replace each Pending item by its result, while the pool works on those after it."""
    queue: deque[_Waiting] = deque()
    size = 0

    def first_must_go() -> bool:
        is_full = len(queue) > AHEAD_PER_PROCESS * pool.size or size > AHEAD_BYTES
        return is_full or queue[0].future is None or queue[0].future.done()

    try:
        for found in items:
            if isinstance(found.item, Pending):
                queue.append(_Waiting(found, pool.submit(found.item.call), found.item.size))
            elif queue:
                queue.append(
                    _Waiting(found, None, found.file.size if isinstance(found.item, Record | Texts) else 0)
                )
            else:
                yield found
                continue
            size += queue[-1].size
            while queue and first_must_go():
                size -= queue[0].size
                yield _finished(queue.popleft(), pool)
        while queue:
            yield _finished(queue.popleft(), pool)
    finally:
        for waiting in reversed(queue):
            if waiting.future:
                pool.abandon(waiting.future)


def _finished(waiting: _Waiting, pool: Pool) -> Found:
    found, future, _ = waiting
    if not (future and isinstance(found.item, Pending)):
        return found
    line, _, fields = found.item
    text = pool.result(future)
    if isinstance(text, NoText):
        return found._replace(item=Dropped(line, str(text)))
    if isinstance(text, Damaged):
        # Every crawl has broken pages, and nobody can mend them.
        return found._replace(item=Broken(line, str(text)) if fields is None else Dropped(line, BAD_PAGE))
    return found._replace(item=Record(line, text if fields is None else {"text": text, **fields}))


def file_format(file: InputFile, request: Request) -> tuple[str, bool]:
    """Return a file's format, and whether it is compressed."""
    with open_content(file, request) as content:
        return content.format, content.is_compressed


@contextmanager
def open_content(file: InputFile, request: Request, span: Span | None = None) -> Iterator[Content]:
    """Open a file, decompress it and detect its format."""
    with opened(file) as raw:
        if span:  # only uncompressed files have spans, and a span knows its format
            yield Content(raw, file.name, span.format, span=span)
        elif _is_sheet(file):
            yield Content(raw, file.name, "excel")
        else:
            with decompressed(raw, file.name) as stream:
                format, is_one_line, not_data = detect(file, stream, request)
                stream.seek(0)
                yield Content(stream, file.name, format, stream is not raw, is_one_line, not_data=not_data)


@contextmanager
def opened(file: InputFile) -> Iterator[IO[bytes]]:
    """Open a file's bytes. A fault of the file becomes an InputError; an I/O error passes, to be retried."""
    try:
        with file.open() as raw:
            if isinstance(raw, io.BytesIO):  # a small file, read already
                yield raw
                return
            watched = WatchedFile(raw)
            try:
                yield cast(IO[bytes], watched)
            except Exception:
                # Decoders raise OSError for damage too, so only the stream knows whose error this was.
                if watched.error:
                    raise watched.error from None
                raise
    except Unreadable as error:
        raise fault(file, error.line, str(error)) from None
    except (PermissionError, FileNotFoundError) as error:
        if isinstance(error, FileNotFoundError):
            file.check_unchanged()
        raise fault(file, None, error.strerror or "it cannot be opened") from None


def fault(file: InputFile, line: int | None, reason: str) -> InputError:
    """Return the error for a fault in a file, which names the file and the line."""
    where = f"{file.location}, line {line}" if line else file.location
    return InputError(f"{where}: {mask_message(reason)}.")
