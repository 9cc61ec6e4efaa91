"""Reading a row of a chat source as the messages and tools that a chat template takes."""

import functools
import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple, NotRequired, TypedDict

import pydantic_core

from lmcore.base.errors import quoted_names
from lmcore.chat.conversations import ROLES, parse_messages
from lmcore.chat.keys import OtherKeys
from lmcore.chat.values import RowError, as_list, as_text, describe, is_absent, non_empty
from lmcore.sources.readers.fields import MISSING, field_names, lookup, matching

# The columns that each part is looked for in, unless the source's `columns` names one.
USUAL_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}
CHAT_ROLES = ROLES | {
    **dict.fromkeys(("model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
    "developer": "system",
}
MEDIA_COLUMNS = ("image", "images", "video", "videos")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
PLAIN_ROLES = ("system", "user", "assistant")


class ToolCall(TypedDict):
    id: str
    name: str
    arguments: dict[str, Any]


class Message(TypedDict):
    role: str  # system, user, assistant or tool
    content: str
    reasoning: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    weight: NotRequired[int]  # 0, for an answer that is only context


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]

    @classmethod
    def from_json(cls, text: str) -> "Chat":
        return cls(*pydantic_core.from_json(text, cache_strings="keys"))

    def to_json(self) -> str:
        """Raises ValueError for half of a surrogate pair. pydantic's JSON is several times as fast as Python's."""
        return pydantic_core.to_json([self.messages, self.tools], fallback=str).decode()

    @property
    def first_question(self) -> str:
        return next(message["content"] for message in self.messages if message["role"] == "user")

    @property
    def answers(self) -> list[int]:
        """The index of each message that is trained on."""
        return [index for index, message in enumerate(self.messages) if is_trained(message)]

    @property
    def text(self) -> str:
        """What filters see. The system turn is left out, since all conversations may share it."""
        pieces: list[str | None] = []
        for message in self.messages:
            if message["role"] != "system":
                pieces += message.get("reasoning"), message["content"]
            for call in message.get("tool_calls", ()):
                pieces.append(f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})")
        return "\n".join(filter(None, pieces))


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def column_names(columns: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Return the columns that may hold each part. One that `columns` names has that part alone."""
    return {
        part: (columns[part],)
        if part in columns
        else tuple(name for name in usual if name not in columns.values())
        for part, usual in USUAL_COLUMNS.items()
    }


def read_chat(row: object, names: Mapping[str, tuple[str, ...]]) -> Chat:
    """Return a row's conversation, or raise RowError. `names` is from `column_names`."""
    if not isinstance(row, dict):
        raise RowError("it is plain text, and not a conversation. Give it a source without `kind: chat`")
    key = next(iter(row), "")
    # Most rows are like this, and need none of the work below.
    if len(row) == 1 and key in names["messages"] and _is_plain_dialogue(row[key]):
        return Chat(row[key], [])
    if media := [key for key in MEDIA_COLUMNS if not is_absent(row.get(key))]:
        raise RowError(
            f"it has the field {media[0]!r}, but a chat source takes only text. Pictures go in `vision`"
        )
    values, keys = _values(row, names), OtherKeys()
    if "messages" in values:
        messages = _read_messages(values["messages"], keys)
        if "completion" in values and messages and messages[-1]["role"] != "assistant":
            messages = _from_prompt({"prompt": values["messages"], "completion": values["completion"]}, keys)
    elif "completion" in values and ("prompt" in values or "input" in values):
        messages = _from_prompt(values, keys)
    elif all(lookup(row, name) is MISSING for part in ("messages", "completion") for name in names[part]):
        raise RowError(
            "there is no `messages`, and no prompt with a completion. "
            f"Fields found: {quoted_names(field_names(row, 0))}. Name the right ones in the source's `columns`"
        )
    else:
        raise RowError("its messages, its prompt or its completion is empty")
    _check_order(messages)
    if system := as_text(values.get("system"), "system"):
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"].strip() != system.strip():
            raise RowError("it has a system turn, and another in its `system` field")
    for message in takewhile(lambda message: message["role"] != "user", messages):
        if is_trained(message):  # a greeting, which answers nothing
            message["weight"] = 0
    if len(row) > len(values) and not keys.is_trained(non_empty(row)):
        for message in filter(is_trained, messages):
            message["weight"] = 0
    if keys.refusals:
        raise RowError(keys.refusals[0])
    return Chat(messages, [_tool(tool) for tool in as_list(_parsed(values.get("tools"), "its tools are"))])


def _values(row: dict[str, Any], names: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    """Return the parts that the row has."""
    values: dict[str, Any] = {}
    for part, name in _columns_of(tuple(row), tuple(names.items())):
        value = row[name] if name in row else lookup(row, name)
        if value is MISSING or is_absent(value):
            continue
        first = values.setdefault(part, value)
        # An instruction may come with a question. A ready-made prompt already holds both.
        if (
            part in ("prompt", "input")
            and isinstance(first, str)
            and isinstance(value, str)
            and value not in first
        ):
            values[part] = value if first in value else f"{first}\n\n{value}"
    return values


@functools.lru_cache(maxsize=256)
def _columns_of(
    keys: tuple[str, ...], names: tuple[tuple[str, tuple[str, ...]], ...]
) -> list[tuple[str, str]]:
    """Return each part with the columns that a row with these keys may have it in. Most rows have the same keys."""
    pairs = ((part, name) for part, of_a_part in names for name in of_a_part)
    return [(part, name) for part, name in pairs if matching(name, keys) or "." in name]


def _from_prompt(values: Mapping[str, Any], keys: OtherKeys) -> list[Message]:
    """Read Alpaca's form, or a prompt with a completion. Either of those two may be a list of messages."""
    messages: list[Message] = []
    for pair in as_list(_parsed(values.get("history"), "its history is")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise RowError("its history should be a list of [question, answer] pairs")
        messages += _read_messages(
            [{"role": "user", "content": pair[0]}, {"role": "gpt", "content": pair[1]}], keys
        )
    prompt, completion = _messages_in_cell(values.get("prompt")), values["completion"]
    if isinstance(completion, dict):  # one message, or an answer that is itself JSON
        completion = (
            [completion] if "role" in completion else json.dumps(completion, ensure_ascii=False, default=str)
        )
    if isinstance(prompt, list):
        completion = _messages_in_cell(completion)
        if "input" in values:
            raise RowError("its prompt is a list of messages, so its `input` or `context` has no place")
        messages += _read_messages(prompt, keys)
        for message in filter(is_trained, messages):
            message["weight"] = 0  # the completion is what is asked for
    else:
        texts = as_text(prompt, "prompt"), as_text(values.get("input"), "input")
        messages.append({"role": "user", "content": "\n\n".join(filter(None, texts))})
    is_messages = isinstance(completion, list)
    return messages + _read_messages(
        completion if is_messages else [{"role": "gpt", "content": completion}], keys
    )


def _messages_in_cell(value: Any) -> Any:
    """Return the list of messages that a table's cell holds as JSON, or else the value as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(RowError):
            parsed = _parsed(value, "it is")
            if parsed and all(
                isinstance(item, dict) and {"role", "content"} <= item.keys() for item in parsed
            ):
                return parsed
    return value


def _read_messages(value: Any, keys: OtherKeys) -> list[Message]:
    if _is_plain_dialogue(value):
        return list(value)
    messages: list[Message] = []
    calls: list[ToolCall] = []
    for fields in parse_messages(value):
        message = _read_message(fields, keys, len(calls))
        calls += message.get("tool_calls", ())
        if message["role"] == "tool":
            _name_its_call(message, messages)
        messages.append(message)
    return messages


def _is_plain_dialogue(messages: Any) -> bool:
    """Return whether a value is a list of messages that are only text, from a question to an answer."""
    if not isinstance(messages, list) or len(messages) < 2:
        return False
    for message in messages:
        if not isinstance(message, dict) or len(message) != 2 or message.get("role") not in PLAIN_ROLES:
            return False
        content = message.get("content")
        if not isinstance(content, str) or not content or content.isspace():
            return False
    first = messages[1] if messages[0]["role"] == "system" else messages[0]
    return first["role"] == "user" and messages[-1]["role"] == "assistant"


def _read_message(fields: dict[str, Any], keys: OtherKeys, calls_before: int) -> Message:
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if (role := CHAT_ROLES.get(str(speaker).lower())) is None:
        raise RowError(f"a turn has the role {describe(speaker)}, but only {', '.join(CHAT_ROLES)} are known")
    content = next((fields.pop(key) for key in ("content", "value", "refusal") if key in fields), None)
    calls, reasoning = [], []
    if role == "assistant":
        calls = as_list(
            _parsed(fields.pop("tool_calls", None) or fields.pop("function_call", None), "a tool call is")
        )
        reasoning = [as_text(fields.pop(key), key) for key in REASONING_KEYS if key in fields][:1]
    if str(speaker).lower() in ("function_call", "tool_call"):  # ShareGPT's turn of calls
        calls, content = as_list(_parsed(content, "a tool call is")), None
    if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    texts = []
    for part in as_list(content):
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind in REASONING_KEYS and role == "assistant":
            reasoning.append(as_text(part.get(kind) or part.get("text"), "reasoning"))
        elif kind in TEXT_PARTS:
            texts.append(part.get("text") or part.get("refusal") or "")
        elif kind:
            raise RowError(
                f"a turn holds {describe(kind)}, but a chat source takes only text. Pictures go in `vision`"
            )
        else:
            texts.append(as_text(part, "content") or "")
    message: Message = {"role": role, "content": "".join(map(str, texts))}
    if any(reasoning):
        message["reasoning"] = "\n".join(filter(None, reasoning))
    if calls:
        message["tool_calls"] = [_call(call, calls_before + number) for number, call in enumerate(calls)]
    if name := fields.pop("name", None):
        message["name"] = str(name)
    if role == "tool" and (call_id := fields.pop("tool_call_id", None)):
        message["tool_call_id"] = str(call_id)
    if role == "assistant" and not (calls or message["content"].strip()):
        raise RowError("a turn by the assistant has no text, and calls no tool")
    if fields and not keys.check_message(fields, role) and role == "assistant":
        message["weight"] = 0
    return message


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in content
    )


def _call(given: Any, number: int) -> ToolCall:
    function = given.get("function") or given if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError("a tool call has no name")
    arguments = (
        _parsed(function.get("arguments") or function.get("parameters"), "a tool call's arguments are") or {}
    )
    if not isinstance(arguments, dict):
        raise RowError(f"a tool call's arguments are {describe(arguments)}, and not a JSON object")
    # Mistral's templates insist on an id of nine characters.
    return {
        "id": str(given.get("id") or f"call{number:05d}"),
        "name": function["name"],
        "arguments": arguments,
    }


def _name_its_call(result: Message, before: list[Message]) -> None:
    """Give a tool's result the id and name of its call, which some templates print and some files leave out."""
    asked = next((index for index in reversed(range(len(before))) if before[index]["role"] != "tool"), None)
    calls = [] if asked is None else before[asked].get("tool_calls", [])
    if asked is None or not calls:
        raise RowError("a tool's result follows no tool call")
    in_turn = calls[min(len(before) - asked - 1, len(calls) - 1)]
    call = next((call for call in calls if call["id"] == result.get("tool_call_id")), in_turn)
    result.setdefault("tool_call_id", call["id"])
    result.setdefault("name", call["name"])


def _tool(given: Any) -> dict[str, Any]:
    function = given.get("function") or given if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError("one of its tools has no name")
    if "function" in given:
        return given
    return {"type": "function", "function": {key: value for key, value in given.items() if key != "type"}}


def _parsed(value: Any, what: str) -> Any:
    """Return a value that may be given as JSON in a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise RowError(f"{what} not valid JSON") from None


def _check_order(messages: list[Message]) -> None:
    roles = [message["role"] for message in messages]
    if not any(message["content"].strip() for message in messages if message["role"] == "user"):
        raise RowError("the conversation has no turn by the user")
    if "assistant" not in roles[roles.index("user") :]:
        raise RowError("the conversation has no answer")
