"""Tensors that FSDP has sharded. Each process holds a run of their rows, in the order of the ranks."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def is_sharded(tensor: object) -> bool:
    # Importing DTensor is slow, and until someone has, there are none.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def own_rows(tensor: Any) -> torch.Tensor:
    """Return the rows that this process holds, which are all of them unless the tensor is sharded."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def rows_like(like: torch.Tensor, pieces: list[torch.Tensor], are_own: bool = False) -> torch.Tensor:
    """Return the pieces laid end to end, sharded as `like` is. Only this process's rows of them are read.

    If they `are_own`, they hold just those rows.
    """
    if not is_sharded(like):
        return torch.cat(pieces)
    result: Any = torch.empty_like(like)
    mesh = result.device_mesh
    first = 0 if are_own else -(-len(like) // mesh.size()) * mesh.get_local_rank()
    end = first + len(own_rows(result))
    wanted = []
    for piece in pieces:
        wanted.append(piece[max(0, first) : max(0, end)])
        first, end = first - len(piece), end - len(piece)
    own_rows(result).copy_(torch.cat(wanted))
    return result


def on_whole_matrices(
    function: Callable[[torch.Tensor], torch.Tensor], stack: torch.Tensor, rows: int
) -> torch.Tensor:
    """Apply a function to a stack of sharded matrices that have `rows` in all, and return this process's rows.

    The processes trade rows for whole matrices and back, so each does only its share of the work.
    """
    count, own, columns = stack.shape
    processes = dist.get_world_size()
    matrices_each, rows_each = -(-count // processes), -(-rows // processes)
    sent = stack.new_zeros(processes * matrices_each, rows_each, columns)  # padded, to trade equal amounts
    sent[:count, :own] = stack
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    whole = received.view(processes, matrices_each, rows_each, columns).transpose(0, 1).flatten(1, 2)
    whole[:, :rows] = function(whole[:, :rows])
    returned = whole.unflatten(1, (processes, rows_each)).transpose(0, 1).flatten(0, 1).contiguous()
    dist.all_to_all_single(sent, returned)
    return sent[:count, :own]
