"""The text stages of a build: which units and shards exist already, and which are still to make."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from lmcore.dataset.integrity import Integrity
from lmcore.dataset.manifest import SourceEntry, Vocabulary
from lmcore.dataset.shards import Shard, ShardJob
from lmcore.dataset.store import Store
from lmcore.documents.files import Listing
from lmcore.documents.fingerprints import Fingerprints
from lmcore.documents.loading import LoadedUnit, LoadJob, record_name
from lmcore.documents.selection import Selection
from lmcore.documents.splits import rules_for
from lmcore.documents.units import Unit, plan_units, request_for
from lmcore.errors import InputError
from lmcore.recipe import Recipe


class TextStages:
    def __init__(
        self,
        recipe: Recipe,
        store: Store,
        listings: dict[str, Listing],
        fingerprints: Fingerprints,
        integrity: Integrity,
    ) -> None:
        self.recipe, self.store, self.listings = recipe, store, listings
        self.fingerprints, self.integrity = fingerprints, integrity
        self.loaded: dict[str, LoadedUnit] = {}  # by the unit's key
        self.shards: dict[str, Shard] = {}  # by the selection's key
        self.redone: set[str] = set()  # keys of the units on which any work was done
        self._unit_of: dict[str, Unit] = {}  # by the selection's key

    @cached_property
    def units(self) -> list[Unit]:
        """Needs every file's fingerprint."""
        return [
            unit
            for name, source in sorted(self.recipe.sources.items())
            for unit in plan_units(name, self.listings[name].files, request_for(source), self.fingerprints)
        ]

    def load_jobs(self) -> list[LoadJob]:
        skip = self.recipe.bad_records == "skip"
        for unit in self.units:
            cached = self.store.load_record(record_name(unit), LoadedUnit)
            if cached and (skip or not cached.broken) and all(map(self.integrity.intact, cached.files)):
                self.loaded[unit.key] = cached
        return [LoadJob(self.store, unit, skip) for unit in self.units if unit.key not in self.loaded]

    def add_loaded(self, job: LoadJob, loaded: LoadedUnit) -> None:
        self.loaded[job.unit.key] = loaded
        self.redone.add(job.unit.key)
        self.integrity.trust(loaded.files)

    @cached_property
    def selections(self) -> list[Selection]:
        """Needs every unit loaded."""
        for name in self.recipe.sources:
            loaded = self.loaded_of(name)
            faults = [unit.first_fault for unit in loaded if unit.first_fault]
            if faults and not any(unit.parts for unit in loaded):
                raise InputError(f"Every record of the source {name!r} is broken. The first: {faults[0]}")
        return self.select(self.units)

    def select(self, units: Sequence[Unit]) -> list[Selection]:
        selections = []
        for (source, _), group in itertools.groupby(units, lambda unit: (unit.source, unit.files[0].name)):
            parts = [(unit, part) for unit in group for part in self.loaded[unit.key].parts]
            rules = rules_for(
                [part for _, part in parts], self.recipe.split, self.recipe.sources[source].split
            )
            for (unit, part), rule in zip(parts, rules, strict=True):
                selections.append(Selection(source, unit.label, part, rule))
                self._unit_of[selections[-1].key] = unit
        return selections

    def shard_jobs(
        self, vocabulary: Vocabulary, selections: Sequence[Selection] | None = None
    ) -> list[ShardJob]:
        jobs = []
        for selection in self.selections if selections is None else selections:
            job = ShardJob(self.store, selection, vocabulary, self.recipe.tokenizer.engine)
            cached = self.store.load_record(job.record_name, Shard)
            if cached and all(map(self.integrity.intact, cached.files)):
                self.shards[selection.key] = cached
            else:
                jobs.append(job)
        return jobs

    def add_shard(self, job: ShardJob, shard: Shard) -> None:
        self.shards[job.selection.key] = shard
        self.redone.add(self.unit_of(job.selection).key)
        self.integrity.trust(shard.files)

    def unit_of(self, selection: Selection) -> Unit:
        return self._unit_of[selection.key]

    def loaded_of(self, source: str) -> list[LoadedUnit]:
        return [self.loaded[unit.key] for unit in self.units if unit.source == source]

    def ordered_shards(self) -> list[Shard]:
        return [self.shards[selection.key] for selection in self.selections]

    def cache_keys(self) -> list[str]:
        return [unit.key for unit in self.units] + [shard.key for shard in self.ordered_shards()]

    def files_redone(self) -> int:
        return len({(u.source, file.name) for u in self.units if u.key in self.redone for file in u.files})

    def account(self, name: str) -> SourceEntry:
        """Read is counted by the readers and the rest by the shards, so that a loss between them would show."""
        loaded = self.loaded_of(name)
        shards = [shard for shard in self.ordered_shards() if shard.source == name]
        broken = sum(unit.broken for unit in loaded)
        dropped = Counter(bad_record=broken)
        for shard in shards:
            dropped.update(shard.dropped)
        source = self.recipe.sources[name]
        return SourceEntry(
            read=broken + sum(part.rows for unit in loaded for part in unit.parts),
            kept=sum(shard.kept for shard in shards),
            dropped=dict(sorted((+dropped).items())),
            files=len(self.listings[name].files),
            weight=source.weight,
            split=source.split,
        )
