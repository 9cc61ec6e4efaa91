"""The items of an evaluation set: texts to predict, and questions with a right answer."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lmcore.base.errors import InputError, quoted_names
from lmcore.sources.files import InputFile
from lmcore.sources.readers import fault, read_records, with_optional_fields
from lmcore.sources.readers.fields import MISSING, document_text, lookup
from lmcore.sources.readers.records import Broken, Record, Request
from lmcore.sources.settings import EvaluationSet

ITEMS_VERSION = 1  # raise it when the same files would give other items
MAX_SET_CHARACTERS = 64 << 20  # a set is held in memory, and scored whole after every run


class Question(NamedTuple):
    """Several choices of which one is right, or one continuation that the model should write by itself."""

    context: str
    answers: tuple[str, ...]  # each starts with the space that joins it to the context
    gold: int


Item = str | Question


def read_items(name: str, files: Sequence[InputFile], settings: EvaluationSet) -> list[Item]:
    """Read a whole set. A broken record is always an error, since leaving it out would change the score."""
    request = Request.of(settings, settings.text, separator=settings.separator, whole_rows=True)
    items: list[Item] = []
    characters = 0
    for file in files:
        for record in with_optional_fields(read_records(file, request), settings.text, {}):
            item = _to_item(record, settings.text) if isinstance(record, Record) else record
            if isinstance(item, Broken):
                raise fault(file, *item)
            assert isinstance(item, str | Question)
            characters += len(whole_text(item))
            if characters > MAX_SET_CHARACTERS:
                raise InputError(
                    f"The evaluation set {name!r} has over {MAX_SET_CHARACTERS:,} characters. Use a sample of it."
                )
            if whole_text(item).strip():
                items.append(item)
        file.check_unchanged()
    if not items:
        raise InputError(f"The evaluation set {name!r} has no text.")
    return items


def whole_text(item: Item) -> str:
    return item if isinstance(item, str) else item.context + "".join(item.answers)


def to_json_lines(items: Iterable[Item]) -> bytes:
    rows = ({"text": item} if isinstance(item, str) else item._asdict() for item in items)
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def from_json_lines(content: bytes) -> Iterator[Item]:
    for row in map(json.loads, content.splitlines()):
        yield row["text"] if "text" in row else Question(row["context"], tuple(row["answers"]), row["gold"])


def _to_item(record: Record, fields: Sequence[str]) -> Item | Broken:
    if isinstance(row := record.value, dict) and not fields:
        try:
            if _has(row, "choices"):
                return _choice_question(row)
            if _has(row, "continuation"):
                return _continuation_question(row)
        except ValueError as error:
            return Broken(record.line, str(error))
        if lookup(row, "text") is MISSING:
            return Broken(
                record.line,
                "an item needs `text`, or `query`, `choices` and `gold`, or `context` and `continuation`, "
                f"but this has {quoted_names(row)}. To score another field as text, name it in `text`",
            )
    text = document_text(record, fields or ["text"])
    return text if isinstance(text, Broken) else text.decode()


def _has(row: Mapping[str, Any], field: str) -> bool:
    return lookup(row, field) not in (MISSING, None)


def _text(row: Mapping[str, Any], field: str) -> str:
    if lookup(row, field) is MISSING:
        raise ValueError(f"a question needs `{field}`, but this has only {quoted_names(row)}")
    text = document_text(Record(0, row), [field])
    if isinstance(text, Broken):
        raise ValueError(text.reason)
    return text.decode()


def _choice_question(row: Mapping[str, Any]) -> Question:
    choices, gold = lookup(row, "choices"), lookup(row, "gold")
    if isinstance(choices, str):  # as a cell of a CSV file holds a list
        with suppress(ValueError):
            choices = json.loads(choices)
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError(f"`choices` should be a list of two or more texts, but is {choices!r:.60}")
    texts = [
        str(one) if isinstance(one, int | float) else _text({"choices": one}, "choices") for one in choices
    ]
    if not all(texts):
        raise ValueError("one of the `choices` is empty")
    if isinstance(gold, str) and gold in texts:
        gold = texts.index(gold)
    elif isinstance(gold, str) and gold.strip().isdecimal():
        gold = int(gold)
    if isinstance(gold, bool) or gold not in range(len(texts)):
        found = "missing" if gold is MISSING else f"{gold!r:.60}"
        raise ValueError(
            f"`gold` should be the right choice's number, from 0 to {len(texts) - 1}, but is {found}"
        )
    return Question(_text(row, "query"), tuple(f" {text}" for text in texts), int(gold))


def _continuation_question(row: Mapping[str, Any]) -> Question:
    context, continuation = _text(row, "context"), _text(row, "continuation")
    if not continuation:
        raise ValueError("`continuation` is empty")
    is_joined = not context or context[-1].isspace() or continuation[0].isspace()
    return Question(context, (continuation if is_joined else f" {continuation}",), 0)
