"""The stage that decides, over all parts at once, which rows are kept: it drops duplicates and held-out copies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from lmcore.cleaning.candidates import Candidate
from lmcore.cleaning.merging import Merged, merge
from lmcore.cleaning.minhash import MinHashJob
from lmcore.cleaning.selection import Selection
from lmcore.documents.splits import SplitRule, rules_for
from lmcore.preparation.build import Build
from lmcore.preparation.cleaning_checks import check_sources_survive
from lmcore.preparation.documents import Documents
from lmcore.preparation.filters import FilteredDocuments, FilteredPart
from lmcore.preparation.media import Media
from lmcore.recipe import Recipe
from lmcore.storage.store import StoredFile


@dataclass(frozen=True)
class Kept:
    """The rows that go into the dataset, with the earlier stages' records."""

    selections: Sequence[Selection]  # in the dataset's order
    merged: Merged
    merge_order: Sequence[int]  # the selections' indices, as `merged` has them
    filtered: FilteredDocuments
    media: Media

    @property
    def documents(self) -> Documents:
        return self.filtered.documents


def select_documents(build: Build, filtered: FilteredDocuments, media: Media) -> Kept:
    recipe = build.recipe
    signatures = _minhash(build, filtered.parts)
    units, candidates = [], []
    for item, rule in _with_rules(recipe, filtered.parts, media):
        if item.output.content not in signatures:  # in a dry run, they are still to be made
            continue
        pixels = media.parts[item.loaded.file.path].items if item.loaded.has_samples else ()
        signed = signatures[item.output.content]
        units.append(item.unit)
        candidates.append(Candidate(item.unit.source, item.loaded, item.filtered, signed, rule, pixels))

    # Of copies the first stays, so the sources that are pinned to validation go first.
    sources = recipe.all_sources
    order = sorted(range(len(candidates)), key=lambda n: sources[candidates[n].source].split != "validation")
    merged = merge(build.cache, [candidates[n] for n in order], recipe.clean)
    drops = dict(zip(order, merged.drops, strict=True))
    selections = [
        Selection(
            unit,
            candidate.part,
            candidate.loaded.file,
            candidate.rule,
            drops[n],
            merged.rows.path,
            candidate.media,
        )
        for n, (unit, candidate) in enumerate(zip(units, candidates, strict=True))
    ]
    if not build.dry_run:
        check_sources_survive(recipe, selections)
    return Kept(selections, merged, order, filtered, media)


def _minhash(build: Build, parts: Sequence[FilteredPart]) -> dict[str, StoredFile | None]:
    """Return the signatures of each part by its content, or None for a part that needs none."""
    signatures: dict[str, StoredFile | None] = {}
    jobs = []
    for item in parts:
        if build.recipe.clean.dedup == "near" and not (item.output.has_samples or item.output.has_pairs):
            jobs.append(MinHashJob(item.unit, item.output))
        else:
            signatures[item.output.content] = None
    results = build.cache.results(jobs)
    return signatures | {job.part.content: results[job.key].file for job in jobs if job.key in results}


def _with_rules(
    recipe: Recipe, parts: Sequence[FilteredPart], media: Media
) -> Iterator[tuple[FilteredPart, SplitRule]]:
    """Pair each part with its split rule. A tail split looks at all the parts of a file together."""
    texts = [item for item in parts if not item.loaded.has_samples]
    for (source, _), group in groupby(texts, lambda item: (item.unit.source, item.unit.files[0].name)):
        of_a_file = list(group)
        rules = rules_for([item.output for item in of_a_file], recipe.split, recipe.sources[source].split)
        yield from zip(of_a_file, rules, strict=True)
    for item in parts:
        if part_media := media.parts.get(item.loaded.file.path):
            yield item, part_media.rule
