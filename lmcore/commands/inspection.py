"""What `lmcore inspect` shows of a dataset, or of a recipe that has none yet."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

from pydantic import Field

from lmcore.base.errors import InputError, quoted_names, unknown_name
from lmcore.chat.messages import read_chat
from lmcore.chat.values import RowError
from lmcore.commands.contact_sheet import contact_sheet
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.dropped import DroppedExample, Excerpt, drop_reasons, dropped_examples
from lmcore.dataset.marked import MarkedSample, marked_samples
from lmcore.dataset.pairs import PairReader
from lmcore.dataset.samples import SampleReader, StoredSample
from lmcore.dataset.summary import DatasetSummary, summarize
from lmcore.dataset.windows import WindowStream
from lmcore.documents.loading import is_loose
from lmcore.masking.masker import masker_for
from lmcore.preparation.listing import list_input, list_sources
from lmcore.preparation.pair_tables import NOT_A_TABLE
from lmcore.recipe import Recipe
from lmcore.report.preview import take_in_turn
from lmcore.retrieval.items import describe
from lmcore.retrieval.rows import ItemReader, fields_by_role, read_pairs
from lmcore.sources.files import Listing
from lmcore.sources.readers import fault, read_files
from lmcore.sources.readers.fields import document_text
from lmcore.sources.readers.records import Broken, Record, Request, Texts
from lmcore.sources.settings import Split
from lmcore.storage.store import Stored
from lmcore.tokenizer.tokenizer import Tokenizer
from lmcore.vision.layout import PADS
from lmcore.vision.locating import sort_files
from lmcore.vision.rows import Row, Table, caption_request, loose_rows
from lmcore.vision.settings import VISION

MAX_IDS_PER_CHAR = 4


@dataclass(frozen=True)
class Amounts:
    documents: int = 5
    chars: int = 200
    windows: int = 3
    ids: int = 20
    window_chars: int = 80
    seq_length: int = 256


class Document(Excerpt):
    tokens: int = Field(0, exclude_if=lambda count: not count)  # unknown before there is a dataset


class Sample(Document):
    answer: str
    media: list[dict[str, object]]  # the shape of each picture and clip


class Tokens(Stored):
    ids: list[int]
    text: str


class SourceFiles(Stored):
    files: int
    bytes: int
    passed_over: list[str]


class InspectedDataset(DatasetSummary):
    end_of_text_token: str | None


class Inspection(Stored):
    dataset: InspectedDataset | None = None
    # If there is no dataset.
    sources: dict[str, SourceFiles] = Field({}, exclude_if=lambda sources: not sources)
    documents: list[Document]
    windows: list[dict[Literal["input", "target"], Tokens]] = Field(default_factory=list)
    chats: list[MarkedSample] = Field([], exclude_if=lambda chats: not chats)
    samples: list[Sample] = Field(default_factory=list)
    contact_sheet: str | None = None


class DroppedInspection(Stored):
    dropped: dict[str, int]
    examples: list[DroppedExample]


def inspect_dataset(
    dataset: Dataset, amounts: Amounts, split: Split | None = None, source: str | None = None
) -> Inspection:
    decode, begin = dataset.tokenizer.decode, len(dataset.tokenizer.begin_ids)
    only_samples = source == VISION and dataset.manifest.vision is not None
    sources = [source] if source else list(dataset.manifest.sources)
    documents = []
    for row in take_in_turn(
        [dataset.rows(split, name) for name in sources if not only_samples], amounts.documents
    ):
        ids = row.pop("input_ids")
        start = ids[begin:-1][: (amounts.chars + 1) * MAX_IDS_PER_CHAR]
        documents.append(Document(**row, tokens=len(ids), text=decode(start, False)[: amounts.chars]))

    if dataset.manifest.pairs:
        documents = take_in_turn(
            [_pairs(dataset, name, split, amounts.chars) for name in sources], amounts.documents
        )

    chat_sources = [name for name in dataset.manifest.chat_sources if name in sources]
    chats = take_in_turn(
        [marked_samples(dataset, name, amounts.documents, split) for name in chat_sources], amounts.documents
    )

    windows: list[dict[Literal["input", "target"], Tokens]] = []
    split = split or ("train" if dataset.manifest.token_count("train") else "validation")
    if amounts.windows and not only_samples and (files := dataset.token_files(split, source)):
        for ids in (
            WindowStream(dataset.store, files, amounts.seq_length, seed=0).take(0, amounts.windows).ids
        ):
            inputs, targets = (
                Tokens(ids=side[: amounts.ids].tolist(), text=decode(side, False)[: amounts.window_chars])
                for side in (ids[:-1], ids[1:])
            )
            windows.append({"input": inputs, "target": targets})
    summary = InspectedDataset(
        **dict(summarize(dataset.manifest)), end_of_text_token=dataset.tokenizer.end_of_text_token
    )
    return Inspection(dataset=summary, documents=documents, windows=windows, chats=chats)


def _pairs(dataset: Dataset, source: str, split: Split | None, chars: int) -> Iterator[Document]:
    reader = PairReader(dataset.store, dataset.manifest, split, None, source)
    for stored in map(reader.pair, range(len(reader))):
        text = _as_lines([describe(item)[:chars] for item in stored.pair.items])
        yield Document(source=source, path=stored.path, line=stored.line, tokens=stored.tokens, text=text)


def _as_lines(pair: Sequence[str]) -> str:
    roles = ["query", "positive", *["negative"] * (len(pair) - 2)]
    return "\n".join(f"{role}: {text}" for role, text in zip(roles, pair, strict=True))


def inspect_samples(dataset: Dataset, count: int, sheet: Path, split: Split | None = None) -> list[Sample]:
    """Return a fixed random choice of vision samples, and write their pixels to `sheet`."""
    reader = SampleReader(dataset.store, dataset.manifest, split, seed=0)
    samples = [reader.sample(number) for number in range(min(count, len(reader)))]
    if samples:
        sheet.write_bytes(contact_sheet(samples))
    return [describe_sample(sample, dataset.tokenizer) for sample in samples]


def describe_sample(sample: StoredSample, tokenizer: Tokenizer) -> Sample:
    ids, is_answer = sample.encoded
    pads = {tokenizer.token_id(token): token for token in PADS.values()}
    text = ""
    for pad, run in groupby(ids.tolist(), pads.get):
        run_ids = list(run)
        text += f"{pad}x{len(run_ids)}" if pad else tokenizer.decode(run_ids, False)
    return Sample(
        source=VISION,
        path=sample.path,
        line=sample.line,
        tokens=len(ids),
        text=text,
        answer=tokenizer.decode(ids[is_answer], False),
        media=[shape._asdict() for shape, _ in sample.visuals],
    )


def inspect_dropped(
    dataset: Dataset, reason: str, amounts: Amounts, source: str | None = None
) -> DroppedInspection:
    """Return examples of what was dropped for a reason. A prefix, such as gopher, stands for all that have it."""
    counts = drop_reasons(dataset.manifest)
    reasons = [reason] if reason in counts else [known for known in counts if known.startswith(reason)]
    if not reasons:
        raise InputError(
            f"Nothing was dropped as {reason!r}. Reasons in this dataset: {quoted_names(counts)}."
        )

    def examples_of(reason: str) -> Iterator[DroppedExample]:
        for example in dropped_examples(dataset, reason):
            if source in (None, example.source):
                kept = example.kept.shortened(amounts.chars) if example.kept else None
                yield example.shortened(amounts.chars).model_copy(update={"kept": kept})

    examples = take_in_turn(map(examples_of, reasons), amounts.documents)
    return DroppedInspection(dropped={reason: counts[reason] for reason in reasons}, examples=examples)


def inspect_recipe(recipe: Recipe, amounts: Amounts, source: str | None = None) -> Inspection:
    """Return the first documents of each source, straight from its files."""
    if source and source not in recipe.sources:
        raise InputError(unknown_name("source", source, recipe.sources))
    listings = {name: listing for name, listing in list_sources(recipe).items() if source in (None, name)}
    read = _read_pairs if recipe.has_pairs else _read
    documents = take_in_turn(
        [read(recipe, name, listing) for name, listing in listings.items()], amounts.documents
    )
    if recipe.vision and not source:
        listings[VISION] = list_input(recipe, "vision")
    sources = {
        name: SourceFiles(
            files=len(listing.files),
            bytes=sum(file.size for file in listing.files),
            passed_over=list(listing.passed_over),
        )
        for name, listing in listings.items()
    }
    return Inspection(
        sources=sources, documents=[document.shortened(amounts.chars) for document in documents]
    )


def _read(recipe: Recipe, source: str, listing: Listing) -> Iterator[Document]:
    request = recipe.request_for(source)
    for file, format, item in read_files(listing.files, request):
        rows = []
        result = _text_of(item, request) if isinstance(item, Record) else item
        if isinstance(result, Texts):
            rows = list(zip(result.lines.tolist(), result.text.to_pylist(), strict=True))
        elif isinstance(item, Record) and isinstance(result, bytes):
            rows = [(item.line, result.decode())]
        elif isinstance(result, Broken) and recipe.bad_records == "stop":
            raise fault(file, *result)
        masker = masker_for(recipe.clean.masks.kinds(is_loose(format)))
        for line, text in rows:
            if text.strip():
                yield Document(source=source, path=file.name, line=line, text=masker.mask_text(text)[0])


def _read_pairs(recipe: Recipe, source: str, listing: Listing) -> Iterator[Document]:
    request, masker = recipe.request_for(source), masker_for(recipe.clean.masks.kinds(True))
    tables, loose, _ = sort_files(listing)
    of_each: list[Iterable[Row]] = [Table(file, request) for file in tables]
    for rows in (*of_each, loose_rows(loose, caption_request(request))):
        reader = ItemReader(rows.format if isinstance(rows, Table) else "")
        for file, record in rows:
            try:
                if isinstance(record, Broken) or not isinstance(record.value, dict):
                    raise RowError(record.reason if isinstance(record, Broken) else NOT_A_TABLE)
                pairs = read_pairs(
                    record.value, fields_by_role(record.value, recipe.sources[source].columns), reader
                )
            except RowError as error:
                if recipe.bad_records == "stop":
                    raise fault(file, record.line, str(error)) from None
                continue
            for pair in pairs:
                items = [
                    " ".join([*(f"[{kind}]" for kind, _ in item.media), item.text]).strip()
                    for item in pair.items
                ]
                text = masker.mask_text(_as_lines(items))[0]
                yield Document(source=source, path=file.name, line=record.line, text=text)


def _text_of(record: Record, request: Request) -> object:
    if not request.chat_columns:
        return document_text(record, request.fields)
    try:
        messages = read_chat(record.value, request.chat_columns).messages
    except RowError as error:
        return Broken(record.line, str(error))
    return "\n".join(f"{message['role']}: {message['content']}" for message in messages).encode(
        errors="replace"
    )
