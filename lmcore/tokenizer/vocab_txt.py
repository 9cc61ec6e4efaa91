"""vocab.txt: line N holds the token with id N, counted from 0."""

import re
from collections.abc import Mapping
from pathlib import Path

import webencodings

from lmcore.base.errors import InputError

# Whatever some reader takes for a line break or a byte-order mark.
NEEDS_ESCAPE = re.compile("[\\\\\x00-\x1f\x7f\x85\u2028\u2029\ufeff]")
ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|[nrt\\])")
ESCAPE_LETTERS = {"\\": "\\", "\n": "n", "\r": "r", "\t": "t"}
ESCAPED_CHARACTERS = {letter: character for character, letter in ESCAPE_LETTERS.items()}


def _escape(match: re.Match[str]) -> str:
    return "\\" + ESCAPE_LETTERS.get(match[0], f"u{ord(match[0]):04x}")


def format_vocab_txt(vocab: Mapping[str, int], size: int) -> str:
    lines = [""] * size
    for token, index in vocab.items():
        lines[index] = NEEDS_ESCAPE.sub(_escape, token)
    return "\n".join(lines) + "\n"


def read_vocab_txt(path: Path) -> list[str]:
    try:
        text = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except OSError as error:
        raise InputError(f"tokenizer.path: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"tokenizer.path: {path} is not UTF-8. Save it as UTF-8.") from None
    seen_on: dict[str, int] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text.rstrip("\r\n")), 1):
        token = ESCAPE.sub(lambda match: ESCAPED_CHARACTERS.get(match[1]) or chr(int(match[1][1:], 16)), line)
        if not token:
            raise InputError(f"{path}, line {number}: the line is empty. Write a line break's token as \\n.")
        if token in seen_on:
            raise InputError(
                f"{path}, line {number}: the token {token!r} is already on line {seen_on[token]}."
            )
        seen_on[token] = number
    return list(seen_on)
