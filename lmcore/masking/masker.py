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
from lmcore.masking.settings import PERSONAL_KINDS, SECRET_KINDS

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

    def mask_within(self, value: Any, masks: list[Mask], key: str = "") -> Any:
        """Mask all through a value of JSON's kinds, and add to `masks`. `key` is the name that it stands under."""
        if isinstance(value, list):
            return [self.mask_within(item, masks, key) for item in value]
        if isinstance(value, dict):
            return {
                self.mask_within(name, masks): self.mask_within(item, masks, name)
                for name, item in value.items()
            }
        if not isinstance(value, str | int):
            return value
        # The name may be all that gives a password away, so the two are judged as a line of settings.
        start, end = (f'{key}: "', '"') if key.isidentifier() else ("", "")
        masked, found = self.mask_text(f"{start}{value}{end}")
        masks += found
        return masked.removeprefix(start).removesuffix(end) if found else value

    def suspects(self, texts: pa.LargeStringArray) -> np.ndarray:
        """Return the indices of the texts that may hold a value. It is much quicker than `mask` on each."""
        found = np.zeros(len(texts), bool)
        for pattern in self._lists:
            found |= pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)
        return np.flatnonzero(found)


def _find(rule: Rule, text: bytes) -> Iterator[_Span]:
    for match in _compiled(rule.pattern).finditer(text):
        spans = rule.locate(text, match.end()) if rule.locate else [match.span(match.lastindex or 0)]
        for start, end in spans:
            before = text[max(0, start - CONTEXT_BYTES) : start].rpartition(b"\n")[2]
            after = text[end : end + CONTEXT_BYTES].partition(b"\n")[0]
            if start < end and rule.accepts(Candidate(*map(_decoded, (text[start:end], before, after)))):
                yield _Span(start, end, rule.kind)


@functools.cache
def _compiled(pattern: str) -> Any:
    return re2.compile(pattern.encode())


@functools.cache
def masker_for(kinds: tuple[str, ...]) -> Masker:
    return Masker(kinds)


def mask_message(message: str) -> str:
    """Mask every kind of value in a message about a file, which may quote it."""
    return masker_for(SECRET_KINDS + PERSONAL_KINDS).mask_text(message)[0]


def _decoded(text: bytes) -> str:
    return text.decode(errors="ignore")
