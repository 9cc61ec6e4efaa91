"""The clean stage of a build: filters and signatures for each part, then one merge over all of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import groupby
from typing import NamedTuple

from lmcore.base.hashing import digest
from lmcore.cleaning import leaks, user_code
from lmcore.cleaning.held_out import Answers
from lmcore.cleaning.merging import Candidate, Drops, Merged, MergeJob, Verdicts
from lmcore.cleaning.parts import FILTER_VERSION, Filtered, FilterJob, MinHashJob, PartJob, Signed
from lmcore.cleaning.settings import CleanSettings
from lmcore.documents.loading import Part
from lmcore.documents.splits import SplitRule, rules_for
from lmcore.recipe import Recipe
from lmcore.sources.files import InputFile
from lmcore.sources.fingerprints import FingerprintJob, Fingerprints
from lmcore.sources.units import Unit
from lmcore.storage.integrity import Integrity
from lmcore.storage.store import R, Store

EVALUATION = "\0evaluation"  # a name for the fingerprints that no source can have by accident


class Loaded(NamedTuple):
    unit: Unit
    part: Part


class Cleaned(NamedTuple):
    unit: Unit
    part: Part
    rule: SplitRule
    drops: Drops


class Cleaning:
    def __init__(
        self,
        recipe: Recipe,
        store: Store,
        evaluation: Sequence[InputFile],
        fingerprints: Fingerprints,
        integrity: Integrity,
    ) -> None:
        self.recipe, self.settings, self.store = recipe, recipe.clean, store
        self.evaluation, self.fingerprints, self.integrity = evaluation, fingerprints, integrity
        self.code = {one.function: user_code.find_code(one) for one in self.settings.filters if one.function}
        self.filtered: dict[str, Filtered] = {}  # by the loaded part's path
        self.signed: dict[str, Signed] = {}  # by the part's content
        self.index: leaks.Index | None = None
        self.merged: Merged | None = None
        self._merge: MergeJob | None = None
        self.keys: list[str] = []  # of all that it uses in the cache

    def check_functions(self) -> None:
        for one in self.settings.filters:
            if one.function:
                user_code.load_function(one, self.code[one.function])

    def fingerprint_jobs(self) -> list[FingerprintJob]:
        return self.fingerprints.jobs(EVALUATION, self.evaluation, None)

    def index_jobs(self) -> list[leaks.IndexJob]:
        if not (settings := self.settings.decontaminate):
            return []
        content = sorted(self.fingerprints.of(EVALUATION, file)[0] for file in self.evaluation)
        key = digest("leaks", FILTER_VERSION, content, settings.model_dump(exclude={"path"}))
        self.keys.append(key)
        job = leaks.IndexJob(self.store, key, self.evaluation, settings)
        if (cached := self.store.load_record(job.record_name, leaks.Index)) and self.integrity.intact(cached):
            self.index = cached
            return []
        self.index = leaks.Index(path="", bytes=0, checksum=key)  # so that a plan finds every part unchecked
        return [job]

    def add_index(self, job: leaks.IndexJob, index: leaks.Index) -> None:
        self.index = index
        self.integrity.trust([index])

    def filter_jobs(self, parts: Sequence[Loaded]) -> list[FilterJob]:
        jobs = []
        leaks_only = CleanSettings.model_construct(decontaminate=self.settings.decontaminate)
        for unit, part in parts:
            source = self.recipe.sources[unit.source]
            settings, own_index = (
                self.settings if source.filters else leaks_only,
                None if source.split == "validation" else self.index,
            )
            if settings.has_filters or own_index:
                jobs.append(FilterJob(self.store, unit.label, part, settings, self.code, own_index))
        self.filtered = {job.part.file.path: cached for job, cached in self._cached(jobs, Filtered)}
        return [job for job in jobs if job.part.file.path not in self.filtered]

    def _cached(self, jobs: Sequence[PartJob], kind: type[R]) -> Iterator[tuple[PartJob, R]]:
        self.keys += [job.key for job in jobs]
        records = self.integrity.reusable((job.record_name for job in jobs), kind)
        return ((job, cached) for job, cached in zip(jobs, records, strict=True) if cached)

    def add_filtered(self, job: FilterJob, filtered: Filtered) -> None:
        self.filtered[job.part.file.path] = filtered
        self.integrity.trust(filtered.files)

    def after_filters(self, part: Part) -> Part:
        return filtered.part if (filtered := self.filtered.get(part.file.path)) else part

    def sign_jobs(self, parts: Sequence[Loaded]) -> list[MinHashJob]:
        if self.settings.dedup != "near":
            return []
        jobs = [MinHashJob(self.store, unit.label, self.after_filters(part)) for unit, part in parts]
        self.signed = {job.part.content: cached for job, cached in self._cached(jobs, Signed)}
        return list({job.key: job for job in jobs if job.part.content not in self.signed}.values())

    def add_signed(self, job: MinHashJob, signed: Signed) -> None:
        self.signed[job.part.content] = signed
        self.integrity.trust(signed.files)

    def _in_order_of_precedence(self, parts: Sequence[Loaded]) -> list[int]:
        """Of copies, one in a source that validates stays."""
        sources = self.recipe.sources
        return sorted(
            range(len(parts)), key=lambda place: sources[parts[place].unit.source].split != "validation"
        )

    def _split_rules(self, parts: Sequence[Loaded]) -> Iterator[SplitRule]:
        for (source, _), of_a_file in groupby(parts, lambda one: (one.unit.source, one.unit.files[0].name)):
            filtered = [self.after_filters(part) for _, part in of_a_file]
            yield from rules_for(filtered, self.recipe.split, self.recipe.sources[source].split)

    def merge_jobs(self, parts: Sequence[Loaded], answers: Sequence[Answers] = ()) -> list[MergeJob]:
        """Needs every part filtered and signed."""
        rules, candidates = list(self._split_rules(parts)), []
        for place in self._in_order_of_precedence(parts):
            unit, loaded = parts[place]
            signed = self.signed.get(self.after_filters(loaded).content)
            filtered = self.filtered.get(loaded.file.path)
            candidates.append(
                Candidate(unit.source, loaded, filtered, signed.file if signed else None, rules[place])
            )
        described = [
            (
                one.source,
                one.loaded.content,
                one.filtered and (one.part.content, one.filtered.verdicts.checksum, one.filtered.reasons),
                astuple(one.rule),
            )
            for one in candidates
        ]
        answers = answers if parts else ()
        rules_for_copies = self.settings.dedup, self.settings.similarity
        key = digest("merge", FILTER_VERSION, described, rules_for_copies, [one.key for one in answers])
        self.keys.append(key)
        self._merge = MergeJob(self.store, key, candidates, self.settings, answers)
        (self.merged,) = self.integrity.reusable([self._merge.record_name], Merged)
        return [] if self.merged else [self._merge]

    def add_merged(self, job: MergeJob, merged: Merged) -> None:
        self.merged = merged
        self.integrity.trust(merged.files)

    def cleaned(self, parts: Sequence[Loaded]) -> list[Cleaned]:
        """Of the parts that `merge_jobs` had. A plan runs no job, so for one the merge is done here, unsaved."""
        assert self._merge
        candidates = self._merge.candidates
        if self.merged:
            drops = self.merged.drops
        else:
            drops = [
                found
                for found, _ in Verdicts(self.store, candidates, self.settings, self._merge.answers).drops()
            ]
        cleaned = {
            place: Cleaned(parts[place].unit, one.part, one.rule, own_drops)
            for place, one, own_drops in zip(
                self._in_order_of_precedence(parts), candidates, drops, strict=True
            )
        }
        return [cleaned[place] for place in range(len(parts))]

    @property
    def held_out_answers(self) -> frozenset[int]:
        return frozenset(self.merged.held_out_answers if self.merged else ())

    def unchecked(self, parts: Sequence[Loaded]) -> dict[str, int]:
        """How many documents each filter had to let through."""
        counts = Counter[str]()
        for _, part in parts:
            counts.update(filtered.unchecked if (filtered := self.filtered.get(part.file.path)) else {})
        return dict(counts)
