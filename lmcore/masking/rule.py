"""A pattern for one kind of value, with a test for what a pattern cannot say."""

from collections.abc import Callable
from typing import NamedTuple


class Candidate(NamedTuple):
    """A match, with some of its line on either side."""

    value: str
    before: str
    after: str


class Rule(NamedTuple):
    kind: str
    # For RE2, which takes linear time on any text. If it has groups, the one that matched is the value.
    # Counts such as {1,200} make it a hundred times slower, where they follow a common start.
    pattern: str
    accepts: Callable[[Candidate], bool] = lambda candidate: True
    # Shortens a value that the pattern could not tell the end of.
    trim: Callable[[Candidate], str] = lambda candidate: candidate.value
