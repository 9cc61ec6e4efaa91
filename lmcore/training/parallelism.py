"""Data parallelism: every process holds the whole model, and takes its share of each step's samples."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lmcore.runs.run import Run
from lmcore.training.checkpoints import TrainState, snapshot, write_main_file
from lmcore.training.process_group import ProcessGroup


class DataParallel:
    """A `Parallelism` that uses DDP. With one process it leaves the module as it is."""

    def __init__(self, group: ProcessGroup, find_unused_parameters: bool = False) -> None:
        self.group = group
        self._find_unused = find_unused_parameters
        self._ddp: DistributedDataParallel | None = None

    def wrap(self, module: nn.Module) -> nn.Module:
        if self.group.size == 1:
            return module
        self._ddp = DistributedDataParallel(
            module, find_unused_parameters=self._find_unused, broadcast_buffers=False
        )
        return self._ddp

    def no_sync(self) -> AbstractContextManager[object]:
        return self._ddp.no_sync() if self._ddp else nullcontext()

    def idle_passes(self, passes: int) -> int:
        return 0

    def clip_gradients(self, parameters: list[nn.Parameter], max_norm: float) -> float:
        return nn.utils.clip_grad_norm_(parameters, max_norm).item()

    def save_checkpoint(self, run: Run, state: TrainState, on_saved: Callable[[], None]) -> None:
        write_main_file(run, snapshot(state, self.group), self.group)
        on_saved()

    def finish_saving(self, wait: bool) -> None:
        """Do nothing, since saving is over when `save_checkpoint` returns."""
