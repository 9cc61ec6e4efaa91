"""The stage that writes the report's sections about a version that has just been published."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, zip_longest

import numpy as np

from lmcore.cleaning.selection import Selection
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.dropped import drop_reasons, dropped_examples
from lmcore.dataset.manifest import Manifest, health_of
from lmcore.dataset.samples import SampleReader
from lmcore.documents.parts import read_part, start_of
from lmcore.preparation.build import Build
from lmcore.preparation.publishing import Published
from lmcore.preparation.selecting import Kept
from lmcore.report.contact_sheet import contact_sheet
from lmcore.report.page import update_page
from lmcore.report.sections import Section, picture, table, take_in_turn
from lmcore.sources.settings import SPLITS
from lmcore.storage.jobs import Job
from lmcore.storage.store import Store

SAMPLE_DOCUMENTS = 8
SAMPLE_CHARS = 300
SAMPLE_PICTURES = 12
DROPPED_EXAMPLES = 3  # for each reason
BAR_WIDTH = 30


def report_dataset(build: Build, kept: Kept, dataset: Published) -> list[Section]:
    """Write the dataset's part of report.html, and return its sections."""
    changes = table("changes", "What changed since the last version", _changes(build.previous, dataset))
    texts = [selection for selection in kept.selections if not selection.part.has_samples]
    firsts = [next(group) for _, group in groupby(texts, lambda selection: selection.source)]
    return build.cache.run([ReportJob(build.recipe.file.stem, changes, firsts[:SAMPLE_DOCUMENTS])])[0]


@dataclass(frozen=True)
class ReportJob(Job[list[Section]]):
    name = "report"

    title: str
    changes: Section
    firsts: Sequence[Selection]  # of each source

    def run(self, store: Store) -> list[Section]:
        sections = _sections(store, self)
        update_page(store, self.title, "dataset", sections)
        return sections


def _sections(store: Store, job: ReportJob) -> list[Section]:
    dataset = Dataset.open(store.root)
    manifest = dataset.manifest
    sections = [
        table("documents", "Documents by source", _counts(manifest)),
        job.changes,
        table("vocabulary", "Vocabulary health", _vocabulary(manifest)),
    ]
    if manifest.tokens:
        sections.append(table("lengths", "Document lengths", _lengths(manifest)))
        sections.append(table("samples", "Sample documents", _samples(store, job.firsts)))
    if dropped := list(_dropped(dataset)):
        sections.append(table("dropped", "Examples of what was dropped", dropped))
    if manifest.vision:
        reader = SampleReader(dataset.store, manifest, None, seed=0)
        samples = [reader.sample(number) for number in range(min(SAMPLE_PICTURES, len(reader)))]
        sections.append(picture("contact-sheet", "What the model sees", contact_sheet(samples)))
    return sections


def _counts(manifest: Manifest) -> Iterator[dict[str, object]]:
    for name, counts, files in manifest.by_source():
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in counts.dropped.items()) or "0"
        tokens = {
            f"{split} tokens": sum(file.tokens for file in files if file.split == split) for split in SPLITS
        }
        yield {"source": name, "read": counts.read, "kept": counts.kept, "dropped": dropped, **tokens}


def _dropped(dataset: Dataset) -> Iterator[dict[str, object]]:
    for reason in drop_reasons(dataset):
        for example in islice(dropped_examples(dataset, reason), DROPPED_EXAMPLES):
            yield {
                "reason": reason,
                "from": example.origin,
                "text": example.text[:SAMPLE_CHARS],
                "the copy that stayed": example.kept.origin if example.kept else None,
            }


def _changes(before: Manifest | None, now: Published) -> Iterator[dict[str, object]]:
    succession = f"after {before.id}" if before else "the first"
    yield {"what": "version", "change": f"{now.id}, {succession if now.changed else 'unchanged'}"}
    yield {"what": "files", "change": f"{now.files.processed:,} processed, {now.files.reused:,} reused"}
    if before and now.changed:
        for name in dict.fromkeys([*now.sources, *before.sources]):
            old, new = before.sources.get(name), now.sources.get(name)
            documents = (new.kept if new else 0) - (old.kept if old else 0)
            tokens = (sum(new.tokens.values()) if new else 0) - before.token_count(source=name)
            yield {"what": name, "change": f"{documents:+,} documents, {tokens:+,} tokens"}
    for change in now.changes:
        yield {"what": change.what, "change": f"{change.change} {change.detail}".strip()}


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
                "bytes a token": health.bytes_per_token if health else None,
                "byte fallback": f"{health.byte_fallback_share:.2%}" if health else None,
            }


def _lengths(manifest: Manifest) -> Iterator[dict[str, object]]:
    counts = [sum(column) for column in zip_longest(*(file.lengths for file in manifest.tokens), fillvalue=0)]
    for power in range(int(np.flatnonzero(counts)[0]), len(counts)):
        bar = "█" * -(-BAR_WIDTH * counts[power] // max(counts))
        yield {"tokens": f"{1 << power:,} to {(2 << power) - 1:,}", "documents": counts[power], "share": bar}


def _samples(store: Store, firsts: Sequence[Selection]) -> list[dict[str, object]]:
    """Return a few documents of each source. They come from the cache, which saves loading the tokenizer."""

    def documents_of(selection: Selection) -> Iterator[dict[str, object]]:
        batch = next(read_part(store, selection.part))
        for row in np.flatnonzero(selection.is_kept(store)[: len(batch)])[:SAMPLE_DOCUMENTS].tolist():
            origin = f"{selection.source}: {batch['path'][row]}, line {batch['line'][row]}"
            yield {"from": origin, "text": start_of(batch["text"][row], SAMPLE_CHARS)}

    return take_in_turn(map(documents_of, firsts), SAMPLE_DOCUMENTS)
