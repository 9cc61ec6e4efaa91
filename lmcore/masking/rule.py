"""A pattern for one kind of value, with a test for what a pattern cannot say."""

from collections.abc import Callable, Iterable
from typing import NamedTuple


class Candidate(NamedTuple):
    """A value, with some of its line on either side."""

    value: str
    before: str
    after: str


class Rule(NamedTuple):
    kind: str
    # For RE2, which takes linear time on any text. If it has groups, the one that matched is the value.
    # Counts such as {1,200} make it a hundred times slower, where they follow a common start.
    pattern: str
    accepts: Callable[[Candidate], bool] = lambda candidate: True
    # For a pattern that finds only a name: given the text and the match's end, yields each value's start and end.
    locate: Callable[[bytes, int], Iterable[tuple[int, int]]] | None = None
