"""Settings as a person would write them in YAML."""

import json
import re
from typing import Any

NEEDS_NO_QUOTES = re.compile(r"(?!(true|false|null)$)([^\W\d]|/|\.\./)[\w./*-]*", re.IGNORECASE)
Section = dict[str, Any]  # keys and values as they are written in the recipe


def comment(note: str) -> str:
    return f"# {note[0].upper()}{note[1:]}.\n"


def yaml_lines(settings: Section, indent: str) -> str:
    lines = ""
    for key, value in settings.items():
        if isinstance(value, list):
            lines += f"{indent}{key}:\n" + "".join(f"{indent}  - {as_yaml(item)}\n" for item in value)
        else:
            lines += f"{indent}{key}: {as_yaml(value)}\n"
    return lines


def as_yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {as_yaml(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    if isinstance(value, str) and NEEDS_NO_QUOTES.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
