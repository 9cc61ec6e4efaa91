"""A recipe before it is checked: its YAML, and the profile and overrides that are laid over it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from lmcore.base.errors import InputError, unknown_name

# Keys of `train`. Each says how long a run is, and replaces the others.
LENGTH_KEYS = ("steps", "epochs", "minutes")
# The sections whose other keys depend on their `type`, each with its default type.
TYPED_SECTIONS = {"tokenizer": "bpe", "model": "qwen3"}


def _load_yaml(text: str | bytes) -> Any:
    # YAML 1.2, where 3e-4 is a number, `no` is a word and a repeated key is an error.
    return YAML(typ="safe", pure=True).load(text)


def read_recipe(path: Path) -> dict[str, Any]:
    if path.suffix in (".csv", ".tsv", ".jsonl", ".parquet", ".gz") or path.is_dir():
        raise InputError(f"{path} is not a recipe. If it is your data, `lmcore init` writes a recipe for it.")
    try:
        given = _load_yaml(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}," if mark else ""
        problem = getattr(error, "problem", None) or error
        raise InputError(f"The recipe {path}{where} is not valid YAML: {problem}") from None
    if not isinstance(given, dict):
        raise InputError(f"The recipe {path} should hold keys, as in sources: {{books: {{path: data}}}}.")
    return given


def find_profile(given: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    profiles = given.get("profiles")
    profiles = {str(key): value for key, value in profiles.items()} if isinstance(profiles, dict) else {}
    if name not in profiles:
        raise InputError(f"{path}: {unknown_name('profile', name, profiles)}")
    if not isinstance(profiles[name], dict | None):
        raise InputError(f"{path}: profiles.{name} should hold keys and values, but is {profiles[name]!r}.")
    return profiles[name] or {}


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    layer: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"The override {override!r} should be KEY=VALUE, as in optimizer.lr=1e-3.")
        try:
            value = _load_yaml(text)
        except (YAMLError, ValueError):
            value = text  # such as a glob, which YAML takes for an alias
        for part in reversed(key.split(".")):
            value = {part: value}
        layer = merge(layer, value)
    return layer


def apply_layer(base: dict[str, Any], layer: dict[str, Any]) -> dict[str, Any]:
    """Apply a profile or overrides. A section whose type they change is replaced, not merged."""
    merged = merge(base, layer)
    if isinstance(train := layer.get("train"), dict) and any(map(train.get, LENGTH_KEYS)):
        merged["train"] = merged["train"] | {key: train.get(key) for key in LENGTH_KEYS}
    for section, default_type in TYPED_SECTIONS.items():
        old, new = base.get(section), layer.get(section)
        if isinstance(old, dict) and isinstance(new, dict):
            old_type = old.get("type", None if section == "model" and "path" in old else default_type)
            becomes_saved = section == "model" and new.get("path") and "path" not in old
            if new.get("type", old_type) != old_type or becomes_saved:
                # A size suits any type of new model.
                kept = {"size": old["size"]} if "size" in old and not new.get("path") else {}
                merged[section] = kept | new
    return merged


def merge(base: dict[str, Any], layer: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in layer.items():
        old = merged.get(key)
        merged[key] = merge(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return merged
