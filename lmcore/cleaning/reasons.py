"""Why a document is dropped, as one byte."""

FILTER_VERSION = 3  # raise it when the same documents would be dropped differently

KEPT = ""
EMPTY, CONTAMINATED, HELD_OUT = "empty", "contaminated", "held_out"
DUPLICATE, NEAR_DUPLICATE = "duplicate", "near_duplicate"
BAD_RECORD, OTHER = "bad_record", "other"
OWN_REASONS = (KEPT, EMPTY, CONTAMINATED, HELD_OUT, DUPLICATE, NEAR_DUPLICATE, BAD_RECORD, OTHER)
MAX_REASONS = 256


class ReasonCodes:
    """Numbers reasons as they come, from 0 for a kept document.

    A user's filter may put a number in each reason, so those past the last code are counted as `other`.
    """

    def __init__(self) -> None:
        self._codes = {reason: code for code, reason in enumerate(OWN_REASONS)}

    def __getitem__(self, reason: str) -> int:
        if reason not in self._codes and len(self._codes) == MAX_REASONS:
            reason = OTHER
        return self._codes.setdefault(reason, len(self._codes))

    @property
    def names(self) -> list[str]:
        return list(self._codes)
