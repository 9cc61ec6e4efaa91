"""The report's sections about a version that has just been published."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice, zip_longest
from typing import Any

import numpy as np

from lmcore.cleaning.selection import Selection
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.dropped import drop_reasons, dropped_examples
from lmcore.dataset.manifest import Counts, Manifest, health_of
from lmcore.dataset.samples import SampleReader
from lmcore.documents.loading import read_part
from lmcore.preparation.build import Build
from lmcore.report.page import update_page
from lmcore.report.samples import contact_sheet
from lmcore.report.sections import Section, picture, table
from lmcore.storage.store import Store

SAMPLE_DOCUMENTS, SAMPLE_CHARS, SAMPLE_PICTURES, BAR_WIDTH, DROPPED_EXAMPLES = 8, 300, 12, 30, 3


@dataclass(frozen=True)
class ReportJob:
    store: Store
    title: str
    changes: Section
    firsts: list[Selection]  # of each source
    size, label = 0, ""


def report_job(build: Build, summary: dict[str, Any]) -> ReportJob:
    changes = _changes(build.previous, Dataset.open(build.recipe.output).manifest, summary)
    firsts = [next(parts) for _, parts in groupby(build.text.selections, lambda selection: selection.source)]
    section = table("changes", "What changed since the last version", changes)
    return ReportJob(build.store, build.recipe.file.stem, section, firsts[:SAMPLE_DOCUMENTS])


def write_report(job: ReportJob) -> list[Section]:
    dataset = Dataset.open(job.store.root)
    manifest = dataset.manifest
    sections = [
        table("documents", "Documents by source", _counts(manifest)),
        job.changes,
        table("vocabulary", "Vocabulary health", _vocabulary(manifest)),
    ]
    if manifest.tokens:
        sections.append(table("lengths", "Document lengths", _lengths(manifest)))
        sections.append(table("samples", "Sample documents", _samples(job.store, job.firsts)))
    if dropped := list(_dropped(dataset)):
        sections.append(table("dropped", "Examples of what was dropped", dropped))
    if manifest.vision:
        reader = SampleReader(dataset.store, manifest, None, seed=0)
        samples = [reader.sample(number) for number in range(min(SAMPLE_PICTURES, len(reader)))]
        sections.append(picture("contact-sheet", "What the model sees", contact_sheet(samples)))
    update_page(job.store, job.title, "dataset", sections)
    return sections


def _counts(manifest: Manifest) -> Iterator[dict[str, object]]:
    counted: list[tuple[str, Counts, list[Any]]] = [
        (name, counts, manifest.token_files(source=name)) for name, counts in manifest.sources.items()
    ]
    for name, counts, files in counted + (
        [("vision", manifest.vision, manifest.samples)] if manifest.vision else []
    ):
        yield {
            "source": name,
            "read": counts.read,
            "kept": counts.kept,
            "dropped": ", ".join(f"{count:,} {reason}" for reason, count in counts.dropped.items()) or "0",
            **{
                f"{side} tokens": sum(f.tokens for f in files if f.split == side)
                for side in ("train", "validation")
            },
        }


def _dropped(dataset: Dataset) -> Iterator[dict[str, object]]:
    def place(entry: dict[str, Any]) -> str:
        return f"{entry['source']}: {entry['path']}, line {entry['line']}"

    for reason in drop_reasons(dataset):
        for entry in islice(dropped_examples(dataset, reason), DROPPED_EXAMPLES):
            kept = entry.get("kept")
            yield {
                "reason": reason,
                "from": place(entry),
                "text": entry["text"][:SAMPLE_CHARS],
                "the copy that stayed": kept and place(kept),
            }


def _changes(before: Manifest | None, now: Manifest, summary: dict[str, Any]) -> Iterator[dict[str, object]]:
    def row(what: str, change: str) -> dict[str, object]:
        return {"what": what, "change": change}

    yield row(
        "version",
        f"{now.id}, "
        + ("the first" if not before else "unchanged" if before.id == now.id else f"after {before.id}"),
    )
    yield row("files", "{processed:,} processed, {reused:,} reused".format(**summary["files"]))
    if before and before.id != now.id:
        for name in dict.fromkeys([*now.sources, *before.sources]):
            old, new = (
                manifest.sources[name].kept if name in manifest.sources else 0 for manifest in (before, now)
            )
            tokens = now.token_count(source=name) - before.token_count(source=name)
            yield row(name, f"{new - old:+,} documents, {tokens:+,} tokens")
    for change in summary["changes"]:
        yield row(change["what"], f"{change['change']} {change['detail']}".strip())


def _vocabulary(manifest: Manifest) -> Iterator[dict[str, object]]:
    healths = {"now": health_of(manifest.tokens), "when first published": manifest.first_health}
    if len(manifest.sources) > 1:
        healths |= {
            f"source {name}": health_of(manifest.token_files(source=name)) for name in manifest.sources
        }
    for measured, health in healths.items():
        if health or measured == "now":
            yield {
                "text": measured,
                "vocabulary": f"{manifest.vocabulary.size:,} ({manifest.vocabulary.type})",
                "bytes a token": health and health.bytes_per_token,
                "byte fallback": health and f"{health.byte_fallback_share:.2%}",
            }


def _lengths(manifest: Manifest) -> Iterator[dict[str, object]]:
    counts = [sum(column) for column in zip_longest(*(file.lengths for file in manifest.tokens), fillvalue=0)]
    for power in range(int(np.flatnonzero(counts)[0]), len(counts)):
        bar = "█" * -(-BAR_WIDTH * counts[power] // max(counts))
        yield {"tokens": f"{1 << power:,} to {(2 << power) - 1:,}", "documents": counts[power], "share": bar}


def _samples(store: Store, firsts: list[Selection]) -> Iterator[dict[str, object]]:
    """From the cache of documents, so that a run with nothing to do need not load the tokenizer."""

    def first_of(selection: Selection) -> Iterator[dict[str, object]]:
        batch = next(read_part(store, selection.part))
        for row in np.flatnonzero(selection.kept(store)[: len(batch)]):
            start = (
                batch["text"][int(row)].as_buffer()[: 4 * SAMPLE_CHARS].to_pybytes().decode(errors="ignore")
            )
            place = f"{selection.source}: {batch['path'][int(row)]}, line {batch['line'][int(row)]}"
            yield {"from": place, "text": start[:SAMPLE_CHARS]}

    in_turn = zip_longest(*map(first_of, firsts))
    return islice((row for rows in in_turn for row in rows if row), SAMPLE_DOCUMENTS)
