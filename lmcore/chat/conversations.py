"""Reading chat `messages`, or LLaVA's `conversations`, as turns and the media that they show."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lmcore.chat.keys import OtherKeys
from lmcore.chat.turns import Kind, Turn
from lmcore.chat.values import FILE_KEYS, Given, RowError, as_media, as_text, described, present, several

ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
KINDS: dict[str, Kind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
TAG = re.compile(
    r"""\n?<(image|video)>
    (?! `(?!\w) | \ (?:tag|element)s?\b | (?:(?!<\1>).)*</\1> )  # not one that is plainly talked about
    \n?""",
    re.VERBOSE | re.DOTALL,
)


class Place(NamedTuple):
    """Where a turn shows one of the row's pictures and clips."""

    kind: Kind
    number: int | None = None  # among the row's media of that kind; by default the next


class _Message(NamedTuple):
    role: str
    pieces: list[str | Given | Place]
    trained: bool


def read_conversation(value: Any, listed: list[Given], keys: OtherKeys) -> tuple[list[Turn], list[Given]]:
    """`listed` are the row's media. They come back with the items' own, in the order of the turns."""
    messages = [_message(fields, keys) for fields in _as_list(value)]
    asking = [message for message in messages if message.role == "user"]
    if not asking:
        raise RowError("the conversation has no turn by the user")
    marking = _marking_tags([piece for message in asking for piece in message.pieces], listed)
    for message in asking:
        message.pieces[:] = [part for piece in message.pieces for part in _split_at_tags(piece, marking)]
    if all(isinstance(piece, str) for message in asking for piece in message.pieces):
        asking[0].pieces[:0] = [Place(kind) for kind, _ in listed]
    return _fill_places(messages, listed)


def count_places(prompt: str, listed: list[Given]) -> int:
    """How many of a prompt's tags mark a place for the row's media."""
    return sum(isinstance(part, Place) for part in _split_at_tags(prompt, _marking_tags([prompt], listed)))


def read_media(kind: Kind, value: Any, keys: OtherKeys) -> Given:
    if isinstance(value, dict):
        keys.of_file(_without(present(value), *FILE_KEYS), kind)
    return as_media(kind, value)


def _as_list(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str):  # a CSV cell
        try:
            messages = json.loads(messages)
        except (ValueError, RecursionError):
            raise RowError("its messages are text that is not JSON") from None
    if isinstance(messages, dict) and all(isinstance(column, list) for column in present(messages).values()):
        columns = present(messages)
        if len(set(map(len, columns.values()))) > 1:
            raise RowError("its messages are given as columns of different lengths")
        messages = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if not messages or not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise RowError("its messages should be a list of {role, content} or {from, value}")
    return [present(message) for message in messages]


def _message(fields: dict[str, Any], keys: OtherKeys) -> _Message:
    speaker = fields.get("role") or fields.get("from")
    if (role := ROLES.get(str(speaker).lower())) is None:
        raise RowError(f"a turn has the role {described(speaker)}, but only {', '.join(ROLES)} are known")
    content = fields.get("content", fields.get("value"))
    others = _without(fields, "role", "from", "content")
    if others.get("value") == content:
        others = _without(others, "value")
    trained = keys.of_message(others, role)
    pieces = [piece for item in several(content) if (piece := _item(item, role, keys))]
    if role == "assistant" and not pieces:
        raise RowError("a turn by the assistant has no text, or only calls a tool")
    return _Message(role, pieces, trained)


def _item(item: Any, role: str, keys: OtherKeys) -> str | Given | Place | None:
    if not isinstance(item, dict):
        return as_text(item, "content")
    fields = present(item)
    name = str(fields.pop("type", None) or next((key for key in KINDS if key in fields), "text"))
    if name == "text":
        keys.of_item(_without(fields, "text"), "text")
        return as_text(fields.get("text"), "content")
    if name not in KINDS or role != "user":
        raise RowError(
            f"a turn by the {role} holds {described(name)}, which Qwen3-VL's template has no place for"
        )
    kind = KINDS[name]
    source = next((key for key in (kind, f"{kind}_url", *FILE_KEYS) if key in fields), None)
    if source:
        keys.of_item(_without(fields, source), kind)
        return read_media(kind, fields[source], keys)
    number = fields.pop("index", None)
    if not (number is None or isinstance(number, int)):
        raise RowError(f"its {kind} has the index {described(number)}, which is not a whole number")
    keys.of_item(fields, kind)
    return Place(kind, number)


def _without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in names}


def _marking_tags(pieces: Sequence[str | Given | Place], listed: list[Given]) -> set[str]:
    """The tags that stand for the row's media. Others are text, as in a question about HTML."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    placed = sum(isinstance(piece, Place) or piece in listed for piece in pieces)
    marking: set[str] = {kind for kind, _ in listed} if placed < len(listed) else set()
    if "video" in marking and not any(tag[1] == "video" for text in texts for tag in TAG.finditer(text)):
        marking.add("image")  # LLaVA marks the place of a clip with <image> too
    return marking


def _split_at_tags(piece: str | Given | Place, marking: set[str]) -> list[str | Given | Place]:
    if not isinstance(piece, str):
        return [piece]
    parts: list[str | Given | Place] = []
    done = 0
    for tag in TAG.finditer(piece):
        if tag[1] in marking or _stands_apart(tag):
            parts += [piece[done : tag.start()], Place(KINDS[tag[1]])]
            done = tag.end()
    return [part for part in [*parts, piece[done:]] if part]


def _stands_apart(tag: re.Match[str]) -> bool:
    """Whether a tag opens or ends its text and is no word of a sentence.

    Such a tag marks a place even if the row has nothing for it, so a row that lost its picture is refused.
    """
    before, after = tag.string[: tag.start()], tag.string[tag.end() :]
    if before and after:
        return False
    if after:
        return tag[0].endswith("\n") or after[0].isalnum() or after[0] == "<" or after.lstrip()[:1].isupper()
    return not before or tag[0].startswith("\n") or before.rstrip().endswith((".", "?", "!"))


def _fill_places(messages: list[_Message], listed: list[Given]) -> tuple[list[Turn], list[Given]]:
    waiting, turns = list(listed), []
    shown: list[Given] = []
    for role, pieces, trained in messages:
        content: list[str | int] = []
        for piece in pieces:
            if isinstance(piece, str):
                content.append(piece)
                continue
            given = piece if isinstance(piece, Given) else _media_for(piece, listed, waiting)
            if given in waiting:
                waiting.remove(given)
            content.append(len(shown))
            shown.append(given)
        turns.append(Turn(role, content, trained))
    if waiting:
        raise RowError(
            f"the row gives {len(waiting)} more {waiting[0].kind} than the conversation has places for"
        )
    return turns, shown


def _media_for(place: Place, listed: list[Given], waiting: list[Given]) -> Given:
    if place.number is None:
        fitting = [one for one in waiting if one.kind == place.kind] or waiting
    else:
        fitting = [one for one in listed if one.kind == place.kind][place.number :]
    if not fitting:
        raise RowError(f"the conversation has a place for one more {place.kind} than the row gives")
    return fitting[0]
