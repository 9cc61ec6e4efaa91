"""Checkpoints: all that a run needs to go on as if it had never stopped."""

import pickle
import re
import zipfile
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

import torch

from lmcore.base.errors import DamagedError, InputError, LmcoreError
from lmcore.runs.run import Run
from lmcore.storage.watched_file import WatchedFile
from lmcore.training.process_group import ProcessGroup

CHECKPOINT_VERSION = 1
ARCHIVE_ERROR = re.compile("PytorchStreamReader|inline_container")  # from torch's own zip reader


@dataclass
class Progress:
    step: int = 0  # which is also the position in the data
    best_step: int | None = None
    best_loss: float | None = None
    best_over_tokens: int | None = None  # train.eval_tokens then; a loss over another sample does not compare

    def update_best(self, loss: float, eval_tokens: int) -> None:
        if self.best_loss is None or self.best_over_tokens != eval_tokens or loss < self.best_loss:
            self.best_step = self.step
            self.best_loss = loss
            self.best_over_tokens = eval_tokens


@dataclass
class TrainState:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    progress: Progress


class Checkpoint(TypedDict):
    """The content of a checkpoint's file. It is a plain dict, so that loading it runs no code."""

    version: int
    progress: dict[str, Any]
    model: dict[str, torch.Tensor]
    optimizer: dict[str, Any]  # torch's state_dict
    scheduler: dict[str, Any]
    random: dict[str, list[torch.Tensor]]  # by device type, then by rank


def _rng_module(group: ProcessGroup) -> Any:
    return torch if group.device.type == "cpu" else torch.get_device_module(group.device)


def _frozen_names(model: torch.nn.Module) -> set[str]:
    return {name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}


def write_checkpoint(run: Run, state: TrainState, group: ProcessGroup) -> None:
    """Write one file for the whole group. Frozen weights are left out, since the run's settings give them again."""
    random = group.gather(_rng_module(group).get_rng_state())
    if not group.is_main_process:
        return
    frozen = _frozen_names(state.model)
    checkpoint: Checkpoint = {
        "version": CHECKPOINT_VERSION,
        "progress": asdict(state.progress),
        "model": {name: tensor for name, tensor in state.model.state_dict().items() if name not in frozen},
        "optimizer": state.optimizer.state_dict(),
        "scheduler": state.scheduler.state_dict(),
        "random": {group.device.type: random},
    }
    name = run.checkpoint_name(state.progress.step)
    with run.store.create(name, durable=True, scratch=run.scratch) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch hides a full disk behind its own error
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _load_unless_damaged(file: Any) -> Checkpoint | None:
    try:
        if zipfile.ZipFile(file).testzip():
            return None
    except MemoryError:
        raise
    except Exception:  # a changed header can give almost any error
        return None
    file.seek(0)
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        return None
    except RuntimeError as error:
        if "alloc" in str(error):
            raise MemoryError(str(error)) from None
        if not ARCHIVE_ERROR.search(str(error)):
            raise
        return None


def read_checkpoint(run: Run, step: int) -> Checkpoint | None:
    """Return a checkpoint, or None if it is gone, damaged, or holds anything but tensors and plain values.

    A damaged checkpoint is later deleted, so a failed read or a lack of memory must raise instead.
    """
    name = run.checkpoint_name(step)
    try:
        file = run.store.open(name)
    except FileNotFoundError:
        return None
    with file, WatchedFile(file) as watched:
        try:
            checkpoint = _load_unless_damaged(watched)
        except Exception as error:
            watched.error = watched.error or error
    if isinstance(watched.error, MemoryError):
        raise LmcoreError(
            f"There is too little memory to read {run.store.path(name)}. "
            "Free some, and the same command resumes from it."
        )
    if watched.error:
        raise watched.error
    if checkpoint is not None and checkpoint["version"] > CHECKPOINT_VERSION:
        raise InputError(f"{name} has format version {checkpoint['version']}. Upgrade lmcore.")
    return checkpoint


def load_weights(model: torch.nn.Module, checkpoint: Checkpoint) -> None:
    current = model.state_dict()
    model.load_state_dict({name: current[name] for name in _frozen_names(model)} | checkpoint["model"])


def restore(state: TrainState, checkpoint: Checkpoint, group: ProcessGroup) -> None:
    try:
        load_weights(state.model, checkpoint)
    except RuntimeError as error:
        if "state_dict" not in str(error):
            raise
        raise DamagedError(
            f"The checkpoint does not fit the model ({' '.join(str(error).split())[:300]}). Put back the "
            "transformers and the model that the run began with, or remove its checkpoints to start it again."
        ) from None
    # Whether a step is fused depends on the device, which may have changed.
    saved_groups = checkpoint["optimizer"]["param_groups"]
    for saved, current in zip(saved_groups, state.optimizer.param_groups, strict=True):
        if "fused" in current:
            saved["fused"] = current["fused"]
    state.optimizer.load_state_dict(checkpoint["optimizer"])
    state.scheduler.load_state_dict(checkpoint["scheduler"])
    state.progress = Progress(**checkpoint["progress"])
    random = checkpoint["random"].get(group.device.type, [])
    if group.rank < len(random):
        _rng_module(group).set_rng_state(random[group.rank])
