"""Reading a table's row as samples: columns of their own, chat `messages`, or LLaVA's `conversations`."""

import base64
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lmcore.documents.readers.fields import MISSING, field_names, lookup
from lmcore.documents.readers.records import UNDECODABLE
from lmcore.errors import listing
from lmcore.vision.geometry import Kind
from lmcore.vision.layout import Turn, simple_turns, texts_of

IMAGE_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
    ".ppm",
    ".pgm",
    ".jp2",
}
VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mpg", ".mpeg", ".flv", ".ogv", ".wmv"}
USUAL_NAMES = {
    "image": ("image", "images", "file_name"),
    "video": ("video", "videos"),
    "messages": ("messages", "conversations"),
}
OTHER_NAMES = {"instruction": ("instruction", "system")}
DATA_URL = re.compile(r"data:[\w/+.-]+;base64,")
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}
PLACEHOLDER = re.compile(r"\n?<(image|video)>\n?")


class RowError(Exception):
    """Why a row cannot be used."""


class Given(NamedTuple):
    kind: Kind
    value: str | bytes  # a path, or the file itself


class Draft(NamedTuple):
    turns: list[Turn]
    media: list[Given]


def kind_of(name: str) -> Kind | None:
    suffix = os.path.splitext(name)[1].lower()
    return "image" if suffix in IMAGE_SUFFIXES else "video" if suffix in VIDEO_SUFFIXES else None


def names_for(role: str, columns: Mapping[str, str]) -> tuple[str, ...]:
    return (columns[role],) if role in columns else (USUAL_NAMES | OTHER_NAMES).get(role, (role,))


def parse_row(row: dict[str, Any], columns: Mapping[str, str]) -> list[Draft]:
    """One sample, or one for each of several captions, or none for a row with nothing in it."""

    def value(role: str) -> Any:
        found = [one for name in names_for(role, columns) if (one := lookup(row, name)) is not MISSING]
        return next((one for one in found if one not in (None, "", [])), None if found else MISSING)

    if all(value(role) is MISSING for role in USUAL_NAMES):
        raise RowError(
            f"there is no image, video or messages field. Fields found: {listing(field_names(row, 0))}. "
            "Name the right one in vision.columns"
        )
    values = {role: value(role) for role in (*USUAL_NAMES, "prompt", "text", "instruction")}
    values = {role: None if found is MISSING else found for role, found in values.items()}
    media = [_given(kind, one) for kind in ("image", "video") for one in _several(values[kind])]
    prompt, instruction = _text(values["prompt"], "prompt"), _text(values["instruction"], "instruction")
    answers = [_text(one, "text") for one in _several(values["text"])] or [None]
    if any(row.get(key) is not None for key in ("video_start", "video_end")):
        raise RowError("it asks for a part of a clip, but lmcore takes whole clips. Cut the clip first")
    if any(
        kind == "video" and isinstance(one, str) and kind_of(one) == "image" and ".gif" not in one.lower()
        for kind, one in media
    ):
        raise RowError("its video is given as pictures. Join them into a clip, or list them under `image`")
    marked = bool(prompt and media) and len(PLACEHOLDER.findall(prompt or "")) == len(media)
    if values["messages"] is not None or marked:
        turns, media = _conversation(values["messages"] or [{"role": "user", "content": prompt}], media)
        if not media and (
            stray := [
                k for k, v in row.items() if isinstance(v, str) and len(v) < 300 and kind_of(v) and k != "id"
            ]
        ):
            raise RowError(
                f"its picture or clip seems to be in {stray[0]!r}. Name that column in vision.columns"
            )
        own = [Turn("system", [instruction])] if instruction and turns[0].role != "system" else []
        answers = answers if turns[-1].role == "user" else [None]
        drafts = [Draft(own + turns + ([Turn("assistant", [one])] if one else []), media) for one in answers]
    elif media:
        drafts = [Draft(simple_turns(len(media), prompt, answer, instruction), media) for answer in answers]
    elif prompt or any(answers):
        raise RowError("the row has text, but no image or video")
    else:
        return []
    for draft in drafts:
        try:
            "".join([*texts_of(draft.turns), *(one for _, one in media if isinstance(one, str))]).encode()
        except UnicodeEncodeError:
            raise RowError(UNDECODABLE) from None
    return drafts


def _several(value: Any) -> list[Any]:
    return (
        [one for one in value if one is not None]
        if isinstance(value, list)
        else []
        if value is None
        else [value]
    )


def _text(value: Any, role: str) -> str | None:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str | int | float | None):
        raise RowError(f"its {role} is {repr(value)[:40]}, which is not text")
    return None if value is None or not str(value).strip() else str(value)


def _given(kind: Any, value: Any) -> Given:
    if isinstance(value, dict):  # Hugging Face's {bytes, path}, or OpenAI's {url}
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes) and len(value) < 4096 and kind_of(value.decode(errors="replace")):
        value = value.decode(errors="surrogateescape")  # TFRecord holds names as bytes too
    if not value or not isinstance(value, str | bytes):
        raise RowError(f"its {kind} is {repr(value)[:40]}, which is neither a path nor a file's bytes")
    if isinstance(value, str) and (start := DATA_URL.match(value)):
        try:
            return Given(kind, base64.b64decode(value[start.end() :]))
        except ValueError:
            raise RowError(f"its {kind} is not valid base64") from None
    if isinstance(value, str):
        return Given("video" if kind_of(value.strip()) == "video" else kind, value.strip())
    return Given(kind, value)


def _conversation(messages: Any, listed: list[Given]) -> tuple[list[Turn], list[Given]]:
    """The media come back in the order in which the turns show them."""
    if isinstance(messages, str):  # a CSV cell
        try:
            messages = json.loads(messages)
        except ValueError:
            raise RowError("its messages are text that is not JSON") from None
    if isinstance(messages, dict) and all(isinstance(column, list) for column in messages.values()):
        messages = [
            dict(zip(messages, values, strict=True)) for values in zip(*messages.values(), strict=False)
        ]
    if not messages or not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise RowError("its messages should be a list of {role, content} or {from, value}")
    parsed = [_turn(message) for message in messages]
    if not any(role == "user" for role, _ in parsed):
        raise RowError("the conversation has no turn by the user")
    if all(isinstance(piece, str) for _, pieces in parsed for piece in pieces):
        first = next(pieces for role, pieces in parsed if role == "user")
        first[:0] = [Given(kind, "") for kind, _ in listed]

    waiting, turns = list(listed), []
    shown: list[Given] = []
    for role, pieces in parsed:
        content: list[str | int] = []
        for piece in pieces:
            if isinstance(piece, str):
                content.append(piece)
                continue
            # LLaVA marks the place of a clip with <image> too.
            fitting = [one for one in waiting if one.kind == piece.kind] or waiting
            given = piece if piece.value else next(iter(fitting), None)
            if given is None:
                raise RowError(f"the conversation has a place for one more {piece.kind} than the row gives")
            if given in waiting:
                waiting.remove(given)
            content.append(len(shown))
            shown.append(given)
        turns.append(Turn(role, content))
    if waiting:
        raise RowError(
            f"the row gives {len(waiting)} more {waiting[0].kind} than the conversation has places for"
        )
    return turns, shown


def _turn(message: dict[str, Any]) -> tuple[str, list[str | Given]]:
    """A Given with no value marks a place for the row's next picture or clip."""
    speaker = message.get("role") or message.get("from")
    if (role := ROLES.get(str(speaker).lower())) is None:
        raise RowError(f"a turn has the role {speaker!r}, but only {', '.join(ROLES)} are known")
    content = message["content"] if message.get("content") is not None else message.get("value")
    pieces: list[Any] = []
    for item in content if isinstance(content, list) else [content]:
        item = item if isinstance(item, dict) else {"text": item}
        kind = str(item.get("type") or next((key for key in ("image", "video") if item.get(key)), "text"))
        kind = kind.removesuffix("_url")
        if kind == "text":
            text = _text(item.get("text"), "content") or ""
            parts: list[Any] = PLACEHOLDER.split(text) if role == "user" else [text]
            pieces += [Given(part, "") if number % 2 else part for number, part in enumerate(parts)]
        elif kind in ("image", "video") and role == "user":
            value = next((item[key] for key in (kind, f"{kind}_url", "path", "url") if item.get(key)), None)
            pieces.append(_given(kind, value) if value else Given(kind, ""))  # type: ignore[arg-type]
        else:
            raise RowError(f"a turn by the {role} holds {kind!r}, which Qwen3-VL's template has no place for")
    if role == "assistant" and (message.get("tool_calls") or not any(pieces)):
        raise RowError("a turn by the assistant has no text, or calls a tool")
    return role, [piece for piece in pieces if piece]
