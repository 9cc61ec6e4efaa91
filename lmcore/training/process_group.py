"""The processes that train together. A group of one does not use torch.distributed."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from lmcore.base.errors import InputError
from lmcore.models.devices import choose_device, device_kind

T = TypeVar("T")
POLL_SECONDS = 0.01


class OtherProcessFailed(Exception):
    """Another process of the group has met an error, which it reports itself."""


def start_thread(work: Callable[[], T]) -> Future[T]:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def share(self, first: int, count: int) -> tuple[int, int]:
        """Return the first sample and the number of samples in this process's part of a range."""
        start, end = (count * rank // self.size for rank in (self.rank, self.rank + 1))
        return first + start, end - start

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def mean(self, values: Sequence[float]) -> list[float]:
        return [total / self.size for total in self.sum(values)]

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self.size == 1:
            return [tensor]
        tensors = [torch.empty_like(tensor, device=self.device) for _ in range(self.size)]
        dist.all_gather(tensors, tensor.to(self.device))
        return [gathered.cpu() for gathered in tensors]

    def concatenate(self, rows: torch.Tensor) -> torch.Tensor:
        """Return every process's rows, of which each may have another number. Gradients reach only this one's."""
        if self.size == 1:
            return rows
        counts = [int(count) for count in self.gather(torch.tensor([len(rows)]))]
        if not any(counts):
            return rows
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows.detach()
        pieces = [
            piece[:count].to(rows.device) for piece, count in zip(self.gather(padded), counts, strict=True)
        ]
        pieces[self.rank] = rows
        return torch.cat(pieces)

    def wait_for(self, own: Future[T]) -> T:
        """Wait until every process's work is done. Waiting in one collective would run into its time limit."""
        while self.sum([not own.done()])[0]:
            time.sleep(POLL_SECONDS)
        failed = self.sum([own.exception() is not None])[0]
        result = own.result()
        if failed:
            raise OtherProcessFailed
        return result

    def together(self, work: Callable[[], T]) -> T:
        """Do work that may take long in some processes, such as an upload, and return once all have done theirs."""
        return work() if self.size == 1 else self.wait_for(start_thread(work))

    def broadcast(self, text: str) -> str:
        """Return the main process's text."""
        data = list(text.encode()) if self.is_main_process else []
        return bytes(self.concatenate(torch.tensor(data, dtype=torch.uint8)).tolist()).decode()


@contextmanager
def join_process_group(device_name: str, rendezvous_file: str | None) -> Iterator[ProcessGroup]:
    """Join the processes that the environment describes, through a file or else through torchrun."""
    # A process touches no GPU but its own, since it would keep memory on each.
    if device_kind(device_name) == "cuda":
        if (needed := int(os.environ["LOCAL_WORLD_SIZE"])) > torch.cuda.device_count():
            raise InputError(f"train.processes is {needed}, but there are {torch.cuda.device_count()} GPUs.")
        device_name = f"cuda:{os.environ['LOCAL_RANK']}"
    device = choose_device(device_name)
    if device.type not in ("cuda", "cpu"):
        raise InputError(f"Several processes can train on cuda or cpu, but not on {device.type}.")
    backend = "nccl" if device.type == "cuda" else "gloo"
    if rendezvous_file:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group(
            backend, store=dist.FileStore(rendezvous_file, size), rank=rank, world_size=size
        )
    else:
        dist.init_process_group(backend)
    yield ProcessGroup(device, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
