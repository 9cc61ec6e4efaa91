"""Which of a recipe's settings decide a run's id."""

import os
from pathlib import Path
from typing import Any

from lmcore.base.hashing import checksum, digest
from lmcore.base.hub import current_revision
from lmcore.recipe import Recipe

# These change how a run is carried out or watched, not the model that it gives.
INCIDENTAL = {
    "device",
    "eval_every",
    "eval_tokens",
    "checkpoint_every",
    "keep_checkpoints",
    "processes",
    "micro_batch_size",
    "gradient_checkpointing",
    "precision",
    "compile",
    "tensorboard",
}


def shaping_settings(recipe: Recipe) -> dict[str, Any]:
    """Only what differs from the defaults, so that a release with a new key keeps every run's id.

    For a hub name, `revision` is the commit that its repository is at.
    """
    sections = recipe.model_dump(
        mode="json", include={"model", "optimizer", "scheduler", "train"}, exclude_defaults=True
    )
    train = {key: value for key, value in sections.get("train", {}).items() if key not in INCIDENTAL}
    sections["train"] = train
    if recipe.model.path and os.path.isdir(recipe.model.path):
        sections["model"]["path"] = _content(Path(recipe.model.path))
    elif recipe.model.path:
        sections["revision"] = current_revision(recipe.model.path)
    return {name: section for name, section in sections.items() if section}


def _content(folder: Path) -> str:
    sums = []
    for path in sorted(
        path for pattern in ("config.json", "*.safetensors", "*.bin") for path in folder.glob(pattern)
    ):
        with path.open("rb") as file:
            sums.append(checksum(file))
    return digest(sums)
