"""Checkpoints: all that a run needs to go on as if it had never stopped."""

import pickle
import re
import zipfile
from dataclasses import asdict, dataclass
from typing import Any

import torch

from lmcore.base.errors import DamagedError, InputError, LmcoreError
from lmcore.runs.run import Run
from lmcore.storage.watched_file import WatchedFile
from lmcore.training.team import Team

CHECKPOINT_VERSION = 1
ARCHIVE_ERROR = re.compile("PytorchStreamReader|inline_container")  # from torch's own zip reader


@dataclass
class Progress:
    step: int = 0  # which is also the position in the data
    best_step: int | None = None
    best_loss: float | None = None
    best_over_tokens: int | None = None  # train.eval_tokens then; a loss over another sample does not compare


@dataclass
class State:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    progress: Progress


def _generator(team: Team) -> Any:
    return torch if team.device.type == "cpu" else torch.get_device_module(team.device)


def _frozen(model: torch.nn.Module) -> set[str]:
    return {name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}


def save_checkpoint(run: Run, state: State, team: Team, keep: int) -> None:
    """Every process calls this. Frozen weights are left out, since the run's settings give them again."""
    random = team.gather(_generator(team).get_rng_state())
    if not team.leads:
        return
    frozen = _frozen(state.model)
    content = {
        "version": CHECKPOINT_VERSION,
        "progress": asdict(state.progress),
        "model": {name: tensor for name, tensor in state.model.state_dict().items() if name not in frozen},
        "optimizer": state.optimizer.state_dict(),
        "scheduler": state.scheduler.state_dict(),
        "random": {team.device.type: random},
    }
    with run.store.create(
        run.checkpoint_name(state.progress.step), durable=True, scratch=run.scratch
    ) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a full disk behind its own error
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    steps = [step for step in run.checkpoints() if step <= state.progress.step]
    for step in run.checkpoints():
        if step not in (*steps[-keep:], state.progress.best_step):
            run.store.remove(run.checkpoint_name(step))


def _load_unless_damaged(file: Any) -> Any:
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


def read_checkpoint(run: Run, step: int) -> dict[str, Any] | None:
    """Return a checkpoint, or None if it is gone, damaged, or holds anything but tensors and plain values.

    One that is passed over is later deleted, so a failed read or a lack of memory is raised.
    """
    name = run.checkpoint_name(step)
    try:
        file = run.store.open(name)
    except FileNotFoundError:
        return None
    with file, WatchedFile(file) as watched:
        try:
            content = _load_unless_damaged(watched)
        except Exception as error:
            watched.error = watched.error or error
    if isinstance(watched.error, MemoryError):
        raise LmcoreError(
            f"There is too little memory to read {run.store.path(name)}. "
            "Free some, and the same command resumes from it."
        )
    if watched.error:
        raise watched.error
    if content is None:
        return None
    if content["version"] > CHECKPOINT_VERSION:
        raise InputError(
            f"{run.checkpoint_name(step)} has format version {content['version']}. Upgrade lmcore."
        )
    return content


def load_weights(model: torch.nn.Module, content: dict[str, Any]) -> None:
    model.load_state_dict({name: model.state_dict()[name] for name in _frozen(model)} | content["model"])


def restore(state: State, content: dict[str, Any], team: Team) -> None:
    try:
        load_weights(state.model, content)
    except RuntimeError as error:
        if "state_dict" not in str(error):
            raise
        raise DamagedError(
            f"The checkpoint does not fit the model ({' '.join(str(error).split())[:300]}). Put back the "
            "transformers and the model that the run began with, or remove its checkpoints to start it again."
        ) from None
    # Whether a step is fused depends on the device, which may have changed.
    for saved, group in zip(content["optimizer"]["param_groups"], state.optimizer.param_groups, strict=True):
        saved.update({key: group[key] for key in ("fused",) if key in group})
    state.optimizer.load_state_dict(content["optimizer"])
    state.scheduler.load_state_dict(content["scheduler"])
    state.progress = Progress(**content["progress"])
    if team.rank < len(random := content["random"].get(team.device.type, [])):
        _generator(team).set_rng_state(random[team.rank])
