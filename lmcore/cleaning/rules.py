"""The filters that a recipe can name. To add one, write its function and give it an entry in RULES."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Rule:
    """A function from an Arrow array of texts to a NumPy array of reasons to drop them, with "" for keep.

    One that `rewrites` returns a pair: the reasons, and an Arrow array of the new texts.
    """

    function: str  # as module:name. It is imported on first use, so that loading a recipe stays quick
    options: Mapping[str, object] = field(default_factory=dict)  # its keyword arguments
    rewrites: bool = False
    english_only: bool = False  # so text in other scripts is kept, and counted as unchecked
    # It then leaves documents of the other kind alone.
    only_for: Literal["code", "prose"] | None = None


RULES = {
    "gopher": Rule("lmcore.cleaning.gopher:judge", english_only=True),
    "gopher_quality": Rule("lmcore.cleaning.gopher:judge", {"repetition": False}, english_only=True),
    "gopher_repetition": Rule("lmcore.cleaning.gopher:judge", {"quality": False}, english_only=True),
    "c4": Rule("lmcore.cleaning.c4:clean", rewrites=True, english_only=True),
    "docs": Rule("lmcore.cleaning.documentation:judge", only_for="prose"),
    "code": Rule("lmcore.cleaning.code:judge", only_for="code"),
}
