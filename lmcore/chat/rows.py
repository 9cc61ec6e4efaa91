"""Reading a table's row as samples, from columns of their own or from a conversation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lmcore.base.errors import quoted_names
from lmcore.chat.conversations import TAG, count_places, read_conversation, read_media
from lmcore.chat.keys import OtherKeys
from lmcore.chat.turns import COLUMNS, Kind, Turn, simple_turns, texts_of
from lmcore.chat.values import Given, RowError, as_text, kind_of, present, several
from lmcore.sources.readers.fields import MISSING, field_names, fold, lookup
from lmcore.sources.readers.records import UNDECODABLE

USUAL_NAMES = {
    "image": ("image", "images", "file_name"),
    "video": ("video", "videos"),
    "messages": ("messages", "conversations"),
}
OTHER_NAMES = {"instruction": ("instruction", "system")}
KINDS: tuple[Kind, ...] = ("image", "video")


class Draft(NamedTuple):
    turns: list[Turn]
    media: list[Given]


def names_for(role: str, columns: Mapping[str, str]) -> tuple[str, ...]:
    """The columns that may hold a role. One that the recipe gives to another role is not among them."""
    if role in columns:
        return (columns[role],)
    usual = USUAL_NAMES.get(role) or OTHER_NAMES.get(role) or (role,)
    if not columns:
        return usual
    taken = set(map(fold, columns.values()))
    return tuple(name for name in usual if fold(name) not in taken)


def parse_row(row: dict[str, Any], columns: Mapping[str, str], keys: OtherKeys | None = None) -> list[Draft]:
    """One sample, or one for each of several captions, or none for a row with nothing in it.

    `keys` collects what the row asks for and the samples do not give. A caller that uses the samples must check it.
    """
    keys = keys or OtherKeys()
    values = _values(row, columns, keys)
    listed = [read_media(kind, one, keys) for kind in KINDS for one in several(values[kind])]
    prompt, instruction = as_text(values["prompt"], "prompt"), as_text(values["instruction"], "instruction")
    answers = [as_text(one, "text") for one in several(values["text"])] or [None]

    messages = values["messages"]
    if messages is None and prompt and listed and count_places(prompt, listed) == len(listed):
        messages, prompt = [{"role": "user", "content": prompt}], None
    if messages is not None:
        turns, media = read_conversation(messages, listed, keys)
        if not media:
            _check_no_stray_media(row)
        drafts = [Draft(_completed(turns, instruction, prompt, answer, keys), media) for answer in answers]
    elif media := listed:
        drafts = [Draft(simple_turns(len(media), prompt, answer, instruction), media) for answer in answers]
    elif prompt or any(answers):
        raise RowError("the row has text, but no image or video")
    else:
        return []
    _check(drafts)

    named = {fold(name.partition(".")[0]) for name in columns.values()}
    others = {key: value for key, value in present(row).items() if fold(key) not in named}
    if keys.of_row(others, {kind for kind, _ in media}):
        return drafts
    return [Draft([turn._replace(trained=False) for turn in turns], media) for turns, _ in drafts]


def _values(row: dict[str, Any], columns: Mapping[str, str], keys: OtherKeys) -> dict[str, Any]:
    """The value for each role, or None."""
    found = {
        role: {name: one for name in names_for(role, columns) if (one := lookup(row, name)) is not MISSING}
        for role in COLUMNS
    }
    if not any(found[role] for role in USUAL_NAMES):
        raise RowError(
            f"there is no image, video or messages field. Fields found: {quoted_names(field_names(row, 0))}. "
            "Name the right one in vision.columns"
        )
    values = {}
    for role, candidates in found.items():
        given = present(candidates)
        values[role] = next(iter(given.values()), None)
        given.pop("file_name", None)  # beside a picture, it only says what the file was called
        if any(several(one) != several(values[role]) for one in given.values()):
            keys.refusals.append(
                f"{quoted_names(given)} both give its {role}, and they differ. Name the right one in vision.columns"
            )
    return values


def _completed(
    turns: list[Turn], instruction: str | None, prompt: str | None, answer: str | None, keys: OtherKeys
) -> list[Turn]:
    """A conversation with the row's instruction and answer. Where it has its own, the row may only repeat it."""
    if instruction and turns[0].role != "system":
        turns = [Turn("system", [instruction]), *turns]
    if answer and turns[-1].role == "user":
        turns = [*turns, Turn("assistant", [answer])]
    said = [text.strip() for text in texts_of(turns)]
    for role, text in (("instruction", instruction), ("prompt", prompt), ("text", answer)):
        if text and not _repeats(text, said):
            keys.refusals.append(
                f"its {role} is not in its messages, which leave no place for it. Remove one of the two"
            )
    return turns


def _repeats(text: str, said: list[str]) -> bool:
    """Whether a text is a part of the conversation, or all of it written out."""
    part = TAG.sub("", text).strip()
    return any(part in one for one in said) or bool(said and all(one in text for one in said))


def _check_no_stray_media(row: dict[str, Any]) -> None:
    for key, value in row.items():
        if isinstance(value, str) and len(value) < 300 and kind_of(value) and key != "id":
            raise RowError(f"its picture or clip seems to be in {key!r}. Name that column in vision.columns")


def _check(drafts: list[Draft]) -> None:
    for turns, media in drafts:
        paths = [(kind, value) for kind, value in media if isinstance(value, str)]
        if any(
            kind == "video" and kind_of(path) == "image" and ".gif" not in path.lower()
            for kind, path in paths
        ):
            raise RowError(
                "its video is given as pictures. Join them into a clip, or list them under `image`"
            )
        try:
            "".join([*texts_of(turns), *(path for _, path in paths)]).encode()
        except UnicodeEncodeError:
            raise RowError(UNDECODABLE) from None
