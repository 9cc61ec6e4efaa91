"""What the last published build was made from, and how the present inputs differ."""

from typing import Any

from lmcore.recipe import Recipe
from lmcore.storage.store import Stored

LAST_INPUTS = "cache/inputs.json"


class Inputs(Stored):
    settings: dict[str, Any]  # by dotted key
    files: dict[str, dict[str, str]]  # source: name: checksum


def dataset_settings(recipe: Recipe, exclude_defaults: bool = False) -> dict[str, Any]:
    """Return the settings that shape a version, without paths, which count only through the files they match."""
    places = {"path", "exclude", "root"}
    settings = recipe.model_dump(
        mode="json",
        include={"sources", "bad_records", "clean", "split", "vision"},
        exclude={"sources": {"__all__": places}, "vision": places, "clean": {"decontaminate": places}},
        exclude_defaults=exclude_defaults,
    )
    if "filters" in settings.get("clean", {}):
        settings["clean"]["filters"] = [one.name for one in recipe.clean.filters]
    return settings


def dotted_settings(recipe: Recipe) -> dict[str, Any]:
    return _flatten(dataset_settings(recipe) | {"export": {"format": recipe.export and recipe.export.format}})


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def differences(before: Inputs | None, now: Inputs) -> list[dict[str, str]]:
    """Each is a `change` (new, edited, removed, renamed or set) of `what`."""
    if before is None:
        return []
    found = [
        {"change": "set", "what": key, "detail": f"{before.settings[key]!r} to {value!r}"}
        for key, value in now.settings.items()
        if before.settings.get(key, value) != value
    ]
    for source in dict.fromkeys([*now.files, *before.files]):
        old, new = before.files.get(source, {}), now.files.get(source, {})
        gone: dict[str, list[str]] = {}
        for name in sorted(old.keys() - new.keys()):
            gone.setdefault(old[name], []).append(name)
        for name, checksum in new.items():
            if name not in old and gone.get(checksum):
                found.append(
                    {
                        "change": "renamed",
                        "what": f"{source}: {name}",
                        "detail": f"was {gone[checksum].pop()}",
                    }
                )
            elif old.get(name) != checksum:
                found.append(
                    {"change": "edited" if name in old else "new", "what": f"{source}: {name}", "detail": ""}
                )
        found += [
            {"change": "removed", "what": f"{source}: {name}", "detail": ""}
            for names in gone.values()
            for name in names
        ]
    return found
