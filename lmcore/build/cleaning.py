"""The clean stage of a build: filters and signatures for each part, then one merge over all of them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lmcore.dataset.integrity import Integrity
from lmcore.dataset.store import Store
from lmcore.documents.cleaning import custom, leaks
from lmcore.documents.cleaning.merging import Candidate, Drops, Merged, Verdicts, write_merge
from lmcore.documents.cleaning.parts import FILTER_VERSION, Filtered, FilterJob, Signed, SignJob
from lmcore.documents.cleaning.settings import CleanSettings
from lmcore.documents.files import InputFile
from lmcore.documents.fingerprints import FingerprintJob, Fingerprints
from lmcore.documents.loading import Part
from lmcore.documents.units import Unit
from lmcore.errors import InputError
from lmcore.hashing import digest
from lmcore.recipe import Recipe

EVALUATION = "\0evaluation"  # a name for the fingerprints that no source can have by accident
ENOUGH_TO_JUDGE = 20  # documents
SURELY_ANOTHER_LANGUAGE = 0.9  # the share of those judged that lack English stop words


class Loaded(NamedTuple):
    unit: Unit
    part: Part


class Cleaned(NamedTuple):
    unit: Unit
    part: Part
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
        self.code = {
            one.function: custom.function_source(one) for one in self.settings.filters if one.function
        }
        self.filtered: dict[str, Filtered] = {}  # by the loaded part's path
        self.signed: dict[str, Signed] = {}  # by the part's content
        self.short_evaluation_items = 0
        self.merged: Merged | None = None
        self.keys: list[str] = []  # of all that it uses in the cache

    def check_functions(self) -> None:
        for one in self.settings.filters:
            if one.function:
                custom.load_function(one, *self.code[one.function])

    def fingerprint_jobs(self) -> list[FingerprintJob]:
        return self.fingerprints.jobs(EVALUATION, self.evaluation, None)

    def _leak_index(self, may_write: bool) -> leaks.Index | None:
        if not (settings := self.settings.decontaminate):
            return None
        content = sorted(self.fingerprints.of(EVALUATION, file)[0] for file in self.evaluation)
        key = digest("leaks", FILTER_VERSION, content, settings.model_dump(exclude={"path"}))
        self.keys.append(key)
        name, record = f"cache/clean/{key}.npy", f"cache/clean/{key}.json"
        if (cached := self.store.load_record(record, leaks.Index)) and self.integrity.intact(cached):
            return cached
        if not may_write:
            return leaks.Index(path=name, bytes=0, checksum=key)
        too_short = leaks.write_index(self.store, name, self.evaluation, settings)
        index = leaks.Index(**self.store.describe(name).model_dump(), too_short=too_short)
        self.store.save_record(record, index)
        return index

    def filter_jobs(self, parts: Sequence[Loaded], may_write: bool = True) -> list[FilterJob]:
        index, jobs = self._leak_index(may_write), []
        self.short_evaluation_items = index.too_short if index else 0
        leaks_only = CleanSettings.model_construct(decontaminate=self.settings.decontaminate)
        for unit, part in parts:
            source = self.recipe.sources[unit.source]
            settings, own_index = (
                self.settings if source.filters else leaks_only,
                None if source.split == "validation" else index,
            )
            if settings.has_filters or own_index:
                job = FilterJob(self.store, unit.label, part, settings, self.code, own_index)
                self.keys.append(job.key)
                if cached := self.integrity.reusable(job.record_name, Filtered):
                    self.filtered[part.file.path] = cached
                else:
                    jobs.append(job)
        return jobs

    def add_filtered(self, job: FilterJob, filtered: Filtered) -> None:
        self.filtered[job.part.file.path] = filtered
        self.integrity.trust(filtered.files)

    def after_filters(self, part: Part) -> Part:
        return filtered.part if (filtered := self.filtered.get(part.file.path)) else part

    def sign_jobs(self, parts: Sequence[Loaded]) -> list[SignJob]:
        jobs = {}
        for unit, part in parts if self.settings.dedup == "near" else ():
            job = SignJob(self.store, unit.label, self.after_filters(part))
            self.keys.append(job.key)
            if cached := self.integrity.reusable(job.record_name, Signed):
                self.signed[job.part.content] = cached
            else:
                jobs[job.key] = job
        return list(jobs.values())

    def add_signed(self, job: SignJob, signed: Signed) -> None:
        self.signed[job.part.content] = signed
        self.integrity.trust(signed.files)

    def merge(self, parts: Sequence[Loaded], may_write: bool = True) -> list[Cleaned]:
        """Needs every part filtered and signed."""
        sources, split = self.recipe.sources, self.recipe.split
        order = sorted(
            range(len(parts)), key=lambda place: sources[parts[place].unit.source].split != "validation"
        )
        candidates = []
        for unit, loaded in (parts[place] for place in order):
            part, hashed = (
                self.after_filters(loaded),
                split.by == "document" and not sources[unit.source].split,
            )
            signed = self.signed.get(part.content)
            filtered = self.filtered.get(loaded.file.path)
            share = split.validation if hashed and self.settings.decontaminate else 0
            candidates.append(Candidate(unit.source, part, filtered, signed.file if signed else None, share))

        described = [
            (
                one.source,
                one.part.content,
                one.filtered and (one.filtered.verdicts.checksum, one.filtered.reasons),
                one.hashed_share,
            )
            for one in candidates
        ]
        key = digest("merge", FILTER_VERSION, described, self.settings.dedup, self.settings.similarity)
        self.keys.append(key)
        self.merged = self.integrity.reusable(f"cache/clean/{key}.json", Merged)
        if self.merged:
            drops = self.merged.drops
        elif may_write:
            self.merged = write_merge(self.store, key, Verdicts(self.store, candidates, self.settings))
            self.integrity.trust(self.merged.files)
            drops = self.merged.drops
        else:
            drops = [found for found, _ in Verdicts(self.store, candidates, self.settings).drops()]
        found = dict(zip(order, zip(candidates, drops, strict=True), strict=True))
        return [Cleaned(unit, found[place][0].part, found[place][1]) for place, (unit, _) in enumerate(parts)]

    def unchecked(self, parts: Sequence[Loaded]) -> dict[str, int]:
        """How many documents each filter had to let through."""
        counts = Counter[str]()
        for _, part in parts:
            counts.update(filtered.unchecked if (filtered := self.filtered.get(part.file.path)) else {})
        return dict(counts)

    def check_filters_applied(self, loaded: Sequence[Loaded], cleaned: Sequence[Cleaned]) -> None:
        """Refuse the two ways in which a filter does not do what was meant, and the counts would not say so."""
        dropped: dict[str, Counter[str]] = {}
        kept = Counter[str]()
        for unit, part, drops in cleaned:
            dropped.setdefault(unit.source, Counter()).update(drops.counts)
            kept[unit.source] += part.rows - sum(drops.counts.values())
        for source, counts in dropped.items():
            self._check_source_survives(source, kept[source], counts)
        self._check_conditions_tested(loaded)

    def _check_source_survives(self, source: str, kept: int, dropped: Counter[str]) -> None:
        settings, foreign = self.recipe.sources[source], dropped["gopher_stop_words"]
        by_rules = sum(count for reason, count in dropped.items() if reason.startswith(("gopher_", "c4_")))
        relied_on = (settings.weight or settings.split == "validation") and dropped.total() > dropped["empty"]
        if not kept and not foreign and (relied_on or by_rules >= ENOUGH_TO_JUDGE):
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in (+dropped).items())
            raise InputError(
                f"Cleaning would leave nothing of the source {source!r} ({reasons}). Remove the source, or "
                "set `filters: false` on it."
            )
        if foreign >= ENOUGH_TO_JUDGE and foreign > SURELY_ANOTHER_LANGUAGE * (foreign + kept):
            raise InputError(
                f"Gopher's rules are for English, and would leave {kept:,} documents of the source "
                f"{source!r}: {foreign:,} have no English stop words. Set `filters: false` on that source."
            )

    def _check_conditions_tested(self, loaded: Sequence[Loaded]) -> None:
        for one in self.settings.filters:
            tested = sum(
                self.filtered[part.file.path].tested.get(one.where or "", 0)
                for _, part in loaded
                if part.file.path in self.filtered
            )
            if (
                one.condition
                and not tested
                and self.unchecked(loaded).get(f"{one.where}, with no such value")
            ):
                raise InputError(
                    f"clean.filters: no document has a value in {one.condition['field']!r} that `{one.where}` can "
                    "be tested on. Check the field's name and type; a nested one is written as metadata.language."
                )
