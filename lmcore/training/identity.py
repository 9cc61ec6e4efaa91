"""Which of a recipe's settings decide a run's id, and which its record holds."""

import os
from pathlib import Path

from lmcore.base.hashing import checksum, digest
from lmcore.base.hub import current_revision
from lmcore.base.recipe_layers import LENGTH_KEYS
from lmcore.dataset.manifest import Manifest
from lmcore.recipe import Recipe
from lmcore.retrieval.settings import PIXEL_KEYS
from lmcore.runs.records import RunSettings

# These change how a run is carried out or watched, not the model that it gives.
NOT_IN_RUN_ID = {
    "device",
    "eval_every",
    "eval_tokens",
    "checkpoint_every",
    "keep_checkpoints",
    "processes",
    "sharding",
    "micro_batch_size",
    "gradient_checkpointing",
    "precision",
    "compile",
    "tensorboard",
}


def shaping_settings(recipe: Recipe) -> RunSettings:
    """Return the settings that shape the model, which a run's id covers.

    Defaults are left out, so that a release with a new key keeps every run's id. With `model.size`, every key
    that is given counts, even at its default, since it then overrides a rule.
    For a hub name, `revision` is the commit that its repository is at.
    """
    sections = recipe.model_dump(
        mode="json",
        include={"model", "optimizer", "scheduler", "train", "embedding"},
        exclude={"embedding": PIXEL_KEYS},
        exclude_defaults=not recipe.model.size,
        exclude_unset=bool(recipe.model.size),
    )
    train = sections.get("train", {})
    sections["train"] = {key: value for key, value in train.items() if key not in NOT_IN_RUN_ID}
    if recipe.model.path and os.path.isdir(recipe.model.path):
        sections["model"]["path"] = _hash_model_files(Path(recipe.model.path))
    elif recipe.model.path:
        sections["revision"] = current_revision(recipe.model.path)
    return {name: section for name, section in sections.items() if section}


def whole_settings(recipe: Recipe, manifest: Manifest) -> RunSettings:
    """Return all the settings behind a run. Those of the data are its version's, which has no paths or passwords."""
    settings = recipe.model_dump(mode="json", include={"model", "optimizer", "scheduler", "train", "promote"})
    if manifest.pairs:
        settings["embedding"] = recipe.embedding.model_dump(mode="json") | manifest.settings["embedding"]
    if manifest.has_pairs_with_media:
        settings["model"]["type"] = recipe.model.for_pairs_with_media().type
    del settings["model"]["type" if recipe.model.path else "path"]
    if not recipe.model.size:
        del settings["model"]["size"]
    length = "minutes" if recipe.train.minutes else "epochs" if recipe.train.epochs else "steps"
    for key in set(LENGTH_KEYS) - {length}:
        del settings["train"][key]
    return manifest.settings | settings


def _hash_model_files(folder: Path) -> str:
    paths = [path for pattern in ("config.json", "*.safetensors", "*.bin") for path in folder.glob(pattern)]
    sums = []
    for path in sorted(paths):
        with path.open("rb") as file:
            sums.append(checksum(file))
    return digest(sums)
