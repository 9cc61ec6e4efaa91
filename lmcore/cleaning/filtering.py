"""Filtering one part: by language, by the recipe's filters in order, by length, and then for leaks."""

import pkgutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import as_array
from lmcore.base.errors import InputError
from lmcore.base.hashing import digest
from lmcore.cleaning import custom, leaks
from lmcore.cleaning.code import is_code
from lmcore.cleaning.english import as_numpy, may_be_english
from lmcore.cleaning.language import UNKNOWN, languages_of
from lmcore.cleaning.reasons import (
    CONTAMINATED,
    FILTER_VERSION,
    KEPT,
    LANGUAGE,
    TOO_LONG,
    ReasonCodes,
    reasons_before_filters,
)
from lmcore.cleaning.rules import RULES
from lmcore.cleaning.settings import CleanSettings, Filter
from lmcore.cleaning.user_code import Code, load_function
from lmcore.documents.parts import Part, PartJob, metadata_column, read_part, with_text, write_parts
from lmcore.storage.jobs import JobResult
from lmcore.storage.store import Store, StoredFile

NOT_ENGLISH = "English rules, in another script"


class Filtered(JobResult):
    part: Part  # the one that was loaded, unless a filter rewrote text
    verdicts: StoredFile  # a byte for each row: its index in `reasons`
    reasons: list[str]
    unchecked: dict[str, int]  # documents that a filter could not judge, by why
    tested: dict[str, int]  # documents that each condition could be tested on
    languages: dict[str, int]  # documents in each, kept or not
    kept_media_sets: list[int]  # those of the part that a remaining sample shows


@dataclass(frozen=True)
class FilterJob(PartJob[Filtered]):
    name, folder, result_type = "filter", "clean", Filtered

    settings: CleanSettings
    code: dict[str, Code]  # of the users' functions
    leak_index: leaks.Index | None

    @cached_property
    def key(self) -> str:
        filters = [(filter.rule, filter.where, filter.function) for filter in self.settings.filters]
        code = [(code.source, code.helpers, code.libraries) for code in self.code.values()]
        limits = self.settings.min_chars, self.settings.max_chars, self.settings.language
        index = self.leak_index.file.checksum if self.leak_index else None
        return digest(FILTER_VERSION, self.part.file.path, self.part.content, limits, filters, code, index)

    def run(self, store: Store) -> Filtered:
        chain = _FilterChain(self, store)
        part = self.part
        if any(filter.may_rewrite for filter in self.settings.filters) and part.is_of_text:
            (rewritten,) = write_parts(store, self.file(""), chain.rewritten_batches(), float("inf"))
            if rewritten.content == part.content:
                store.remove(rewritten.file.path)
            else:
                part = rewritten
        else:
            for batch in read_part(store, part):
                chain.apply(batch)
        store.write(self.file(".pack"), bytes(chain.verdicts))
        return Filtered(
            part=part,
            verdicts=store.describe(self.file(".pack")),
            reasons=chain.codes.names,
            unchecked=+chain.unchecked,
            tested=+chain.tested,
            languages=chain.languages,
            kept_media_sets=sorted(chain.media_sets),
        )


class _FilterChain:
    """Runs a job's filters on one batch after another, and gathers their verdicts."""

    def __init__(self, job: FilterJob, store: Store) -> None:
        self.job, self.store = job, store
        self.codes, self.verdicts = ReasonCodes(), bytearray()
        self.unchecked, self.tested, self.languages = Counter[str](), Counter[str](), Counter[str]()
        self.media_sets: set[int] = set()

    def rewritten_batches(self) -> Iterator[pa.Table]:
        for batch in read_part(self.store, self.job.part):
            yield with_text(batch, self.apply(batch))

    def apply(self, batch: pa.Table) -> pa.Array:
        """Record a batch's verdicts, and return its new text. A filter sees only what those before it kept."""
        settings, text = self.job.settings, as_array(batch["text"])
        reasons = reasons_before_filters(batch)
        if settings.language:
            self._check_language(batch, reasons)
        english = None
        for filter in settings.filters:
            rows = reasons == KEPT
            if filter.rule and RULES[filter.rule].english_only:
                if english is None:
                    english = may_be_english(text)
                    self.unchecked[NOT_ENGLISH] += int((rows & ~english).sum())
                rows &= english
            if filter.rule and (kind := RULES[filter.rule].only_for):
                rows &= is_code(batch) == (kind == "code")
            if not rows.any():
                continue
            reasons[rows], new_text = self._run_filter(filter, batch, text, rows)
            if new_text is not None:  # a dropped document keeps its text, so that it can be looked at
                kept = reasons == KEPT
                text = pc.replace_with_mask(text, rows & kept, new_text.filter(kept[rows]))
                if not self.job.part.is_of_text and not text.equals(as_array(batch["text"])):
                    raise self._cannot_rewrite(filter)

        lengths = as_numpy(pc.utf8_length(text))
        reasons[(reasons == KEPT) & (lengths < (settings.min_chars or 0))] = "too_short"
        reasons[(reasons == KEPT) & (lengths > (settings.max_chars or np.inf))] = TOO_LONG
        if self.job.part.has_samples:  # before the check for leaks, which may yet spare a held-out sample
            self.media_sets.update(batch["media_set"].to_numpy()[reasons == KEPT].tolist())
        if self.job.leak_index:
            reasons[(reasons == KEPT) & leaks.leaking(self.store, self.job.leak_index, text)] = CONTAMINATED
        self.verdicts.extend(self.codes[reason] for reason in reasons)
        return text

    def _cannot_rewrite(self, filter: Filter) -> InputError:
        part = self.job.part
        what, way_out = "a vision sample", "vision.filters"
        if part.has_chats or part.has_pairs:
            what = "a pair" if part.has_pairs else "a conversation"
            way_out = f"set `filters: false` on the source {self.job.unit.source!r}"
        return InputError(
            f"The filter {filter.name} rewrote {what}, which it can only keep or drop. Remove the filter, or {way_out}."
        )

    def _check_language(self, batch: pa.Table, reasons: np.ndarray) -> None:
        """Mark the documents that are in a language that is not listed. Source code is in none."""
        rows = np.flatnonzero((reasons == KEPT) & ~is_code(batch))
        codes = languages_of(as_array(batch["text"]).take(rows))
        self.languages.update(codes.tolist())
        reasons[rows[~np.isin(codes, [*self.job.settings.language, UNKNOWN])]] = LANGUAGE

    def _run_filter(
        self, filter: Filter, batch: pa.Table, text: pa.Array, rows: np.ndarray
    ) -> tuple[np.ndarray, pa.Array | None]:
        """Return the reason to drop each of `rows`, and their new texts if the filter rewrites."""
        if condition := filter.condition:
            values = as_array(batch[metadata_column(condition["field"])]).filter(rows)
            fails, untested = custom.check_condition(condition, values)
            self.unchecked[f"{filter.name}, with no such value"] += int(untested.sum())
            self.tested[filter.name] += int((~untested).sum())
            return np.where(fails, condition["field"], KEPT), None
        if filter.function:
            function = load_function(filter, self.job.code[filter.function])
            return custom.call_function(filter, function, text.filter(rows))
        rule = RULES[filter.name]
        result = pkgutil.resolve_name(rule.function)(text.filter(rows), **rule.options)
        return result if rule.rewrites else (result, None)
