"""The stage that decides which rows are kept: filters and signatures for each part, then one merge over all."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from lmcore.cleaning import user_code
from lmcore.cleaning.filtering import Filtered, FilterJob
from lmcore.cleaning.leaks import Index, IndexJob
from lmcore.cleaning.merging import Candidate, MergeJob
from lmcore.cleaning.minhash import MinHashJob
from lmcore.cleaning.selection import Selection
from lmcore.cleaning.settings import CleanSettings
from lmcore.documents.parts import Part
from lmcore.documents.splits import SplitRule, rules_for
from lmcore.preparation.build import Build
from lmcore.preparation.cleaning_checks import check_conditions_tested, check_sources_survive
from lmcore.preparation.documents import Documents
from lmcore.preparation.files import EVALUATION, Files
from lmcore.preparation.media import Media
from lmcore.sources.units import Unit
from lmcore.storage.store import StoredFile


@dataclass(frozen=True)
class Kept:
    documents: Documents
    media: Media
    selections: Sequence[Selection]  # in the dataset's order
    examples: StoredFile  # of what was dropped
    unchecked: Mapping[str, Mapping[str, int]]  # by source: the rows that a filter could not judge, by why
    short_evaluation_items: int


@dataclass(frozen=True)
class _FilteredPart:
    unit: Unit
    loaded: Part
    filtered: Filtered | None

    @property
    def part(self) -> Part:
        return self.filtered.part if self.filtered else self.loaded


def clean_documents(build: Build, documents: Documents, media: Media) -> Kept:
    recipe = build.recipe
    index = _index_evaluation(build, documents.files)
    parts = _filter(build, documents, index)
    signatures = _minhash(build, parts)

    units, candidates = [], []
    for part, rule in _with_rules(build, parts, media):
        if part.part.content not in signatures:  # in a dry run, its signatures are still to be made
            continue
        items = media.parts[part.loaded.file.path].items if part.loaded.has_samples else ()
        units.append(part.unit)
        candidates.append(
            Candidate(
                part.unit.source, part.loaded, part.filtered, signatures[part.part.content], rule, items
            )
        )

    # Of copies the first stays, so the sources that are pinned to validation go first.
    sources = recipe.all_sources
    order = sorted(range(len(candidates)), key=lambda n: sources[candidates[n].source].split != "validation")
    merge = MergeJob([candidates[n] for n in order], recipe.clean)
    merged = build.cache.results([merge])[merge.key]
    drops = dict(zip(order, merged.drops, strict=True))
    selections = [
        Selection(unit, candidate.part, candidate.rule, drops[n], merged.rows.path, candidate.media)
        for n, (unit, candidate) in enumerate(zip(units, candidates, strict=True))
    ]

    unchecked = {name: Counter[str]() for name in sources}
    for part in parts:
        if part.filtered:
            unchecked[part.unit.source].update(part.filtered.unchecked)
    if not build.dry_run:
        check_conditions_tested(recipe.clean, [part.filtered for part in parts if part.filtered])
        check_sources_survive(recipe, selections)
    return Kept(documents, media, selections, merged.examples, unchecked, index.too_short if index else 0)


def _index_evaluation(build: Build, files: Files) -> Index | None:
    if not (settings := build.recipe.clean.decontaminate):
        return None
    checksums = [fingerprint.checksum for fingerprint in files.fingerprints[EVALUATION].values()]
    job = IndexJob(files.listings[EVALUATION].files, checksums, settings)
    return build.cache.results([job])[job.key]


def _filter(build: Build, documents: Documents, index: Index | None) -> list[_FilteredPart]:
    """Filter each part as its source asks. A dry run leaves out the parts that have yet to be filtered."""
    clean, sources = build.recipe.clean, build.recipe.all_sources
    code = {filter.function: user_code.find_code(filter) for filter in clean.filters if filter.function}
    no_filters = CleanSettings()

    def job_for(unit: Unit, part: Part) -> FilterJob | None:
        source = sources[unit.source]
        settings = clean if source.filters else no_filters
        # Many samples may ask one question, so they are checked for leaks only along with the filters.
        checks_leaks = source.split != "validation" and (source.filters or not part.has_samples)
        leak_index = index if checks_leaks else None
        return (
            FilterJob(unit, part, settings, code, leak_index) if settings.has_filters or leak_index else None
        )

    parts = [(unit, part, job_for(unit, part)) for unit, loaded in documents.units for part in loaded.parts]
    results = build.cache.results([job for _, _, job in parts if job])
    return [
        _FilteredPart(unit, part, results[job.key] if job else None)
        for unit, part, job in parts
        if not job or job.key in results
    ]


def _minhash(build: Build, parts: Sequence[_FilteredPart]) -> dict[str, StoredFile | None]:
    """Return the signatures of each part by its content, or None for a part that needs none."""
    signatures: dict[str, StoredFile | None] = {}
    jobs = []
    for part in parts:
        if build.recipe.clean.dedup == "near" and not part.part.has_samples:
            jobs.append(MinHashJob(part.unit, part.part))
        else:
            signatures[part.part.content] = None
    results = build.cache.results(jobs)
    return signatures | {job.part.content: results[job.key].file for job in jobs if job.key in results}


def _with_rules(
    build: Build, parts: Sequence[_FilteredPart], media: Media
) -> Iterator[tuple[_FilteredPart, SplitRule]]:
    """Pair each part with its split rule. A tail split looks at all the parts of a file together."""
    texts = [part for part in parts if part.unit.source in build.recipe.sources]
    for (source, _), group in groupby(texts, lambda part: (part.unit.source, part.unit.files[0].name)):
        of_a_file = list(group)
        rules = rules_for(
            [part.part for part in of_a_file], build.recipe.split, build.recipe.sources[source].split
        )
        yield from zip(of_a_file, rules, strict=True)
    for part in parts:
        if part_media := media.parts.get(part.loaded.file.path):
            yield part, part_media.rule
