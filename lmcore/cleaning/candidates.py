"""A part as the merge sees it, and what is dropped from it whatever the other parts hold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lmcore.base.hashing import digest
from lmcore.cleaning.filtering import Filtered
from lmcore.cleaning.reasons import BAD_RECORD, CONTAMINATED, HELD_OUT, ReasonCodes, reasons_before_filters
from lmcore.documents.parts import Part, read_column, read_part
from lmcore.documents.splits import SplitRule, validation_starts
from lmcore.storage.store import Store, Stored, StoredFile
from lmcore.vision.media import StoredMedia

DROPPED_ROW = np.dtype("<i4")


class Drops(Stored):
    """One part's dropped rows."""

    start: int  # in the merge's file of rows
    counts: dict[str, int]
    digest: str
    rewritten: int  # of the rows that stay


class Candidate(NamedTuple):
    """A part, with all that the merge needs to know about it."""

    source: str
    loaded: Part
    filtered: Filtered | None
    signatures: StoredFile | None
    rule: SplitRule
    media: Sequence[StoredMedia | str] = ()  # for each of the part's `media`: its pixels, or why it has none

    @property
    def part(self) -> Part:
        """The part with its text as the filters left it."""
        return self.filtered.part if self.filtered else self.loaded

    def row_hashes(self, store: Store) -> np.ndarray:
        """Return hashes that are equal for exact copies. Samples are copies only if their pixels are too."""
        hashes = read_column(store, self.part, "text_hash")
        if not self.part.has_samples:
            return hashes
        pixels = [
            item if isinstance(item, str) else (item.source_hash, item.pixel_hash) for item in self.media
        ]
        of_sets = [
            int(digest([pixels[n] for n in indices])[:16], 16) if indices else 0
            for indices in self.part.media_sets
        ]
        return hashes ^ np.array(of_sets, np.uint64)[read_column(store, self.part, "media_set")]

    def reason_names(self, store: Store) -> list[str]:
        """Return the reasons that its filters or its readers gave."""
        if self.filtered:
            return self.filtered.reasons
        return self._without_text(store).dictionary.to_pylist() if self.part.empty else []

    def own_reasons(self, store: Store, codes: ReasonCodes) -> np.ndarray:
        """Return a code for each row, which is 0 unless the row is dropped by itself."""
        reasons = np.zeros(self.part.rows, np.uint8)
        if self.filtered:
            own_codes = np.array([codes[name] for name in self.filtered.reasons], np.uint8)
            reasons = own_codes[np.frombuffer(store.read(self.filtered.verdicts.path), np.uint8)]
            # Only training documents can leak an evaluation set.
            if (contaminated := reasons == codes[CONTAMINATED]).any():
                reasons[contaminated & (validation_starts(store, self.part, self.rule) == 0)] = 0
        elif self.part.empty:
            names = self._without_text(store)
            reasons = np.array([codes[name] for name in names.dictionary.to_pylist()], np.uint8)[
                names.indices
            ]
        if self.part.has_samples:
            reasons = np.where(reasons == 0, self._reasons_by_media(store, codes), reasons)
        return reasons

    def drops(self, store: Store, reasons: np.ndarray, codes: ReasonCodes) -> Drops:
        """Describe the rows that `reasons` drop, as if they came first in the merge's file."""
        dropped, names = np.flatnonzero(reasons).astype(DROPPED_ROW), codes.names
        counts = {
            names[code]: int(count) for code, count in enumerate(np.bincount(reasons[dropped])) if count
        }
        rewritten = 0
        if self.part != self.loaded:
            before, after = (read_column(store, part, "text_hash") for part in (self.loaded, self.part))
            rewritten = int(np.count_nonzero((before != after) & (reasons == 0)))
        checksum = xxhash.xxh3_128_hexdigest(dropped.tobytes())
        return Drops(start=0, counts=counts, digest=checksum, rewritten=rewritten)

    def _without_text(self, store: Store) -> pa.DictionaryArray:
        rows = pa.concat_tables(read_part(store, self.part, ["empty", "no_text"]))
        return pa.array(reasons_before_filters(rows), pa.string()).dictionary_encode()

    def _reasons_by_media(self, store: Store, codes: ReasonCodes) -> np.ndarray:
        """Mark the samples whose media cannot be used, and those that would put a picture in both splits."""
        of_sets = np.zeros(len(self.part.media_sets), np.uint8)
        for number, indices in enumerate(self.part.media_sets):
            if any(isinstance(self.media[index], str) for index in indices):
                of_sets[number] = codes[BAD_RECORD]
            elif self.rule.by_media[number] is None:
                of_sets[number] = codes[HELD_OUT]
        return of_sets[read_column(store, self.part, "media_set")]
