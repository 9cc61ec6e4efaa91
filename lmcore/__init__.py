"""Raw files in, trained model out. Each name loads on first use, so that `import lmcore` is instant."""

import importlib
from typing import TYPE_CHECKING, Any

from lmcore import errors

if TYPE_CHECKING:
    from lmcore.commands.embed.embedder import Embedder
    from lmcore.commands.embed.files import embed
    from lmcore.commands.prepare import prepare, run
    from lmcore.dataset.dataset import Dataset
    from lmcore.tokenizer.loading import load_tokenizer
    from lmcore.training.optimizers import build_optimizer
    from lmcore.training.schedules import InverseSqrtScheduler, build_scheduler

__all__ = [
    "Dataset",
    "Embedder",
    "InverseSqrtScheduler",
    "build_optimizer",
    "build_scheduler",
    "embed",
    "errors",
    "load_tokenizer",
    "prepare",
    "run",
]
_MODULES = {
    "Dataset": "dataset.dataset",
    "Embedder": "commands.embed.embedder",
    "InverseSqrtScheduler": "training.schedules",
    "build_optimizer": "training.optimizers",
    "build_scheduler": "training.schedules",
    "embed": "commands.embed.files",
    "load_tokenizer": "tokenizer.loading",
    "prepare": "commands.prepare",
    "run": "commands.prepare",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'lmcore' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lmcore.{_MODULES[name]}"), name)
