"""Choosing the field of a table that holds its text, and telling a table that has none."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lmcore.base.errors import quoted_names
from lmcore.masking.masker import masker_for
from lmcore.masking.settings import PERSONAL_KINDS
from lmcore.sources.kinds import suffix_of
from lmcore.sources.readers.delimited import USUAL_TEXT_NAMES
from lmcore.sources.readers.fields import MISSING, field_names, fold, lookup

URL = re.compile(r"https?://\S+")
CJK = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
# A number, an amount, a date or a code such as INV-2041.
NUMBER = re.compile(r"\W*([A-Z]{1,4}\W?)?\d[\d\W]*(T[\d\W]*Z?|[A-Z]{1,3}|[kKM%])?")
NAME = re.compile(
    r"((first|last|full|given|family|employee|customer|patient|staff|contact) ?)?name|surname|employee|姓名"
    r"|(vor|nach)name|(pré)?nom|nombre|apellidos?"
)
CONTACT = re.compile(
    r"\b(e-?mail|phone|mobile|tel|address|street|zip|postcode|ip|anschrift|adresse|telefon|téléphone|dirección)\b|电话|地址"
)
# A table that has one of these is about people, whatever else it holds.
IDENTIFYING = re.compile(
    r"\b(ssn|social security|national id|tax id|passport|iban|card number|password"
    r"|dob|birth ?date|date of birth|geburtsdatum|date de naissance|fecha de nacimiento)\b|身份证"
)
PAY = re.compile(r"\b(salary|wages?|pay|bonus|diagnosis|gehalt|lohn|salaire|salario)\b|工资")
ROW_NUMBER = re.compile(r"(.* )?(id|idx|index|label)|n|no|#|")
MIN_PROSE_WORDS = 5
MIN_WORDS_OF_A_FILE = 20  # that is a single record, and so may be a program's settings
SHORT_CELL_CHARS = 60


class NoTextColumn(Exception):
    """The message says what the table holds instead."""


def text_field(sizes: Mapping[str, int]) -> str | None:
    """Return the field with the most text, or `text` if that has a fair part of it."""
    if any(fold(name) == "text" and size * 5 >= max(sizes.values()) for name, size in sizes.items()):
        return "text"
    return max(sizes, key=sizes.__getitem__).strip() if sizes else None


def field_sizes(rows: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """Return the characters of text in each field. Numbers and personal data are not text."""
    cells = _cells(rows)
    return {
        name: 0 if _is_personal(name, values) else sum(map(_text_size, values))
        for name, values in cells.items()
    }


def check_is_text(rows: Sequence[Mapping[str, Any]], sizes: Mapping[str, int], file_name: str) -> None:
    """Raise NoTextColumn for a table of people, of numbers or of settings."""
    cells = _cells(rows)
    best = max(sizes, key=sizes.__getitem__)
    texts = [value for value in cells[best] if isinstance(value, str) and value.strip()]
    words = sum(len(text.split()) + len(CJK.findall(text)) / 2 for text in texts) / max(1, len(texts))
    is_called_text = any(fold(name.rpartition(".")[2]) in USUAL_TEXT_NAMES and sizes[name] for name in sizes)
    is_prose = bool(sizes[best]) and (is_called_text or words >= MIN_PROSE_WORDS or not texts)
    personal = [name for name, values in cells.items() if _is_personal(name, values)]
    has_names = any(NAME.fullmatch(fold(name)) for name in cells)
    sensitive = [
        name
        for name in cells
        if IDENTIFYING.search(fold(name))
        or (has_names and PAY.search(fold(name)))
        or _kinds_in(cells[name]) & {"ssn", "card", "iban"}
    ]
    if sensitive or (not is_prose and any(not NAME.fullmatch(fold(name)) for name in personal)):
        raise NoTextColumn(
            f"it is a table of personal data ({quoted_names(dict.fromkeys(sensitive + personal), 6)})"
        )
    is_one_object = suffix_of(file_name) == ".json" and len(rows) == 1
    if (
        is_one_object
        and not is_called_text
        and (texts or not sizes[best])
        and words * len(texts) < MIN_WORDS_OF_A_FILE
    ):
        raise NoTextColumn("it has one record with hardly any text, as a program's settings have")
    if not sizes[best]:
        raise NoTextColumn(f"no field holds text. Fields found: {quoted_names(sizes)}")
    numbers = [name for name, values in cells.items() if values and all(map(_is_number, values))]
    numbers = [name for name in numbers if not ROW_NUMBER.fullmatch(fold(name))]
    if not is_prose and (len(numbers) > 1 or (numbers and words < 3)):
        raise NoTextColumn(f"it is a table of numbers and labels ({quoted_names(sizes, 6)})")


def _cells(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return each field's values that are not empty, with lists flattened."""
    cells: dict[str, list[Any]] = {}
    for row in rows:
        for name in field_names(row):
            value = lookup(row, name)
            values = value if isinstance(value, list) else [value]
            cells.setdefault(name, []).extend(one for one in values if one not in (None, "", MISSING))
    return cells


def _is_number(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) < SHORT_CELL_CHARS and bool(NUMBER.fullmatch(value))
    return not isinstance(value, bytes | list | dict)


def _kinds_in(values: Sequence[Any]) -> set[str]:
    """Return the kinds of personal data that most of a column's first cells consist of."""
    masker, counts = masker_for(PERSONAL_KINDS), Counter[str]()
    for value in values[:20]:
        if isinstance(value, str) and len(value) < SHORT_CELL_CHARS:
            masked, masks = masker.mask_text(value.strip())
            counts.update(mask.kind for mask in masks if masked == f"[{mask.kind.upper()}]")
    return {kind for kind, count in counts.items() if count * 2 > len(values[:20])}


def _is_personal(name: str, values: Sequence[Any]) -> bool:
    # A column called `email` may hold whole messages.
    is_short = all(len(str(value)) < 2 * SHORT_CELL_CHARS for value in values)
    is_called_so = NAME.fullmatch(fold(name)) or CONTACT.search(fold(name)) or IDENTIFYING.search(fold(name))
    return bool(is_called_so and is_short and values) or bool(_kinds_in(values))


def _text_size(value: Any) -> int:
    """Count the characters of text in a value. Binary data is not text, and a URL counts as one."""
    if isinstance(value, bytes):
        return 0 if "\ufffd" in value[:200].decode(errors="replace")[:-1] else len(value)
    if not isinstance(value, str) or _is_number(value):
        return 0
    return 1 if URL.fullmatch(value) else len(value)
