"""The terminal's side of `lmcore chat`."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from lmcore.base.terminal import printable
from lmcore.models.chatting import Conversation


def talk(conversation: Conversation, asked: Iterable[str]) -> None:
    """Print the answer to each question as its words come."""
    for question in asked:
        conversation.answer(question, lambda text: print(printable(text), end="", flush=True))
        print()


def questions() -> Iterator[str]:
    """Yield each line of standard input."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")  # which `answer` then refuses
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        print("Type a message and press Enter. Ctrl-D ends the conversation.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if question := input("\n> " if is_terminal else "").strip():
                yield question
