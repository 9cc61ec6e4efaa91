"""The recipe's `sources`, `split` and `evaluate`."""

import re
from typing import Annotated, Literal, Self

import webencodings
from pydantic import AfterValidator, Field, field_validator, model_validator

from lmcore.base.errors import unknown_name
from lmcore.base.settings import OneOrMany, RecipePath, Settings
from lmcore.sources.registry import READERS

Split = Literal["train", "validation"]
SPLITS: tuple[Split, Split] = ("train", "validation")
CHAT_COLUMNS = ("messages", "prompt", "input", "completion", "system", "history", "tools")
PAIR_COLUMNS = ("query", "positive", "negatives")
# For each kind of source: its keys that not all kinds have, and what its `columns` can name.
KEYS = {
    "text": {"text", "separator", "keep"},
    "chat": {"columns", "max_length", "keep"},
    "pairs": {"columns", "root"},
}
COLUMNS = {"text": (), "chat": CHAT_COLUMNS, "pairs": PAIR_COLUMNS}

ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
# Python's names for encodings that the web's standard calls something else.
ENCODING_ALIASES = {
    "utf-8-sig": "utf-8",
    "latin-1": "latin1",
    "utf-16-le": "utf-16le",
    "utf-16-be": "utf-16be",
    "cp932": "shift_jis",
    "cp936": "gbk",
    "cp949": "euc-kr",
    "cp950": "big5",
    "mac-roman": "macintosh",
}


def _unescape(separator: str) -> str:
    """Read \\n as a line break anywhere. YAML itself does so only between double quotes."""
    return re.sub(r"\\([nrt\\])(?![a-z])", lambda match: ESCAPES[match[1]], separator)


Separator = Annotated[str, Field(min_length=1), AfterValidator(_unescape)]


class FileSettings(Settings):
    """Where files are and how they were saved."""

    path: Annotated[tuple[RecipePath, ...], OneOrMany]
    exclude: Annotated[tuple[str, ...], OneOrMany] = ()  # patterns as in .gitignore
    format: str = "auto"
    records: str | None = None  # where a JSON file keeps its records
    encoding: str = "utf-8"
    quotes: bool | Literal["backslash"] = True

    @field_validator("format")
    @classmethod
    def _known_format(cls, name: str) -> str:
        if name != "auto" and name not in READERS:
            raise ValueError(unknown_name("format", name, ["auto", *READERS]))
        return name

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, label: str) -> str:
        name = label.lower().replace("_", "-")
        encoding = webencodings.lookup(label) or webencodings.lookup(ENCODING_ALIASES.get(name, name))
        if encoding is None or encoding.name == "replacement":
            raise ValueError(
                f"unknown encoding {label!r}. Common ones: utf-8, utf-16le, gb18030, big5, shift_jis, "
                "euc-kr, windows-1251, windows-1252."
            )
        return encoding.name

    @field_validator("path")
    @classmethod
    def _not_empty(cls, paths: tuple[str, ...]) -> tuple[str, ...]:
        if not paths:
            raise ValueError("is an empty list, but should name a file, folder or glob")
        return paths


class Source(FileSettings):
    kind: Literal["text", "chat", "pairs"] = "text"
    text: Annotated[tuple[str, ...], OneOrMany, Field(min_length=1)] = ("text",)
    separator: Separator | None = None
    weight: float | None = Field(None, ge=0)
    split: Split | None = None
    filters: bool = True
    keep: Annotated[tuple[str, ...], OneOrMany] = ()  # fields that go into the shards and exports
    columns: dict[str, str] = Field(default_factory=dict)
    max_length: int = Field(8192, ge=2, le=1 << 24)  # in tokens
    root: RecipePath | None = None  # a further folder in which pictures and clips may be

    @model_validator(mode="after")
    def _keys_suit_its_kind(self) -> Self:
        unsuited = set.union(*KEYS.values()) - KEYS[self.kind]
        if given := sorted(unsuited & self.model_dump(exclude_defaults=True).keys()):
            kinds = " or ".join(f"`kind: {kind}`" for kind, keys in KEYS.items() if given[0] in keys)
            way_out = f"It needs {kinds}"
            if given[0] == "text":
                way_out = "Its fields are named in `columns`"
            elif given[0] == "max_length" and self.kind == "pairs":
                way_out = "Texts are cut to train.seq_length"
            raise ValueError(f"`{given[0]}` is not for a source of {self.kind}. {way_out}")
        for name in self.columns:
            if name not in COLUMNS[self.kind]:
                raise ValueError(unknown_name("column", name, COLUMNS[self.kind]))
        return self


class EvaluationSet(FileSettings):
    text: Annotated[tuple[str, ...], OneOrMany] = ()  # by default, each record's fields say what it is
    separator: Separator | None = None

    @model_validator(mode="before")
    @classmethod
    def _paths_alone(cls, given: object) -> object:
        return {"path": given} if isinstance(given, str | list) else given


class SplitSettings(Settings):
    validation: float = Field(0.01, ge=0, lt=1)
    by: Literal["document", "tail"] = "document"
