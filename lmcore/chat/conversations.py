"""Reading chat `messages`, or LLaVA's `conversations`, as turns and the media that they show."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lmcore.chat.keys import OtherKeys
from lmcore.chat.turns import Kind, Turn
from lmcore.chat.values import FILE_KEYS, Media, RowError, as_list, as_media, as_text, describe, non_empty

ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
KINDS: dict[str, Kind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
# How LLaVA marks where a picture or clip goes.
TAG = re.compile(
    r"""\n?<(image|video)>
    (?! `(?!\w) | \ (?:tag|element)s?\b | (?:(?!<\1>).)*</\1> )  # not one that is plainly talked about
    \n?""",
    re.VERBOSE | re.DOTALL,
)


class Placeholder(NamedTuple):
    """Where a turn shows one of the row's pictures and clips."""

    kind: Kind
    number: int | None = None  # among the row's media of that kind; by default the next


Piece = str | Media | Placeholder


class _Message(NamedTuple):
    role: str
    pieces: list[Piece]
    trained: bool


def read_conversation(value: Any, row_media: list[Media], keys: OtherKeys) -> tuple[list[Turn], list[Media]]:
    """Return the turns, and in their order the media of both the row's columns and the messages' items."""
    messages = [_read_message(fields, keys) for fields in parse_messages(value)]
    user_messages = [message for message in messages if message.role == "user"]
    if not user_messages:
        raise RowError("the conversation has no turn by the user")
    user_pieces = [piece for message in user_messages for piece in message.pieces]
    tags = _placeholder_tags(user_pieces, row_media)
    for message in user_messages:
        message.pieces[:] = [part for piece in message.pieces for part in _split_at_tags(piece, tags)]
    # With no placeholder at all, the media open the first question.
    if all(isinstance(piece, str) for message in user_messages for piece in message.pieces):
        user_messages[0].pieces[:0] = [Placeholder(kind) for kind, _ in row_media]
    return _fill_placeholders(messages, row_media)


def count_placeholders(prompt: str, row_media: list[Media]) -> int:
    """Count the tags in a prompt that stand for the row's media."""
    parts = _split_at_tags(prompt, _placeholder_tags([prompt], row_media))
    return sum(isinstance(part, Placeholder) for part in parts)


def read_media(kind: Kind, value: Any, keys: OtherKeys) -> Media:
    if isinstance(value, dict):
        keys.check_file(_omit(non_empty(value), *FILE_KEYS), kind)
    return as_media(kind, value)


def parse_messages(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str):  # a CSV cell
        try:
            messages = json.loads(messages)
        except (ValueError, RecursionError):
            raise RowError("its messages are text that is not JSON") from None
    columns = non_empty(messages) if isinstance(messages, dict) else {}
    if columns and all(isinstance(column, list) for column in columns.values()):
        if len(set(map(len, columns.values()))) > 1:
            raise RowError("its messages are given as columns of different lengths")
        messages = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if not messages or not isinstance(messages, list) or not all(isinstance(item, dict) for item in messages):
        raise RowError("its messages should be a list of {role, content} or {from, value}")
    return [non_empty(message) for message in messages]


def _read_message(fields: dict[str, Any], keys: OtherKeys) -> _Message:
    speaker = fields.get("role") or fields.get("from")
    if (role := ROLES.get(str(speaker).lower())) is None:
        raise RowError(f"a turn has the role {describe(speaker)}, but only {', '.join(ROLES)} are known")
    content = fields.get("content", fields.get("value"))
    others = _omit(fields, "role", "from", "content")
    if others.get("value") == content:
        others = _omit(others, "value")
    trained = keys.check_message(others, role)
    pieces = [piece for item in as_list(content) if (piece := _read_item(item, role, keys))]
    if role == "assistant" and not pieces:
        raise RowError("a turn by the assistant has no text, or only calls a tool")
    return _Message(role, pieces, trained)


def _read_item(item: Any, role: str, keys: OtherKeys) -> Piece | None:
    if not isinstance(item, dict):
        return as_text(item, "content")
    fields = non_empty(item)
    name = str(fields.pop("type", None) or next((key for key in KINDS if key in fields), "text"))
    if name == "text":
        keys.check_item(_omit(fields, "text"), "text")
        return as_text(fields.get("text"), "content")
    if name not in KINDS or role != "user":
        raise RowError(
            f"a turn by the {role} holds {describe(name)}, which Qwen3-VL's template has no place for"
        )
    kind = KINDS[name]
    source = next((key for key in (kind, f"{kind}_url", *FILE_KEYS) if key in fields), None)
    if source:
        keys.check_item(_omit(fields, source), kind)
        return read_media(kind, fields[source], keys)
    number = fields.pop("index", None)
    if not (number is None or isinstance(number, int)):
        raise RowError(f"its {kind} has the index {describe(number)}, which is not a whole number")
    keys.check_item(fields, kind)
    return Placeholder(kind, number)


def _omit(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in names}


def _placeholder_tags(pieces: Sequence[Piece], row_media: list[Media]) -> set[str]:
    """Return the names of the tags that stand for the row's media. Others are text, as in HTML."""
    texts = [piece for piece in pieces if isinstance(piece, str)]
    placed = sum(isinstance(piece, Placeholder) or piece in row_media for piece in pieces)
    tags: set[str] = {kind for kind, _ in row_media} if placed < len(row_media) else set()
    if "video" in tags and not any(tag[1] == "video" for text in texts for tag in TAG.finditer(text)):
        tags.add("image")  # LLaVA marks the place of a clip with <image> too
    return tags


def _split_at_tags(piece: Piece, tags: set[str]) -> list[Piece]:
    if not isinstance(piece, str):
        return [piece]
    parts: list[Piece] = []
    position = 0
    for tag in TAG.finditer(piece):
        if tag[1] in tags or _stands_apart(tag):
            parts += [piece[position : tag.start()], Placeholder(KINDS[tag[1]])]
            position = tag.end()
    return [part for part in [*parts, piece[position:]] if part]


def _stands_apart(tag: re.Match[str]) -> bool:
    """Return whether a tag opens or ends its text and is no word of a sentence.

    Such a tag is a placeholder even if the row has nothing for it, so a row that lost its picture is refused.
    """
    before, after = tag.string[: tag.start()], tag.string[tag.end() :]
    if before and after:
        return False
    if after:
        return tag[0].endswith("\n") or after[0].isalnum() or after[0] == "<" or after.lstrip()[:1].isupper()
    return not before or tag[0].startswith("\n") or before.rstrip().endswith((".", "?", "!"))


def _fill_placeholders(messages: list[_Message], row_media: list[Media]) -> tuple[list[Turn], list[Media]]:
    unplaced = list(row_media)
    turns = []
    ordered: list[Media] = []
    for role, pieces, trained in messages:
        content: list[str | int] = []
        for piece in pieces:
            if isinstance(piece, str):
                content.append(piece)
                continue
            media = piece if isinstance(piece, Media) else _media_for(piece, row_media, unplaced)
            if media in unplaced:
                unplaced.remove(media)
            content.append(len(ordered))
            ordered.append(media)
        turns.append(Turn(role, content, trained))
    if unplaced:
        raise RowError(
            f"the row gives {len(unplaced)} more {unplaced[0].kind} than the conversation has places for"
        )
    return turns, ordered


def _media_for(placeholder: Placeholder, row_media: list[Media], unplaced: list[Media]) -> Media:
    if placeholder.number is None:
        candidates = [item for item in unplaced if item.kind == placeholder.kind] or unplaced
    else:
        candidates = [item for item in row_media if item.kind == placeholder.kind][placeholder.number :]
    if not candidates:
        raise RowError(f"the conversation has a place for one more {placeholder.kind} than the row gives")
    return candidates[0]
