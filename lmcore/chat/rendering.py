"""Rendering many conversations quickly.

Finding the answers takes two renderings for each. But most conversations differ only in their words, so each form is
worked out once with marks for the words, and the words are then put in the marks' places.
"""

import re
from collections import Counter
from itertools import accumulate, pairwise
from typing import NamedTuple

from jinja2 import nodes

from lmcore.chat.answers import Rendered, check_nothing_is_dropped, mark, render_samples
from lmcore.chat.messages import Chat, Message
from lmcore.chat.template import ChatTemplate, without_tags

MARK = re.compile(mark(0).replace("0", r"(\d+)"))
MAX_FORMS = 4096
# Of the uses of a form, these are compared with the template's own rendering all the same.
CHECK_FIRST, CHECK_EVERY = 16, 64
# With only these, a template can change a text only at its ends, or where it holds one of the template's own strings.
HARMLESS_FILTERS = {
    "trim",
    "tojson",
    "length",
    "join",
    "items",
    "list",
    "default",
    "string",
    "replace",
    "safe",
}
HARMLESS_FILTERS |= {"select", "reject", "selectattr", "rejectattr", "map", "first", "last"}
STRIPS = ("strip", "lstrip", "rstrip")
HARMLESS_METHODS = {*STRIPS, "startswith", "endswith", "split", "replace", "get", "items", "keys", "values"}


class _Form(NamedTuple):
    """A sample's text, cut at its marks and at the bounds of its answers."""

    pieces: list[str | int]  # text, or the index of the message whose words go there
    answers: list[tuple[int, int]]  # as indices of pieces
    turns: int

    def filled(self, messages: list[Message]) -> Rendered:
        texts = [piece if isinstance(piece, str) else messages[piece]["content"] for piece in self.pieces]
        starts = [0, *accumulate(map(len, texts))]
        return Rendered(
            "".join(texts), [(starts[first], starts[end]) for first, end in self.answers], self.turns
        )


class Renderer:
    def __init__(self, template: ChatTemplate, control: re.Pattern[str]) -> None:
        self.template, self.control = template, control
        self._looked_for = _looked_for(template.syntax)
        self._forms: dict[
            object, list[_Form] | None
        ] = {}  # None for a form that has to be rendered each time
        self._uses = Counter[object]()

    def samples(self, chat: Chat) -> list[Rendered]:
        """Return what `render_samples` would, after `check_nothing_is_dropped`."""
        key = (len(chat.tools), *map(_form_of, chat.messages))
        if key not in self._forms:
            check_nothing_is_dropped(self.template, chat)
            if len(self._forms) == MAX_FORMS:
                self._forms.clear()
                self._uses.clear()
            self._forms[key] = self._work_out(chat)
        if forms := self._forms[key]:
            samples = [form.filled(chat.messages) for form in forms]
            self._uses[key] += 1
            is_due = self._uses[key] <= CHECK_FIRST or self._uses[key] % CHECK_EVERY == 0
            is_sure = self._is_left_alone(chat.messages)
            if (is_sure and not is_due) or all(self._is_right(sample, chat) for sample in samples):
                return samples
            if is_sure:  # the template does something to texts that was not foreseen
                self._forms[key] = None
        return render_samples(self.template, self.control, chat)

    def _work_out(self, chat: Chat) -> list[_Form] | None:
        if chat.tools or not all(
            message.keys() <= {"role", "content", "weight"} for message in chat.messages
        ):
            return None
        marked: list[Message] = [
            {**message, "content": mark(index)} for index, message in enumerate(chat.messages)
        ]
        return [_cut(sample) for sample in render_samples(self.template, self.control, Chat(marked, []))]

    def _is_left_alone(self, messages: list[Message]) -> bool:
        """Return whether the template surely prints these messages' texts as they are."""
        if self._looked_for is None:
            return False
        for message in messages:
            text = message["content"]
            if (
                not text
                or text[0].isspace()
                or text[-1].isspace()
                or any(map(text.__contains__, self._looked_for))
            ):
                return False
        return True

    def _is_right(self, sample: Rendered, chat: Chat) -> bool:
        return without_tags(self.template.render(chat.messages[: sample.turns])) == sample.text


def _form_of(message: Message) -> object:
    if len(message) == 2 and message["content"]:
        return message["role"]
    return message["role"], bool(message["content"].strip()), *message, len(message.get("tool_calls", ()))


def _cut(sample: Rendered) -> _Form:
    marks = {match.start(): match for match in MARK.finditer(sample.text)}
    ends = [match.end() for match in marks.values()]
    bounds = sorted(
        {0, len(sample.text), *marks, *ends, *(bound for answer in sample.answers for bound in answer)}
    )
    pieces: list[str | int] = [
        int(marks[start][1]) if start in marks else sample.text[start:end] for start, end in pairwise(bounds)
    ]
    return _Form(
        pieces, [(bounds.index(start), bounds.index(end)) for start, end in sample.answers], sample.turns
    )


def _looked_for(syntax: nodes.Template) -> set[str] | None:
    """Return the strings that a template may look for in a text, such as </think>, or None if it may do anything."""
    sought: list[nodes.Node] = []
    for node in syntax.find_all((nodes.Compare, nodes.Filter, nodes.Call)):
        if isinstance(node, nodes.Compare) and node.ops[0].op in ("in", "notin"):
            sought.append(node.expr)
        elif isinstance(node, nodes.Filter):
            if node.name not in HARMLESS_FILTERS:
                return None
            sought += node.args[:1] if node.name in ("replace", "trim") else []
        elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
            if node.node.attr not in HARMLESS_METHODS:
                return None
            is_of_spaces = all(isinstance(one, nodes.Const) and str(one.value).isspace() for one in node.args)
            sought += [] if node.node.attr in STRIPS and is_of_spaces else node.args[:1]
    if not all(isinstance(node, nodes.Const) for node in sought):
        return None
    return {str(node.value) for node in sought if isinstance(node, nodes.Const)}
