"""Tokenizing a part as soon as it is loaded, where the other parts are unlikely to change what is kept of it.

The later stages still decide. They find the shard in the cache if they agree, and make another if they do not.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lmcore.cleaning.candidates import Candidate
from lmcore.cleaning.reasons import ReasonCodes
from lmcore.cleaning.selection import Selection
from lmcore.dataset.manifest import Vocabulary
from lmcore.documents.kept_fields import FieldType
from lmcore.documents.loading import LoadJob
from lmcore.documents.parts import Part
from lmcore.documents.splits import rules_for
from lmcore.preparation.build import Build
from lmcore.preparation.token_shards import TokenizeJob
from lmcore.sources.settings import Source, Split, SplitSettings
from lmcore.sources.units import Unit
from lmcore.storage.jobs import JobResult
from lmcore.storage.store import Store
from lmcore.tokenizer.settings import Engine

MIN_UNIT_BYTES = 1 << 20  # a smaller one is read again in no time


class Tokenizing(NamedTuple):
    vocabulary: Vocabulary
    engine: Engine
    fields: Mapping[str, FieldType]
    split: SplitSettings
    pinned: Split | None


def tokenizing_at_once(build: Build, source: Source, unit: Unit) -> Tokenizing | None:
    """Return how to tokenize a unit while it is loaded, or None if that has to wait for the other stages."""
    recipe, clean = build.recipe, build.recipe.clean
    if not build.vocabulary or unit.size < MIN_UNIT_BYTES:
        return None
    if clean.dedup != "none" or clean.has_filters or clean.decontaminate or recipe.evaluate:
        return None
    if recipe.split.by == "tail" or any(other.keep for other in recipe.sources.values()):
        return None
    fields = build.previous.kept_fields if build.previous else {}  # a crawl's pages keep their URLs
    return Tokenizing(build.vocabulary, recipe.tokenizer.engine, fields, recipe.split, source.split)


@dataclass(frozen=True)
class LoadAndTokenizeJob(LoadJob):
    name = "load and tokenize"

    tokenizing: Tokenizing

    def use_part(self, store: Store, part: Part) -> list[JobResult]:
        vocabulary, engine, fields, split, pinned = self.tokenizing
        (rule,) = rules_for([part], split, pinned)
        candidate, codes = Candidate(self.unit.source, part, None, None, rule), ReasonCodes()
        drops = candidate.drops(store, candidate.own_reasons(store, codes), codes)
        job = TokenizeJob(
            Selection(self.unit, part, part.file, rule, drops, None), vocabulary, engine, fields
        )
        return [] if store.exists(job.record_name) else [job.execute(store)]
