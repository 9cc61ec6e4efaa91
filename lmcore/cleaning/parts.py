"""What cleaning does to each part alone, and caches: filtering it, and signing it for near duplicates."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmcore.base.arrays import single
from lmcore.base.hashing import digest
from lmcore.cleaning import c4, custom, gopher, leaks
from lmcore.cleaning.english import as_numpy, may_be_english
from lmcore.cleaning.minhash import signatures
from lmcore.cleaning.reasons import CONTAMINATED, EMPTY, ReasonCodes
from lmcore.cleaning.settings import CleanSettings, Filter
from lmcore.cleaning.user_code import Code, load_function
from lmcore.documents.loading import Part, metadata_column, read_part, table_of, write_parts
from lmcore.storage.store import Store, Stored, StoredFile

FILTER_VERSION = SIGNATURE_VERSION = 2  # raise one when the same documents would give another result
NOT_ENGLISH = "English rules, in another script"


class Filtered(Stored):
    part: Part  # another than the one loaded, if a filter rewrites text
    verdicts: StoredFile  # a byte for each row: its place in `reasons`
    reasons: list[str]
    unchecked: dict[str, int]
    tested: dict[str, int]  # by condition

    @property
    def files(self) -> list[StoredFile]:
        return [self.part.file, self.verdicts]


class Signed(Stored):
    file: StoredFile

    @property
    def files(self) -> list[StoredFile]:
        return [self.file]


@dataclass(frozen=True)
class PartJob(ABC):
    store: Store
    label: str
    part: Part

    @property
    @abstractmethod
    def key(self) -> str: ...

    @property
    def record_name(self) -> str:
        return f"cache/clean/{self.key}.json"

    @property
    def size(self) -> int:
        return self.part.text_bytes


class MinHashJob(PartJob):
    @property
    def key(self) -> str:
        return digest("signatures", SIGNATURE_VERSION, self.part.content)


@dataclass(frozen=True)
class FilterJob(PartJob):
    settings: CleanSettings
    code: dict[str, Code]  # by function
    leak_index: leaks.Index | None

    @cached_property
    def key(self) -> str:
        settings = self.settings
        filters = [(one.rule, one.where, one.function) for one in settings.filters]
        code = [(one.source, one.helpers, one.libraries) for one in self.code.values()]
        index = self.leak_index and self.leak_index.checksum
        return digest(
            FILTER_VERSION,
            self.part.file.path,
            self.part.content,
            settings.min_chars,
            settings.max_chars,
            filters,
            code,
            index,
        )


def sign_part(job: MinHashJob) -> Signed:
    name = f"cache/clean/{job.key}.pack"
    with job.store.create(name) as file:
        for batch in read_part(job.store, job.part, ["text", "text_hash"]):
            file.write(signatures(single(batch["text"]), batch["text_hash"].to_numpy()).data)
    signed = Signed(file=job.store.describe(name))
    job.store.save_record(job.record_name, signed)
    return signed


def filter_part(job: FilterJob) -> Filtered:
    codes, verdicts, unchecked, tested = ReasonCodes(), bytearray(), Counter[str](), Counter[str]()

    def filtered() -> Iterator[pa.Table]:
        for batch in read_part(job.store, job.part):
            reasons, text = _filter_batch(job, batch, unchecked, tested)
            verdicts.extend(codes[reason] for reason in reasons)
            yield table_of(single(batch["path"]), batch["line"].to_numpy(), text) if rewrites else batch

    part, rewrites = job.part, any(one.rule == "c4" or one.function for one in job.settings.filters)
    if rewrites:
        (part,) = write_parts(job.store, f"cache/clean/{job.key}", filtered(), float("inf"))
        if part.content == job.part.content:
            job.store.remove(part.file.path)
            part = job.part
    else:
        for _ in filtered():
            pass
    name = f"cache/clean/{job.key}.pack"
    job.store.write(name, bytes(verdicts))
    result = Filtered(
        part=part,
        verdicts=job.store.describe(name),
        reasons=codes.names,
        unchecked=+unchecked,
        tested=+tested,
    )
    job.store.save_record(job.record_name, result)
    return result


def _filter_batch(
    job: FilterJob, batch: pa.Table, unchecked: Counter[str], tested: Counter[str]
) -> tuple[np.ndarray, pa.Array]:
    """Each row's reason to go, or "", and the text. A filter sees only what those before it have left."""
    settings, text = job.settings, single(batch["text"])
    reasons = np.where(batch["empty"].to_numpy(), EMPTY, "").astype(object)
    english = None
    for one in settings.filters:
        chosen = reasons == ""
        if one.rule:
            if english is None:
                english = may_be_english(text)
                unchecked[NOT_ENGLISH] += int((chosen & ~english).sum())
            chosen &= english
        if not chosen.any():
            continue
        if one.condition:
            values = single(batch[metadata_column(one.condition["field"])]).filter(chosen)
            fails, untested = custom.check_condition(one.condition, values)
            reasons[chosen] = np.where(fails, one.condition["field"], "")
            unchecked[f"{one.where}, with no such value"] += int(untested.sum())
            tested[one.where or ""] += int((~untested).sum())
        else:
            found, cleaned = _apply(job, one, text.filter(chosen))
            reasons[chosen] = found
            if cleaned is not None:  # a dropped document keeps its text, so that it can be looked at
                text = pc.replace_with_mask(text, chosen & (reasons == ""), cleaned.filter(found == ""))

    lengths = as_numpy(pc.utf8_length(text))
    reasons[(reasons == "") & (lengths < (settings.min_chars or 0))] = "too_short"
    reasons[(reasons == "") & (lengths > (settings.max_chars or np.inf))] = "too_long"
    if job.leak_index:
        reasons[(reasons == "") & leaks.leaking(job.store, job.leak_index, text)] = CONTAMINATED
    return reasons, text


def _apply(job: FilterJob, one: Filter, text: pa.LargeStringArray) -> tuple[np.ndarray, pa.Array | None]:
    """Return each document's reason to go, or "", and the new texts if the filter rewrites any."""
    if one.function:
        return custom.call_function(one, load_function(one, job.code[one.function]), text)
    if one.rule == "c4":
        return c4.clean(text)
    quality, repetition = one.rule != "gopher_repetition", one.rule != "gopher_quality"
    return gopher.judge(text, quality, repetition), None
