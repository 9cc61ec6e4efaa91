"""Why a document is dropped, as one byte."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

FILTER_VERSION = 5  # raise it when the same documents would be dropped differently

KEPT = ""
EMPTY, CONTAMINATED, HELD_OUT = "empty", "contaminated", "held_out"
DUPLICATE, NEAR_DUPLICATE = "duplicate", "near_duplicate"
BAD_RECORD, OTHER, LANGUAGE = "bad_record", "other", "language"
TOO_LONG = "too_long"
OWN_REASONS = (KEPT, EMPTY, CONTAMINATED, HELD_OUT, DUPLICATE, NEAR_DUPLICATE, BAD_RECORD, OTHER, TOO_LONG)
MAX_REASONS = 256


def reasons_before_filters(documents: pa.Table) -> np.ndarray:
    """Return why each document has no text, or KEPT."""
    reasons = pc.coalesce(documents["no_text"], pc.if_else(documents["empty"], EMPTY, KEPT))
    return reasons.to_numpy().astype(object)


class ReasonCodes:
    """Numbers reasons as they come, from 0 for a kept document.

    A user's filter may put a number in each reason, so those past the last code are counted as `other`.
    """

    def __init__(self, reasons: Iterable[str] = ()) -> None:
        names = list(dict.fromkeys([*OWN_REASONS, *reasons]))[:MAX_REASONS]
        self._codes = {reason: code for code, reason in enumerate(names)}

    def __getitem__(self, reason: str) -> int:
        if reason not in self._codes and len(self._codes) == MAX_REASONS:
            reason = OTHER
        return self._codes.setdefault(reason, len(self._codes))

    @property
    def names(self) -> list[str]:
        return list(self._codes)
