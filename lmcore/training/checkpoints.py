"""Checkpoints: all that a run needs to go on as if it had never stopped.

A checkpoint is one file, written by the main process. In a sharded run, each process first writes its own rows of
the sharded tensors to a part, and that file holds the rest. torch.distributed.checkpoint will not do: it unpickles
its index, which runs code, and it cannot tell a damaged file from a sound one.
"""

import copy
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NotRequired, TypedDict

import torch

from lmcore.base.errors import DamagedError, InputError, LmcoreError
from lmcore.runs.run import Run
from lmcore.storage.watched_file import WatchedFile
from lmcore.training.process_group import ProcessGroup
from lmcore.training.sharded_tensors import is_sharded, own_rows, rows_like

WHOLE_VERSION, SHARDED_VERSION = 1, 2
ARCHIVE_ERROR = re.compile("PytorchStreamReader|inline_container")  # from torch's own zip reader
Part = dict[str, torch.Tensor]  # one process's rows of each sharded tensor, by the tensor's label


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
    model: dict[str, Any]  # a tensor for each name, or None where the parts hold it
    optimizer: dict[str, Any]  # torch's state_dict, with None likewise
    scheduler: dict[str, Any]
    random: dict[str, list[torch.Tensor]]  # by device type, then by rank
    parts: NotRequired[int]


def snapshot(state: TrainState, group: ProcessGroup) -> Checkpoint:
    """Return the state, without copying it. Frozen weights are left out, since the run's settings give them again."""
    frozen = _frozen_names(state.model)
    optimizer = state.optimizer.state_dict()
    return {
        "version": WHOLE_VERSION,
        "progress": asdict(state.progress),
        "model": {name: tensor for name, tensor in state.model.state_dict().items() if name not in frozen},
        "optimizer": optimizer | {"state": {index: dict(one) for index, one in optimizer["state"].items()}},
        "scheduler": state.scheduler.state_dict(),
        "random": {group.device.type: group.gather(_rng_module(group).get_rng_state())},
    }


def split_off_part(checkpoint: Checkpoint, group: ProcessGroup) -> tuple[Checkpoint, Part]:
    """Return a copy of all that is not sharded, and this process's part. On a CPU the part is not a copy."""
    part = {}
    for label, holder, key in _entries(checkpoint):
        if is_sharded(holder[key]):
            part[label], holder[key] = own_rows(holder[key]).cpu(), None
    checkpoint.update({"version": SHARDED_VERSION, "parts": group.size})
    return copy.deepcopy(checkpoint), part


def write_main_file(run: Run, checkpoint: Checkpoint, group: ProcessGroup) -> None:
    name = run.checkpoint_name(checkpoint["progress"]["step"])
    group.together(lambda: write_file(run, name, checkpoint) if group.is_main_process else None)


def write_file(
    run: Run, name: str, content: Checkpoint | Part, on_copied: Callable[[], None] = lambda: None
) -> None:
    """`on_copied` is called once the tensors may change, which is before the file is synced or uploaded."""
    with run.store.create(name, durable=True, scratch=run.scratch) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a full disk behind its own error
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        on_copied()


def read_checkpoint(run: Run, step: int, group: ProcessGroup | None = None) -> Checkpoint | None:
    """Return a checkpoint, or None if any of its files is gone, damaged, or holds more than tensors and plain values.

    Only one process of the group checks each file. A damaged checkpoint is later deleted, so a failed read or a
    lack of memory must raise instead.
    """
    group = group or ProcessGroup(torch.device("cpu"))
    name = run.checkpoint_name(step)
    checked = group.together(lambda: _read_unless_damaged(run, name) if group.is_main_process else None)
    if not group.sum([checked is not None])[0]:
        return None
    checkpoint = group.together(lambda: checked or _map(run, name))
    if checkpoint["version"] > SHARDED_VERSION:
        raise InputError(f"{name} has format version {checkpoint['version']}. Upgrade lmcore.")
    own = _part_names(run, checkpoint)[group.rank :: group.size]
    damaged = group.together(lambda: any(_read_unless_damaged(run, name) is None for name in own))
    return None if group.sum([damaged])[0] else checkpoint


def load_weights(run: Run, checkpoint: Checkpoint, model: torch.nn.Module) -> None:
    """Load a whole model's weights, in one process."""
    weights = model.state_dict()
    _load_weights(
        model,
        {name: weights[name] if saved is None else saved for name, saved in checkpoint["model"].items()},
    )
    first_rows = dict.fromkeys((name for name, saved in checkpoint["model"].items() if saved is None), 0)
    for part_name in _part_names(run, checkpoint):  # one at a time, so that memory holds only one
        part = _map(run, part_name)
        for name, first in first_rows.items():
            rows = part[f"model/{name}"]
            weights[name][first : first + len(rows)] = rows
            first_rows[name] += len(rows)


def restore(run: Run, checkpoint: Checkpoint, state: TrainState, group: ProcessGroup) -> None:
    """Load all of the state. However the checkpoint was sharded, each process keeps only the rows that it holds."""
    try:
        _take_own_rows(run, checkpoint, state, group)
        _load_weights(state.model, checkpoint["model"])
    except (RuntimeError, KeyError) as error:
        if isinstance(error, RuntimeError) and "state_dict" not in str(error):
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
        _rng_module(group).set_rng_state(random[group.rank].clone())


def _take_own_rows(run: Run, checkpoint: Checkpoint, state: TrainState, group: ProcessGroup) -> None:
    """Replace each of the checkpoint's tensors by one that is sharded as its parameter now is."""
    weights = state.model.state_dict()
    parameters = [parameter for one in state.optimizer.param_groups for parameter in one["params"]]
    names = _part_names(run, checkpoint)
    # Sharded as it was before, a process needs only its own part, which matters where parts are downloaded.
    is_as_before = len(names) == group.size and is_sharded(parameters[0])
    parts = group.together(
        lambda: [_map(run, name) for name in ([names[group.rank]] if is_as_before else names)]
    )
    for label, holder, key in _entries(checkpoint):
        section, owner, *_ = label.split("/")
        like = weights[owner] if section == "model" else parameters[int(owner)]
        saved = holder[key]
        if saved is None:
            holder[key] = rows_like(like, [part[label] for part in parts], is_as_before)
        elif torch.is_tensor(saved) and saved.shape == like.shape and saved.ndim:
            holder[key] = rows_like(like, [saved])
        else:
            holder[key] = copy.deepcopy(saved)  # so that nothing keeps the file mapped


def _entries(checkpoint: Checkpoint) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield the label of each weight and each item of optimizer state, with the dict and the key that hold it."""
    for name in checkpoint["model"]:
        yield f"model/{name}", checkpoint["model"], name
    for index, state in checkpoint["optimizer"]["state"].items():
        for key in state:
            yield f"optimizer/{index}/{key}", state, key


def _part_names(run: Run, checkpoint: Checkpoint) -> list[str]:
    step, parts = checkpoint["progress"]["step"], checkpoint.get("parts", 0)
    return [run.checkpoint_part_name(step, rank, parts) for rank in range(parts)]


def _load_weights(model: torch.nn.Module, saved: dict[str, torch.Tensor]) -> None:
    current = model.state_dict()
    model.load_state_dict({name: current[name] for name in _frozen_names(model)} | saved)


def _frozen_names(model: torch.nn.Module) -> set[str]:
    return {name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}


def _rng_module(group: ProcessGroup) -> Any:
    return torch if group.device.type == "cpu" else torch.get_device_module(group.device)


def _map(run: Run, name: str) -> Any:
    """Return a file's content. A tensor is read only as far as it is used."""
    return torch.load(run.store.fetch(name), map_location="cpu", weights_only=True, mmap=True)


def _read_unless_damaged(run: Run, name: str) -> Any:
    try:
        return _map(run, name) if _checksums_match(run, name) else None
    except pickle.UnpicklingError:
        return None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "alloc" in str(error):
            raise LmcoreError(
                f"There is too little memory to read {run.store.path(name)}. "
                "Free some, and the same command resumes from it."
            ) from None
        if not ARCHIVE_ERROR.search(str(error)):
            raise
        return None


def _checksums_match(run: Run, name: str) -> bool:
    try:
        file = run.store.open(name)
    except FileNotFoundError:
        return False
    with file, WatchedFile(file) as watched:
        try:
            match = not zipfile.ZipFile(watched).testzip()
        except MemoryError:
            raise
        except Exception:  # a changed header can give almost any error
            match = False
    if watched.error:
        raise watched.error
    return match
