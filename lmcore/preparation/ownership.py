"""Which recipe an output belongs to, so that a second one cannot replace its dataset by accident."""

import os
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from lmcore.base.errors import InputError, quoted_names
from lmcore.base.hashing import digest
from lmcore.base.redaction import public_url
from lmcore.base.urls import is_url
from lmcore.dataset.manifest import Manifest
from lmcore.recipe import Recipe
from lmcore.sources.files import as_utf8_name
from lmcore.storage.layout import OWNER
from lmcore.storage.store import Store, Stored

A_DICT = "<a dict>"  # in place of the file's name


class Owner(Stored):
    recipe: str  # its path
    from_output: str  # the same path, from the output
    inputs: str  # a hash of the sources' names, paths and fields
    inputs_as_written: str  # the same, with paths from the recipe's folder


def check_owner(store: Store, recipe: Recipe, current: Manifest | None) -> None:
    """Refuse a recipe that is neither the owner, edited or moved, nor one with the same sources."""
    way_out = f"Give this recipe an `output` of its own. To hand that one over, delete {store.path(OWNER)}."
    try:
        owner = Owner.model_validate_json(store.read(OWNER))
    except FileNotFoundError:
        if current and current.is_from_first_release:
            _check_by_names(store, recipe, current)
        return
    except ValidationError:
        raise InputError(
            f"{store.path(OWNER)} is damaged, so the output's recipe is unknown. {way_out}"
        ) from None
    now = _as_owner(store, recipe)
    same_file = owner.recipe == now.recipe or owner.from_output == now.from_output
    if recipe.is_dict and current:  # every dict in a folder has the same stand-in for a file
        same_file = same_file and _shares_a_source(recipe, current)
    is_gone = not owner.recipe.endswith(A_DICT) and not Store("/").exists(owner.recipe)
    moved = is_gone and owner.inputs_as_written == now.inputs_as_written
    if not (same_file or moved or owner.inputs == now.inputs):
        raise InputError(
            f"{store.root} holds the dataset of {owner.recipe}, which has other sources and would lose it. {way_out}"
        )


def recipe_name(store: Store) -> str | None:
    """Return the name of the recipe that owns the output, if a file does."""
    with suppress(FileNotFoundError, ValidationError):
        if not (file := Owner.model_validate_json(store.read(OWNER)).recipe).endswith(A_DICT):
            return Path(file).stem
    return None


def _check_by_names(store: Store, recipe: Recipe, current: Manifest) -> None:
    """Check an output of release 0.1.0, which recorded no owner, by the names of its sources."""
    if not _shares_a_source(recipe, current):
        raise InputError(
            f"{store.root} holds a dataset of other sources ({quoted_names(current.sources or ['vision'])}), which "
            "would be lost. Give this recipe an `output` of its own. If you renamed the sources, prepare once with "
            "their old names."
        )


def _shares_a_source(recipe: Recipe, current: Manifest) -> bool:
    return any(name in recipe.all_sources for name, _, _ in current.by_source())


def take_ownership(store: Store, recipe: Recipe) -> None:
    """Record the recipe as the output's owner. A dict only borrows the output of a recipe that is a file."""
    if recipe.is_dict and store.exists(OWNER) and A_DICT.encode() not in store.read(OWNER):
        return
    store.write_if_changed(OWNER, _as_owner(store, recipe).model_dump_json(indent=2).encode())


def _as_owner(store: Store, recipe: Recipe) -> Owner:
    def hash_inputs(start: str) -> str:
        described = {}
        for key, settings in recipe.inputs.items():
            paths = [
                public_url(path) if is_url(path) else os.path.relpath(path, start) for path in settings.path
            ]
            described[key] = [paths, settings.model_dump(include={"exclude", "records", "text"})]
        return digest(
            {key: value for key, value in described.items() if key.startswith(("sources", "vision"))}
        )

    file = as_utf8_name(os.path.realpath(recipe.file.with_name(A_DICT) if recipe.is_dict else recipe.file))
    return Owner(
        recipe=file,
        from_output=as_utf8_name(store.relative_path(file)),
        inputs=hash_inputs("/"),
        inputs_as_written=hash_inputs(str(recipe.file.parent)),
    )
