"""The text stages of a build: which units and shards exist already, and which are still to make."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from lmcore.base.errors import InputError
from lmcore.cleaning.selection import Selection
from lmcore.dataset.manifest import SourceEntry, Vocabulary
from lmcore.documents.loading import LoadedUnit, LoadJob, record_name
from lmcore.preparation.cleaning import Cleaned, Cleaning, Loaded
from lmcore.preparation.cleaning_checks import check_outcome
from lmcore.preparation.shards import Shard, ShardJob
from lmcore.sources.files import Listing
from lmcore.sources.readers import never_found
from lmcore.sources.units import Unit, plan_units
from lmcore.storage.store import StoredFile


class TextStages:
    def __init__(self, listings: dict[str, Listing], cleaning: Cleaning) -> None:
        self.listings, self.cleaning = listings, cleaning
        self.recipe, self.store, self.integrity = cleaning.recipe, cleaning.store, cleaning.integrity
        self.loaded: dict[str, LoadedUnit] = {}  # by the unit's key
        self.selections: list[Selection] = []
        self.shards: dict[str, Shard] = {}  # by the selection's key
        self.redone: set[str] = set()  # keys of the units on which any work was done
        self._unit_of: dict[str, Unit] = {}  # by the selection's key

    @cached_property
    def units(self) -> list[Unit]:
        """Needs every file's fingerprint."""
        return [
            unit
            for name, listing in self.listings.items()
            for unit in plan_units(
                name, listing.files, self.recipe.request_for(name), self.cleaning.fingerprints
            )
        ]

    def load_jobs(self) -> list[LoadJob]:
        skip = self.recipe.bad_records == "skip"
        records = self.integrity.reusable(map(record_name, self.units), LoadedUnit)
        for unit, cached in zip(self.units, records, strict=True):
            if cached and (skip or not cached.broken):
                self.loaded[unit.key] = cached
        return [LoadJob(self.store, unit, skip) for unit in self.units if unit.key not in self.loaded]

    def add_loaded(self, job: LoadJob, loaded: LoadedUnit) -> None:
        self.loaded[job.unit.key] = loaded
        self.redone.add(job.unit.key)
        self.integrity.trust(loaded.files)

    @property
    def parts(self) -> list[Loaded]:
        return [
            Loaded(unit, part)
            for unit in self.units
            if unit.key in self.loaded
            for part in self.loaded[unit.key].parts
        ]

    def settle_selections(self) -> None:
        """Needs every unit loaded, and the merge done."""
        for name in self.recipe.sources:
            loaded = self._loaded_of(name)
            faults = [unit.first_fault for unit in loaded if unit.first_fault]
            if faults and not any(unit.parts for unit in loaded):
                raise InputError(f"Every record of the source {name!r} is broken. The first: {faults[0]}")
            if reason := never_found([fields for unit in loaded for fields in unit.absent.values()]):
                raise InputError(f"In the source {name!r}, {reason}.")
        cleaned = self.cleaning.cleaned(self.parts)
        check_outcome(self.recipe, cleaned, self.cleaning.filtered.values())
        self.select(cleaned)

    def select(self, cleaned: Sequence[Cleaned]) -> None:
        rows_file = self.cleaning.merged.rows.path if self.cleaning.merged else ""
        self.selections = []
        for unit, part, rule, drops in cleaned:
            self.selections.append(Selection(unit.source, unit.label, part, rule, drops, rows_file))
            self._unit_of[self.selections[-1].key] = unit

    def shard_jobs(self, vocabulary: Vocabulary) -> list[ShardJob]:
        jobs = [
            ShardJob(self.store, one, vocabulary, self.recipe.tokenizer.engine) for one in self.selections
        ]
        records = self.integrity.reusable((job.record_name for job in jobs), Shard)
        self.shards = {job.selection.key: cached for job, cached in zip(jobs, records, strict=True) if cached}
        return [job for job in jobs if job.selection.key not in self.shards]

    def add_shard(self, job: ShardJob, shard: Shard) -> None:
        self.shards[job.selection.key] = shard
        self.redone.add(self.unit_of(job.selection).key)
        self.integrity.trust(shard.files)

    def unit_of(self, selection: Selection) -> Unit:
        return self._unit_of[selection.key]

    def _loaded_of(self, source: str) -> list[LoadedUnit]:
        return [self.loaded[unit.key] for unit in self.units if unit.source == source]

    def missing_fields(self) -> dict[str, list[str]]:
        """Return, for each field of `text`, the files in which no record has it. It may go by another name there."""
        lacks: dict[tuple[str, str], bool] = {}
        for unit in self.units:
            for name, fields in self.loaded[unit.key].absent.items():
                for field, message in fields.items():
                    place = field, f"{unit.source}: {name}"
                    lacks[place] = lacks.get(place, True) and bool(message)  # a file may be several units
        missing: dict[str, list[str]] = {}
        for (field, file), lacking in lacks.items():
            if lacking:
                missing.setdefault(field, []).append(file)
        return missing

    def ordered_shards(self) -> list[Shard]:
        return [self.shards[selection.key] for selection in self.selections]

    def set_aside(self) -> list[StoredFile]:
        return [file for unit in self.units if (file := self.loaded[unit.key].broken_file)]

    def cache_keys(self) -> list[str]:
        return (
            [unit.key for unit in self.units]
            + self.cleaning.keys
            + [shard.key for shard in self.ordered_shards()]
        )

    def files_redone(self) -> int:
        return len({(u.source, file.name) for u in self.units if u.key in self.redone for file in u.files})

    def account(self, name: str) -> SourceEntry:
        """Each count comes from another stage, so that a loss between them would show."""
        loaded, source = self._loaded_of(name), self.recipe.sources[name]
        broken = sum(unit.broken for unit in loaded)
        drops = [selection.drops for selection in self.selections if selection.source == name]
        dropped = Counter(bad_record=broken)
        for of_a_part in drops:
            dropped.update(of_a_part.counts)
        return SourceEntry(
            read=broken + sum(part.rows for unit in loaded for part in unit.parts),
            kept=sum(shard.kept for shard in self.ordered_shards() if shard.source == name),
            dropped=dict(sorted((+dropped).items())),
            unchecked=self.cleaning.unchecked([one for one in self.parts if one.unit.source == name]),
            rewritten=sum(of_a_part.rewritten for of_a_part in drops),
            files=len(self.listings[name].files),
            weight=source.weight,
            split=source.split,
        )
