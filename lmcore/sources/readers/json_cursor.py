"""A position in JSON text that arrives in chunks."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from lmcore.sources.readers.json_lines import DECODER
from lmcore.sources.readers.records import MAX_RECORD_BYTES, TOO_LARGE, UNDECODABLE, Unreadable
from lmcore.sources.readers.streams import BAD_CHARACTER

NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")
LONGEST_LITERAL = 32  # a number or escape that a chunk's end cut in two fails this close to that end


class Cursor:
    def __init__(self, chunks: Iterable[str]) -> None:
        self.chunks = iter(chunks)
        self.text = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """Return the next character that is not a space, or an empty string at the end of the file."""
        while not (match := NOT_SPACE.search(self.text, self.position)):
            self._advance(len(self.text))
            if not self._extend():
                return ""
        self._advance(match.start())
        return match[0]

    def expect(self, expected: str) -> None:
        if (actual := self.peek()) != expected:
            problem = f"expected {expected!r} but found {actual!r}" if actual else "the file is cut short"
            raise Unreadable(f"it is not valid JSON ({problem})", self.line)
        self.position += 1

    def items(self) -> Iterator[int]:
        """Stop at each item of the array that starts here. The caller reads the item."""
        self.expect("[")
        number = 0
        while self.peek() != "]":
            yield number
            number += 1
            if self.peek() != "]":
                self.expect(",")
        self.expect("]")

    def members(self) -> Iterator[str]:
        """Yield each key of the object that starts here. The caller reads the key's value."""
        self.expect("{")
        while (start := self.peek()) != "}":
            if start != '"':
                self.expect('"')
            _, key = self.value()
            self.expect(":")
            self.peek()
            yield key
            if self.peek() != "}":
                self.expect(",")
        self.expect("}")

    def entries(self) -> Iterator[int | str]:
        return self.members() if self.peek() == "{" else self.items()

    def skip(self) -> None:
        """Pass over a value, which may be far larger than a record."""
        if self.peek() not in ("{", "["):
            self.value()
        elif self.buffered_value() is None:
            for _ in self.entries():
                self.skip()

    def buffered_value(self) -> Any:
        """Read the object or array that starts here if all of it is in memory already, else return None."""
        try:
            value, end = DECODER.raw_decode(self.text, self.position)
        except (json.JSONDecodeError, RecursionError):
            return None
        self._advance(end)
        return value

    def value(self) -> tuple[int, Any]:
        """Read the value that starts here, and return its line and the value."""
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self.text) - LONGEST_LITERAL
                if (near_end or error.msg.startswith("Unterminated")) and self._extend():
                    continue
                line = self.line + self.text.count("\n", self.position, error.pos)
                if BAD_CHARACTER in self.text[self.position : error.pos + 1]:
                    raise Unreadable(UNDECODABLE, line) from None
                raise Unreadable(f"it is not valid JSON ({error.msg.removesuffix(' at')})", line) from None
            except RecursionError:
                raise Unreadable("the JSON is nested too deeply", self.line) from None
            if isinstance(value, int | float) and end > len(self.text) - 3 and self._extend():
                continue
            line = self.line
            self._advance(end)
            return line, value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _extend(self) -> bool:
        """Double the unread text, so that parsing a long value again and again stays linear."""
        unread = len(self.text) - self.position
        if unread > MAX_RECORD_BYTES:
            raise Unreadable(TOO_LARGE, self.line)
        pieces, added = [], 0
        for chunk in self.chunks:
            pieces.append(chunk)
            added += len(chunk)
            if added > min(unread, MAX_RECORD_BYTES - unread):
                break
        if added:
            self.text, self.position = "".join([self.text[self.position :], *pieces]), 0
        return added > 0
