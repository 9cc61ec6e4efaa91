"""A model's chat template, rendered as transformers renders it, but in any process without loading transformers."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lmcore.base.errors import InputError
from lmcore.chat.messages import REASONING_KEYS, Message
from lmcore.chat.values import RowError

PINNED_DATE = datetime(2024, 7, 26)  # Llama's own default. Today's date would change the shards every night
# These stand around what a template's {% generation %} tags enclose. They are noncharacters, which text does not hold.
TAG_START, TAG_END = "\ufdd1", "\ufdd2"


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_marked"), [], [], body).set_lineno(line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return f"{TAG_START}{caller()}{TAG_END}"


def _raise(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, Any]) -> None:
        """`named_tokens` are such as bos_token. A template comes with a download, so it runs in a sandbox."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(named_tokens, raise_exception=_raise, strftime_now=PINNED_DATE.strftime)
        try:
            self.syntax = environment.parse(source)
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                "The model's chat template, or the file in tokenizer.chat_template, is not valid Jinja: "
                f"line {error.lineno}: {error.message}"
            ) from None

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any] = (), for_an_answer: bool = False
    ) -> str:
        """Return a conversation's text, with TAG_START and TAG_END if the template has tags. Raises RowError."""
        given = [
            _as_given(message, self._takes_text if "tool_calls" in message else False) for message in messages
        ]
        return self._render(given, tools, for_an_answer)

    def _render(self, messages: Sequence[Any], tools: Sequence[Any], for_an_answer: bool) -> str:
        try:
            return self._template.render(
                messages=messages,
                tools=list(tools) or None,
                documents=None,
                add_generation_prompt=for_an_answer,
            )
        except Exception as error:  # a template may raise anything that Python does
            raise RowError(f"the chat template refuses it: {str(error)[:200]!r}") from None

    @cached_property
    def _takes_text(self) -> bool:
        """Whether a tool call's arguments must be JSON in a string. Most templates would encode that twice."""
        call: Message = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call00000", "name": "f", "arguments": {"key": "value"}}],
        }
        try:
            return "'key': 'value'" in self._render(
                [{"role": "user", "content": "?"}, _as_given(call, False)], (), False
            )
        except RowError:
            return True

    @cached_property
    def turn_ending(self) -> str:
        """What follows the text of an answer."""
        answer = "The answer"
        text = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}])
        return without_tags(text).rpartition(answer)[2]


def without_tags(text: str) -> str:
    return re.sub(f"[{TAG_START}{TAG_END}]", "", text) if TAG_START in text else text


def _as_given(message: Message, arguments_as_text: bool) -> Mapping[str, Any]:
    """Return a message in OpenAI's form, which templates expect."""
    if len(message) == 2:
        return message
    given: dict[str, Any] = {
        key: value for key, value in message.items() if key not in ("weight", "reasoning")
    }
    if reasoning := message.get("reasoning"):
        given |= dict.fromkeys(REASONING_KEYS, reasoning)  # each template has its own name for it
    if "tool_calls" in message:
        given["tool_calls"] = []
        for call in message["tool_calls"]:
            arguments = _to_json(call["arguments"]) if arguments_as_text else call["arguments"]
            function = {"name": call["name"], "arguments": arguments}
            given["tool_calls"].append({"id": call["id"], "type": "function", "function": function})
    return given
