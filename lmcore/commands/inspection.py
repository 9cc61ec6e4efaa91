"""What `lmcore inspect` shows of a dataset, or of a recipe that has none yet."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from lmcore.base.errors import InputError, quoted_names, unknown
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.dropped import drop_reasons, dropped_examples
from lmcore.dataset.windows import WindowStream
from lmcore.preparation.listing import list_input, list_sources
from lmcore.recipe import Recipe
from lmcore.sources.files import Listing
from lmcore.sources.readers import fault, read_records
from lmcore.sources.readers.fields import document_text
from lmcore.sources.readers.records import Broken, Record
from lmcore.sources.settings import Source, Split

MOST_IDS_A_CHARACTER = 4


@dataclass(frozen=True)
class Amounts:
    documents: int = 5
    chars: int = 200
    windows: int = 3
    ids: int = 20
    window_chars: int = 80
    seq_length: int = 256


def inspect_dataset(
    dataset: Dataset, amounts: Amounts, split: Split | None = None, source: str | None = None
) -> dict[str, Any]:
    decode, begin = dataset.tokenizer.decode, len(dataset.tokenizer.begin_ids)
    sources = [source] if source else list(dataset.manifest.sources)
    documents = []
    for row in _in_turn([dataset.rows(split, name) for name in sources], amounts.documents):
        ids = row.pop("input_ids")
        start = ids[begin:-1][: (amounts.chars + 1) * MOST_IDS_A_CHARACTER]
        documents.append(row | {"tokens": len(ids), "text": decode(start, False)[: amounts.chars]})

    windows = []
    split = split or ("train" if dataset.manifest.token_count("train") else "validation")
    if amounts.windows and (files := dataset.token_files(split, source)):
        for ids in (
            WindowStream(dataset.store, files, amounts.seq_length, seed=0).take(0, amounts.windows).ids
        ):
            windows.append(
                {
                    side: {
                        "ids": part[: amounts.ids].tolist(),
                        "text": decode(part, False)[: amounts.window_chars],
                    }
                    for side, part in (("input", ids[:-1]), ("target", ids[1:]))
                }
            )
    summary = dataset.manifest.summary() | {"end_of_text_token": dataset.tokenizer.end_of_text_token}
    return {"dataset": summary, "documents": documents, "windows": windows}


def inspect_dropped(
    dataset: Dataset, reason: str, amounts: Amounts, source: str | None = None
) -> dict[str, Any]:
    """A reason's start, such as gopher, stands for all that begin so."""
    counts = drop_reasons(dataset)
    reasons = [reason] if reason in counts else [known for known in counts if known.startswith(reason)]
    if not reasons:
        raise InputError(
            f"Nothing was dropped as {reason!r}. Reasons in this dataset: {quoted_names(counts)}."
        )

    def shortened(entry: dict[str, Any]) -> dict[str, Any]:
        kept = {"kept": shortened(entry["kept"])} if "kept" in entry else {}
        return entry | {"text": entry["text"][: amounts.chars]} | kept

    streams: list[Iterator[dict[str, Any]]] = [
        (entry for entry in dropped_examples(dataset, one) if source in (None, entry["source"]))
        for one in reasons
    ]
    return {
        "dropped": {one: counts[one] for one in reasons},
        "examples": list(map(shortened, _in_turn(streams, amounts.documents))),
    }


def inspect_samples(dataset: Dataset, count: int, sheet: Path, split: Split | None = None) -> dict[str, Any]:
    """A fixed random choice of vision samples, whose pixels are written to `sheet`."""
    from lmcore.dataset.samples import SampleReader
    from lmcore.report.samples import contact_sheet, describe_sample

    reader = SampleReader(dataset.store, dataset.manifest, split, seed=0)
    samples = [reader.sample(number) for number in range(min(count, len(reader)))]
    if samples:
        sheet.write_bytes(contact_sheet(samples))
    described = [describe_sample(sample, dataset.tokenizer) for sample in samples]
    return {"samples": described, "contact_sheet": str(sheet.absolute()) if samples else None}


def inspect_recipe(recipe: Recipe, amounts: Amounts, source: str | None = None) -> dict[str, Any]:
    """The first documents of each source, straight from its files."""
    if source and source not in recipe.sources:
        raise InputError(unknown("source", source, recipe.sources))
    listings = {name: listed for name, listed in list_sources(recipe).items() if source in (None, name)}
    streams = [_read(name, recipe.sources[name], listed, recipe) for name, listed in listings.items()]
    documents = [row | {"text": row["text"][: amounts.chars]} for row in _in_turn(streams, amounts.documents)]
    if recipe.vision and not source:
        listings["vision"] = list_input(recipe, "vision")
    sources = {
        name: {
            "files": len(listed.files),
            "bytes": sum(file.size for file in listed.files),
            "passed_over": listed.passed_over,
        }
        for name, listed in listings.items()
    }
    return {"dataset": None, "sources": sources, "documents": documents, "windows": []}


def _in_turn(streams: list[Iterator[dict[str, Any]]], count: int) -> Iterator[dict[str, Any]]:
    return islice((row for rows in zip_longest(*streams) for row in rows if row), count)


def _read(name: str, source: Source, listed: Listing, recipe: Recipe) -> Iterator[dict[str, Any]]:
    for file in listed.files:
        for item in read_records(file, recipe.request_for(name)):
            if isinstance(item, Record):
                text = document_text(item, source.text)
                item = text if isinstance(text, Broken) else Record(item.line, text.decode())
            if isinstance(item, Broken):
                if recipe.bad_records == "stop":
                    raise fault(file, *item)
                continue
            rows = (
                [item]
                if isinstance(item, Record)
                else zip(item.lines.tolist(), item.text.to_pylist(), strict=True)
            )
            for line, document in rows:
                if document.strip():
                    yield {"source": name, "path": file.name, "line": line, "text": document}
