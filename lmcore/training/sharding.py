"""Full sharding with FSDP2: each process holds a share of every weight, gradient and optimizer state.

A block's weights are gathered only while it runs, so all processes must make the same number of passes.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lmcore.runs.run import Run
from lmcore.training.checkpoints import (
    Checkpoint,
    TrainState,
    snapshot,
    split_off_part,
    write_file,
    write_main_file,
)
from lmcore.training.process_group import ProcessGroup, start_thread


class _Saving(NamedTuple):
    run: Run
    checkpoint: Checkpoint
    own_part: Future[None]
    on_saved: Callable[[], None]


class FullySharded:
    """A `Parallelism`. `blocks` are the modules that are gathered one at a time; all else is gathered for a pass."""

    def __init__(self, group: ProcessGroup, blocks: list[nn.Module], in_bfloat16: bool) -> None:
        self.group = group
        self._blocks = blocks
        self._in_bfloat16 = in_bfloat16
        self._saving: _Saving | None = None
        self._copied = threading.Event()  # set once the part that is being saved no longer needs the tensors
        self._holds_updates = False

    def wrap(self, module: nn.Module) -> nn.Module:
        mesh = init_device_mesh(self.group.device.type, (self.group.size,))
        # Left to autocast, each block would keep a whole bfloat16 copy of its weights until the backward pass.
        policy = MixedPrecisionPolicy(
            torch.bfloat16 if self._in_bfloat16 else None, reduce_dtype=torch.float32
        )
        for block in self._blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        fully_shard(module, mesh=mesh)
        return module

    def no_sync(self) -> AbstractContextManager[object]:
        return nullcontext()  # adding gradients up in each process would make it hold them whole

    def idle_passes(self, passes: int) -> int:
        return int(max(self.group.gather(torch.tensor(passes)))) - passes

    def clip_gradients(self, parameters: list[nn.Parameter], max_norm: float) -> float:
        norm: Any = nn.utils.clip_grad_norm_(parameters, max_norm)
        return norm.full_tensor().item()

    def save_checkpoint(self, run: Run, state: TrainState, on_saved: Callable[[], None]) -> None:
        """Start writing this process's part, and let training go on."""
        checkpoint, part = split_off_part(snapshot(state, self.group), self.group)
        name = run.checkpoint_part_name(state.progress.step, self.group.rank, self.group.size)
        copied = self._copied = threading.Event()
        own_part = start_thread(lambda: write_file(run, name, part, copied.set))
        own_part.add_done_callback(lambda _: copied.set())  # even if it fails
        self._saving = _Saving(run, checkpoint, own_part, on_saved)
        # On a CPU a copy would undo most of what sharding saves, so the part is written from the live tensors.
        if self.group.device.type == "cpu" and not self._holds_updates:
            state.optimizer.register_step_pre_hook(self._wait_until_copied)
            self._holds_updates = True

    def _wait_until_copied(self, *_: object) -> None:
        self._copied.wait()

    def finish_saving(self, wait: bool) -> None:
        if not (saving := self._saving):
            return
        if not wait and self.group.sum([not saving.own_part.done()])[0]:
            return
        self.group.wait_for(saving.own_part)
        self._saving = None
        run, checkpoint = saving.run, saving.checkpoint
        write_main_file(run, checkpoint, self.group)  # last, since it says that the parts are there
        saving.on_saved()
