"""Finding the answers in a rendered conversation, with any template.

An answer is what the template adds to the prompt that it gives for that turn. Some templates rewrite earlier turns as
the conversation grows, as Qwen3's drops their reasoning. An answer that is rewritten later gets a sample of its own.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from lmcore.chat.messages import Chat, Message
from lmcore.chat.template import TAG_END, TAG_START, ChatTemplate, without_tags
from lmcore.chat.values import RowError


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # the start and end of each, in characters
    turns: int  # how many of the conversation's messages it has


class DropsData(Exception):
    """The template leaves a part of a conversation out. The message names the part."""


def render_samples(template: ChatTemplate, control: re.Pattern[str], chat: Chat) -> list[Rendered]:
    """Return a conversation's samples. `control` matches the tokenizer's control tokens."""
    messages, tools = chat
    samples: list[Rendered] = []
    for index in chat.answers:
        prompt = without_tags(template.render(messages[:index], tools, for_an_answer=True))
        tagged = template.render(messages[: index + 1], tools)
        text = without_tags(tagged)
        start = len(prompt) if text.startswith(prompt) else _shared_start(prompt, text, control)
        span = _tagged_span(tagged, start) or (start, _end_of_answer(template, control, text, start))
        if span[0] >= span[1]:
            raise RowError("the chat template shows nothing of an answer")
        # DeepSeek's template, for one, cuts an answer's text at </think>.
        if not all(
            text.find(word, min(start, span[0])) >= 0 for word in _first_words(messages[index]["content"])
        ):
            raise DropsData("start of an answer, such as its reasoning")
        earlier = samples.pop().answers if samples and _goes_on(samples[-1], text) else []
        samples.append(Rendered(text, [*earlier, span], index + 1))
    # What follows the last answer gets no loss, but is not lost.
    if samples and samples[-1].turns < len(messages):
        text = without_tags(template.render(messages, tools))
        if _goes_on(samples[-1], text):
            samples[-1] = Rendered(text, samples[-1].answers, len(messages))
    return samples


def _first_words(text: str) -> list[str]:
    return re.findall(r"\w+", re.sub(r"<[^<>]*>", " ", text[:200]).partition("<")[0])


def _goes_on(sample: Rendered, text: str) -> bool:
    return text.startswith(sample.text[: sample.answers[-1][1]])


def _shared_start(prompt: str, text: str, control: re.Pattern[str]) -> int:
    """Return where a prompt and its turn part, as they do if the prompt opens a <think> that the answer lacks."""
    shared = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 (these are not paths)
    return next(
        (token.start() for token in control.finditer(text) if token.start() < shared < token.end()), shared
    )


def _tagged_span(tagged: str, start: int) -> tuple[int, int] | None:
    """Return what the template's own tags mark from `start` on, in the text without them."""
    spans = []
    for number, match in enumerate(re.finditer(f"{TAG_START}[^{TAG_END}]*{TAG_END}", tagged)):
        spans.append((match.start() - 2 * number, match.end() - 2 * number - 2))
    own = [span for span in spans if span[1] > start]
    return (own[0][0], own[-1][1]) if own else None


def _end_of_answer(template: ChatTemplate, control: re.Pattern[str], text: str, start: int) -> int:
    """Return the end of the token that ends the turn. A line break or the end of the text may follow it."""
    usual = control.search(template.turn_ending)
    if usual and (found := text.rfind(usual[0], start)) >= 0:
        return found + len(usual[0])
    tokens = list(control.finditer(text, start))  # a tool call may end with a token of its own
    return tokens[-1].end() if tokens and not text[tokens[-1].end() :].strip() else len(text.rstrip())


def mark(number: int) -> str:
    """Return a text that stands for a message's, and that no template has."""
    return f"Mark{number}x7QzJ"


def check_nothing_is_dropped(template: ChatTemplate, chat: Chat) -> None:
    """Render a conversation of the same form with a mark for each part, and raise DropsData if one is missing."""
    parts: list[tuple[str, int]] = []  # what each mark stands for, and in which message

    def marked(part: str, index: int) -> str:
        parts.append((part, index))
        return mark(len(parts) - 1)

    def stand_in(message: Message, index: int) -> Message:
        copy = message.copy()
        if message["content"].strip():
            beside = "text beside a tool call" if "tool_calls" in message else None
            copy["content"] = marked(beside or PARTS[message["role"]], index)
        if "reasoning" in message:
            copy["reasoning"] = marked("reasoning", index)
        if "tool_calls" in message:
            copy["tool_calls"] = [
                {**call, "arguments": {"key": marked("tool calls", index)}} for call in message["tool_calls"]
            ]
        return copy

    messages = [stand_in(message, index) for index, message in enumerate(chat.messages)]
    tools = [
        tool | {"function": tool["function"] | {"description": marked("list of tools", 0)}}
        for tool in chat.tools
    ]
    for last in chat.answers:
        text = template.render(messages[: last + 1], tools)
        if missing := list(dict.fromkeys(_missing(parts, last, text))):
            raise DropsData(" and the ".join(missing))


PARTS = {"system": "system turn", "user": "user's turn", "assistant": "answer", "tool": "tool's result"}


def _missing(parts: list[tuple[str, int]], last: int, text: str) -> Iterator[str]:
    for number, (part, index) in enumerate(parts):
        # A model is meant to see no earlier turn's thoughts.
        is_needed = index == last or (index < last and part not in ("reasoning", "text beside a tool call"))
        if is_needed and mark(number) not in text:
            yield part
