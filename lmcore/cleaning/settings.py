"""The recipe's `clean`."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from lmcore.base.errors import unknown_name
from lmcore.base.settings import OneOrMany, Settings
from lmcore.cleaning.rules import RULES
from lmcore.masking.settings import SECRET_KINDS, KindsToMask, PersonalKind
from lmcore.sources.settings import FileSettings

DEFAULT_NGRAM = 13
# The codes that language.py gives. They are listed here since its model takes a second to load.
LANGUAGE_CODES = """
ace af am an ar as az ba bcl be bg bn br bs ca crh cs cy da de dz el en eo es et eu ext fa fi fo fr fuv fy
ga gcf gcr gd gl gom grc gu gug guw ha hbo he hi hr ht hu hy id ig is it ja jv ka kab kik kk km kn ko ku ky
la lb lg lij ln lo lt ltg lv mg mk ml mn mr ms mt my ne nl no nso oc om or pa pl ps pt qu ro ru rw sa sdh se
si sk sl sn so sq sr st sv sw ta te tg th tk tl tr tt ug uk ur uz uzs vec vi vo wa xh yo zh zu
"""
LANGUAGES = LANGUAGE_CODES.split()
CONDITION = re.compile(r"\s*(?P<field>[^<>=!]+?)\s*(?P<operator><=|>=|==|!=|<|>)\s*(?P<value>[^<>=\s].*?)\s*")
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d:\d\d(:\d\d)?)?)?")
QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
WORD = re.compile(r"(?!(null|none)$)[^\W\d][\w./:-]*", re.IGNORECASE)
FUNCTION = re.compile(r"(?P<module>[^:\s]+)[:.](?P<name>[^\W\d]\w*)")


class Filter(Settings):
    """Exactly one of `rule`, `where` and `function`."""

    rule: str | None = None
    where: str | None = None
    function: str | None = None
    folder: str = ""  # the recipe's, where a function is looked for first

    @model_validator(mode="before")
    @classmethod
    def _from_one_line(cls, given: Any, info: ValidationInfo) -> Any:
        if callable(given):
            raise ValueError(
                "a function has to be in a file, so that edits to it are noticed. Name it as `module:function`"
            )
        if isinstance(given, str):
            if CONDITION.fullmatch(given):
                given = {"where": given}
            else:
                given = {"function" if FUNCTION.fullmatch(given) else "rule": given}
        if isinstance(given, dict):
            return {"folder": str((info.context or {}).get("folder") or ""), **given}
        return given

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        others = "A filter can also be a condition, as in `language_score >= 0.65`, or a function, as in `mine:keep`."
        if self.rule and self.rule not in RULES:
            raise ValueError(f"{unknown_name('filter', self.rule, RULES)} {others}")
        malformed = (self.where and not CONDITION.fullmatch(self.where)) or (
            self.function and not FUNCTION.fullmatch(self.function)
        )
        if malformed or sum(map(bool, (self.rule, self.where, self.function))) != 1:
            raise ValueError(f"should be one of {', '.join(RULES)}. {others}")
        if condition := self.condition:
            value, ordered = condition["value"], condition["operator"] not in ("==", "!=")
            # Anything else would be compared as text, and quietly keep the wrong documents.
            plain = re.match(NUMBER, value) or DATE.fullmatch(value) or QUOTED.fullmatch(value)
            if not plain and (ordered or not WORD.fullmatch(value)):
                raise ValueError(
                    f"in {self.where!r}, {value!r} should be one number, date, word or text in quotes. "
                    "List each condition as a filter of its own"
                )
        return self

    @property
    def name(self) -> str:
        """The filter as the recipe gives it, without the folder of a function that is named by its path."""
        return self.rule or self.where or os.path.basename(self.function or "")

    @property
    def may_rewrite(self) -> bool:
        return RULES[self.rule].rewrites if self.rule else bool(self.function)

    @property
    def condition(self) -> re.Match[str] | None:
        return CONDITION.fullmatch(self.where) if self.where else None


class DecontaminateSettings(FileSettings):
    text: Annotated[tuple[str, ...], OneOrMany] = ()  # by default, every field that holds text
    ngram: int = Field(DEFAULT_NGRAM, ge=4, le=200)


class CleanSettings(Settings):
    dedup: Literal["none", "exact", "near"] = "none"
    similarity: float = Field(0.8, ge=0.5, le=1)
    min_chars: int | None = Field(None, ge=0)
    max_chars: int | None = Field(None, ge=1)
    filters: Annotated[tuple[Filter, ...], OneOrMany] = ()
    decontaminate: DecontaminateSettings | None = None
    language: Annotated[tuple[str, ...], OneOrMany] = ()
    secrets: Literal["auto", "mask", "off"] | bool = "auto"  # `auto` masks in loose files, and not in records
    pii: Annotated[tuple[PersonalKind, ...], OneOrMany] = ()

    @field_validator("language")
    @classmethod
    def _known_languages(cls, codes: tuple[str, ...]) -> tuple[str, ...]:
        for code in codes:
            if code.lower() not in LANGUAGES:
                raise ValueError(unknown_name("language code", code, LANGUAGES))
        return tuple(sorted({code.lower() for code in codes}))

    @field_validator("secrets", mode="before")
    @classmethod
    def _known_choice(cls, given: object) -> object:
        if isinstance(given, bool):
            return "mask" if given else "off"
        if given not in ("auto", "mask", "off"):
            raise ValueError(unknown_name("choice", given, ["auto", "mask", "off"]))
        return given

    @property
    def masks(self) -> KindsToMask:
        personal = tuple(sorted(set(self.pii)))
        return KindsToMask(
            in_loose_files=personal + (SECRET_KINDS if self.secrets != "off" else ()),
            in_records=personal + (SECRET_KINDS if self.secrets == "mask" else ()),
        )

    @field_validator("decontaminate", mode="before")
    @classmethod
    def _paths_alone(cls, given: object) -> object:
        return {"path": given} if isinstance(given, str | list) else given

    @property
    def metadata_fields(self) -> tuple[str, ...]:
        return tuple(sorted({filter.condition["field"] for filter in self.filters if filter.condition}))

    @property
    def needs_stored_text(self) -> bool:
        """Whether documents are cached whole, since each night's merge reads some from all over the dataset."""
        return self.dedup == "near" or self.has_filters

    @property
    def has_filters(self) -> bool:
        return bool(self.min_chars or self.max_chars or self.filters or self.language)
