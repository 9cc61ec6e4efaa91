"""Replacing the values that the rules find by their kind, as in [PASSWORD]."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import re2

from lmcore.masking import personal, secrets
from lmcore.masking.rule import Candidate, Rule

CONTEXT_BYTES = 120


class Mask(NamedTuple):
    kind: str
    lines_before: int  # in its text


class _Span(NamedTuple):
    start: int
    end: int
    kind: str


class Masker:
    def __init__(self, kinds: tuple[str, ...]) -> None:
        lists = ([rule for rule in rules if rule.kind in kinds] for rules in (secrets.RULES, personal.RULES))
        # One pattern for all of a list rules most texts out in one pass. One for both lists would be too large.
        self._lists = {"|".join(f"(?:{rule.pattern})" for rule in rules): rules for rules in lists if rules}

    def mask(self, text: bytes) -> tuple[bytes, list[Mask]]:
        """Return a UTF-8 text with its values masked. Line breaks stay, so that later lines keep their numbers."""
        rules = [
            rule
            for pattern, rules in self._lists.items()
            if _compiled(pattern).search(text)
            for rule in rules
        ]
        spans = [span for rule in rules for span in _find(rule, text)]
        pieces, masks = [], []
        done = lines = 0
        # Of spans that overlap, the first names the kind, and the earlier rule if both start together.
        for start, end, kind in sorted(spans, key=lambda span: span.start):
            if start >= done:
                lines += text.count(b"\n", done, start)
                masks.append(Mask(kind, lines))
                pieces += [text[done:start], f"[{kind.upper()}]".encode()]
            breaks = text.count(b"\n", max(start, done), end)
            pieces.append(b"\n" * breaks)
            lines += breaks
            done = max(done, end)
        return b"".join([*pieces, text[done:]]) if masks else text, masks

    def mask_text(self, text: str) -> tuple[str, list[Mask]]:
        masked, masks = self.mask(text.encode(errors="surrogatepass"))
        return masked.decode(errors="surrogatepass") if masks else text, masks

    def mask_within(self, value: Any, masks: list[Mask]) -> Any:
        """Mask every string in a value of JSON's kinds, and add to `masks`."""
        if isinstance(value, str):
            value, found = self.mask_text(value)
            masks += found
        elif isinstance(value, list):
            value = [self.mask_within(item, masks) for item in value]
        elif isinstance(value, dict):
            value = {key: self.mask_within(item, masks) for key, item in value.items()}
        return value

    def suspects(self, texts: pa.LargeStringArray) -> np.ndarray:
        """Return the indices of the texts that may hold a value. It is much quicker than `mask` on each."""
        found = np.zeros(len(texts), bool)
        for pattern in self._lists:
            found |= pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)
        return np.flatnonzero(found)


def _find(rule: Rule, text: bytes) -> Iterator[_Span]:
    for match in _compiled(rule.pattern).finditer(text):
        start, end = match.span(match.lastindex or 0)
        before = _decoded(text[max(0, start - CONTEXT_BYTES) : start].rpartition(b"\n")[2])
        value = rule.trim(Candidate(_decoded(text[start:end]), before, ""))
        end = start + len(value.encode())
        after = _decoded(text[end : end + CONTEXT_BYTES].partition(b"\n")[0])
        if value and rule.accepts(Candidate(value, before, after)):
            yield _Span(start, end, rule.kind)


@functools.cache
def _compiled(pattern: str) -> Any:
    return re2.compile(pattern.encode())


@functools.cache
def masker_for(kinds: tuple[str, ...]) -> Masker:
    return Masker(kinds)


def _decoded(text: bytes) -> str:
    return text.decode(errors="ignore")
