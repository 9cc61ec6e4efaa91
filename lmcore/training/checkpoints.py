"""Checkpoints: all that a run needs to go on as if it had never stopped."""

import pickle
import zipfile
from dataclasses import asdict, dataclass
from typing import Any

import torch

from lmcore.errors import InputError
from lmcore.training.runs import Run
from lmcore.training.team import Team

CHECKPOINT_VERSION = 1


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


def read_checkpoint(run: Run, step: int) -> dict[str, Any] | None:
    """None if it is damaged, or holds anything but tensors and plain values."""
    try:
        with run.store.open(run.checkpoint_name(step)) as file:
            if zipfile.ZipFile(file).testzip():
                return None
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError):
        return None
    if content["version"] > CHECKPOINT_VERSION:
        raise InputError(
            f"{run.checkpoint_name(step)} has format version {content['version']}. Upgrade lmcore."
        )
    return content


def load_weights(model: torch.nn.Module, content: dict[str, Any]) -> None:
    model.load_state_dict({name: model.state_dict()[name] for name in _frozen(model)} | content["model"])


def restore(state: State, content: dict[str, Any], team: Team) -> None:
    load_weights(state.model, content)
    # Whether a step is fused depends on the device, which may have changed.
    for saved, group in zip(content["optimizer"]["param_groups"], state.optimizer.param_groups, strict=True):
        saved.update({key: group[key] for key in ("fused",) if key in group})
    state.optimizer.load_state_dict(content["optimizer"])
    state.scheduler.load_state_dict(content["scheduler"])
    state.progress = Progress(**content["progress"])
    if team.rank < len(random := content["random"].get(team.device.type, [])):
        _generator(team).set_rng_state(random[team.rank])
