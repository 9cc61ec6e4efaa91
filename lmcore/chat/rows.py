"""Reading a table's row as samples, from columns of their own or from a conversation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lmcore.base.errors import quoted_names
from lmcore.chat.conversations import TAG, count_placeholders, read_conversation, read_media
from lmcore.chat.keys import OtherKeys
from lmcore.chat.turns import COLUMNS, Kind, Turn, simple_turns, texts_of
from lmcore.chat.values import Media, RowError, as_list, as_text, check_encodes, kind_of, non_empty
from lmcore.sources.readers.fields import MISSING, field_names, fold, lookup

# The columns that a role is looked for in. A table needs one of these three roles.
USUAL_NAMES = {
    "image": ("image", "images", "file_name"),
    "video": ("video", "videos"),
    "messages": ("messages", "conversations"),
}
TEXT_NAMES = {"instruction": ("instruction", "system")}
KINDS: tuple[Kind, ...] = ("image", "video")


class Draft(NamedTuple):
    """A sample whose media have not been found or decoded yet."""

    turns: list[Turn]
    media: list[Media]


def names_for(role: str, columns: Mapping[str, str]) -> tuple[str, ...]:
    """Return the columns that may hold a role, leaving out those that the recipe gives to another role."""
    if role in columns:
        return (columns[role],)
    usual = USUAL_NAMES.get(role) or TEXT_NAMES.get(role) or (role,)
    if not columns:
        return usual
    taken = set(map(fold, columns.values()))
    return tuple(name for name in usual if fold(name) not in taken)


def parse_row(row: dict[str, Any], columns: Mapping[str, str], keys: OtherKeys | None = None) -> list[Draft]:
    """Return a row's samples: one, or one for each of several captions, or none if the row is empty.

    `keys` collects what the row asks for and the samples do not give. A caller that uses the samples must check it.
    """
    keys = keys or OtherKeys()
    values = _values_by_role(row, columns, keys)
    row_media = [read_media(kind, value, keys) for kind in KINDS for value in as_list(values[kind])]
    prompt = as_text(values["prompt"], "prompt")
    instruction = as_text(values["instruction"], "instruction")
    answers = [as_text(value, "text") for value in as_list(values["text"])] or [None]

    messages = values["messages"]
    if messages is None and prompt and row_media and count_placeholders(prompt, row_media) == len(row_media):
        messages = [{"role": "user", "content": prompt}]
        prompt = None
    if messages is not None:
        turns, media = read_conversation(messages, row_media, keys)
        if not media:
            _check_no_stray_media(row)
        drafts = [
            Draft(_merge_columns(turns, instruction, prompt, answer, keys), media) for answer in answers
        ]
    elif media := row_media:
        drafts = [Draft(simple_turns(len(media), prompt, answer, instruction), media) for answer in answers]
    elif prompt or any(answers):
        raise RowError("the row has text, but no image or video")
    else:
        return []
    for draft in drafts:
        _check_draft(draft)

    named = {fold(name.partition(".")[0]) for name in columns.values()}
    others = {key: value for key, value in non_empty(row).items() if fold(key) not in named}
    if keys.check_row(others, {kind for kind, _ in media}):
        return drafts
    return [Draft([turn._replace(trained=False) for turn in turns], media) for turns, _ in drafts]


def _values_by_role(row: dict[str, Any], columns: Mapping[str, str], keys: OtherKeys) -> dict[str, Any]:
    """Return the row's value for each role, or None."""
    fields = {role: {name: lookup(row, name) for name in names_for(role, columns)} for role in COLUMNS}
    if all(value is MISSING for role in USUAL_NAMES for value in fields[role].values()):
        raise RowError(
            f"there is no image, video or messages field. Fields found: {quoted_names(field_names(row, 0))}. "
            "Name the right one in vision.columns"
        )
    values = {}
    for role in COLUMNS:
        filled = non_empty({name: value for name, value in fields[role].items() if value is not MISSING})
        values[role] = next(iter(filled.values()), None)
        filled.pop("file_name", None)  # beside a picture, it only says what the file was called
        if any(as_list(value) != as_list(values[role]) for value in filled.values()):
            keys.refusals.append(
                f"{quoted_names(filled)} both give its {role}, and they differ. Name the right one in vision.columns"
            )
    return values


def _merge_columns(
    turns: list[Turn], instruction: str | None, prompt: str | None, answer: str | None, keys: OtherKeys
) -> list[Turn]:
    """Add the row's instruction and answer to its conversation. If that has its own, they must agree."""
    if instruction and turns[0].role != "system":
        turns = [Turn("system", [instruction]), *turns]
    if answer and turns[-1].role == "user":
        turns = [*turns, Turn("assistant", [answer])]
    texts = [text.strip() for text in texts_of(turns)]
    for role, text in (("instruction", instruction), ("prompt", prompt), ("text", answer)):
        if text and not _is_repeated(text, texts):
            keys.refusals.append(
                f"its {role} is not in its messages, which leave no place for it. Remove one of the two"
            )
    return turns


def _is_repeated(text: str, texts: list[str]) -> bool:
    """Return whether a text is a part of the conversation, or all of it written out."""
    part = TAG.sub("", text).strip()
    return any(part in turn for turn in texts) or bool(texts and all(turn in text for turn in texts))


def _check_no_stray_media(row: dict[str, Any]) -> None:
    for key, value in row.items():
        if isinstance(value, str) and len(value) < 300 and kind_of(value) and key != "id":
            raise RowError(f"its picture or clip seems to be in {key!r}. Name that column in vision.columns")


def _check_draft(draft: Draft) -> None:
    paths = [(kind, value) for kind, value in draft.media if isinstance(value, str)]
    for kind, path in paths:
        if kind == "video" and kind_of(path) == "image" and ".gif" not in path.lower():
            raise RowError(
                "its video is given as pictures. Join them into a clip, or list them under `image`"
            )
    check_encodes("".join([*texts_of(draft.turns), *(path for _, path in paths)]))
