"""What every section of a recipe shares: strict keys, path rules and readable errors."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from lmcore.base.errors import InputError, unknown_name
from lmcore.base.urls import is_url

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Settings(BaseModel):
    """The base of every section: frozen, refusing unknown keys, and refusing true or false as a number."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        if cls.model_config["extra"] == "forbid":
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(unknown_name("key", key, cls.model_fields))
        for key, field in cls.model_fields.items():
            if isinstance(data.get(key), bool) and not re.search("bool|Settings", str(field.annotation)):
                raise ValueError(f"{key} cannot be {str(data[key]).lower()}")
        # null asks for a key's default.
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


S = TypeVar("S", bound=Settings)


def parse(settings_class: type[S], data: object, where: str, folder: Path | None = None) -> S:
    """Validate settings. `where` opens the error message, and relative paths start at `folder`."""
    try:
        return settings_class.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        problems = "\n".join(f"  {_describe_problem(problem)}" for problem in error.errors())
        raise InputError(f"{where}:\n{problems}") from None


def parse_section(settings_class: type[S], config: Mapping[str, Any], name: str) -> S:
    """Validate one section of a mapping that is shaped like a recipe, and ignore the others."""
    if name not in config and (similar := difflib.get_close_matches(name, list(config), n=1, cutoff=0.8)):
        raise InputError(unknown_name("section", similar[0], [name]))
    if name not in config and (misplaced := [key for key in config if key in settings_class.model_fields]):
        raise InputError(f"The settings should be nested, as in {{{name!r}: {{{misplaced[0]!r}: ...}}}}.")
    return parse(settings_class, config.get(name) or {}, f"The {name} settings are wrong")


def flatten(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value of nested settings, with its dotted key."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _describe_problem(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        message = "is required"
    elif problem["type"] in ("model_type", "dict_type"):
        message = f"should hold keys and values, but is {problem['input']!r}"
    else:
        message = f"{problem['msg'].removeprefix('Input ')}, but is {problem['input']!r}"
    return f"{key}: {message}" if key else message


def one_of(kind: str, names: tuple[str, ...]) -> AfterValidator:
    """Return a validator that accepts only `names`, and suggests the nearest one."""

    def check(name: str) -> str:
        if name not in names:
            raise ValueError(unknown_name(kind, name, names))
        return name

    return AfterValidator(check)


def _expand_variables(path: str) -> str:
    def lookup(match: re.Match[str]) -> str:
        # An empty value would quietly turn ${DATA}/books into /books.
        if not os.environ.get(match[1]):
            raise ValueError(f"{path!r} needs the environment variable {match[1]}, which is not set")
        # A / or # in a password would end the URL's host there, and show the rest as a path.
        in_user = re.search("://[^/]*$", path[: match.start()]) and re.match("[^/]*@", path[match.end() :])
        value = os.environ[match[1]]
        return re.sub(r"[/?#\[\]\s]", lambda mark: quote(mark[0], safe=""), value) if in_user else value

    if not path.strip():
        raise ValueError("is empty, but should be a path")
    return os.path.expanduser(re.sub(r"\$\{(\w+)\}", lookup, path))


def _resolve(path: str, info: ValidationInfo) -> str:
    path = _expand_variables(path).removeprefix("file://")
    folder = (info.context or {}).get("folder") or ""
    return path if is_url(path) else os.path.abspath(os.path.join(folder, path))


def _resolve_unless_hub_name(path: str, info: ValidationInfo) -> str:
    local = _resolve(path, info)
    name = _expand_variables(path)
    return name if HUB_NAME.fullmatch(name) and not os.path.exists(local) else local


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


RecipePath = Annotated[str, AfterValidator(_resolve)]  # a URL, or a path from the recipe's folder
PathOrHubName = Annotated[str, AfterValidator(_resolve_unless_hub_name)]  # a path is absolute afterwards
OneOrMany = BeforeValidator(_as_list)
