"""The stage that filters each part by itself. It comes before decoding, so a dropped sample's media are never read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lmcore.cleaning import user_code
from lmcore.cleaning.filtering import Filtered, FilterJob
from lmcore.cleaning.leaks import Index, IndexJob
from lmcore.cleaning.settings import CleanSettings
from lmcore.documents.parts import Part
from lmcore.preparation.build import Build
from lmcore.preparation.cleaning_checks import check_conditions_tested
from lmcore.preparation.documents import Documents
from lmcore.preparation.files import DECONTAMINATE, Files
from lmcore.sources.units import Unit
from lmcore.storage.store import StoredFile


@dataclass(frozen=True)
class FilteredPart:
    unit: Unit
    loaded: Part
    filtered: Filtered | None  # None if no filter applies to it

    @property
    def output(self) -> Part:
        """The part with its text as the filters left it."""
        return self.filtered.part if self.filtered else self.loaded


@dataclass(frozen=True)
class FilteredDocuments:
    documents: Documents
    parts: Sequence[FilteredPart]  # a dry run leaves out those that have yet to be filtered
    evaluation_sets: Mapping[str, StoredFile]
    short_evaluation_items: int


def filter_documents(build: Build, documents: Documents, sets: Mapping[str, StoredFile]) -> FilteredDocuments:
    clean, sources = build.recipe.clean, build.recipe.all_sources
    index = _index_evaluation(build, documents.files, list(sets.values()))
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

    jobs = [(unit, part, job_for(unit, part)) for unit, loaded in documents.units for part in loaded.parts]
    results = build.cache.results([job for _, _, job in jobs if job])
    parts = [
        FilteredPart(unit, part, _with_text_source(results[job.key], part) if job else None)
        for unit, part, job in jobs
        if not job or job.key in results
    ]
    if not build.dry_run:
        check_conditions_tested(clean, results.values())
    return FilteredDocuments(documents, parts, sets, index.too_short if index else 0)


def _with_text_source(filtered: Filtered, loaded: Part) -> Filtered:
    """Give a result the loaded part itself if no text was rewritten, since only that knows where its text is."""
    return (
        filtered.model_copy(update={"part": loaded}) if filtered.part.content == loaded.content else filtered
    )


def _index_evaluation(build: Build, files: Files, sets: Sequence[StoredFile]) -> Index | None:
    if settings := build.recipe.clean.decontaminate:
        checksums = [fingerprint.checksum for fingerprint in files.fingerprints[DECONTAMINATE].values()]
        job = IndexJob(sets, files.listings[DECONTAMINATE].files, checksums, settings)
    elif sets:
        job = IndexJob(sets)
    else:
        return None
    return build.cache.results([job])[job.key]
