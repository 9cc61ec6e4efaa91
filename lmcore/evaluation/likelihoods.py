"""The log-likelihood that a model gives each token of some sequences.

Two things make this quick. Logits are computed only where there is a target. And sequences that start alike, as the
choices of a question do, are run as one tree, in which each token attends to its ancestors alone.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from lmcore.base import stopping
from lmcore.models.devices import is_out_of_memory
from lmcore.models.kernels import faster_products

TOKENS_PER_BATCH = {"cpu": 1536, "cuda": 16_384}
LOGITS_PER_TOKEN = 1 << 15  # a larger vocabulary makes the batches smaller in proportion
ROWS_PER_SOFTMAX = 16
WORST_NATS = 1e4  # stands for a loss that is not finite, so that scores stay numbers
# With one of these, a model limits attention by itself, which a mask of ours would undo or confuse.
LOCAL_ATTENTION_KEYS = ("sliding_window", "window_size", "attention_chunk_size")
MAX_TREE_TOKENS = 2048


class Window(NamedTuple):
    inputs: list[int]
    targets: list[int]  # the tokens that follow each of the last inputs


class TokenLosses(NamedTuple):
    nats: np.ndarray
    is_greedy: np.ndarray  # whether the target was the likeliest token


class _Row(NamedTuple):
    """One row of a batch: a window, or several merged into a tree."""

    windows: list[int]  # their numbers
    ids: Sequence[int]
    parents: Sequence[int] | None  # each token's predecessor, or -1. None for a plain sequence
    sources: Sequence[int]  # the position that predicts each target
    targets: list[int]


def windows_for(context: list[int], targets: list[int], length: int) -> list[Window]:
    """Cut targets into windows of at most `length` inputs. Each takes as much context as fits, as in lm-eval."""
    ids = context + targets
    starts = range(len(context), len(ids), length)
    ends = [min(start + length, len(ids)) for start in starts]
    return [
        Window(ids[max(0, end - 1 - length) : end - 1], ids[start:end])
        for start, end in zip(starts, ends, strict=True)
    ]


class Likelihoods:
    def __init__(self, model: Any) -> None:
        self.model = model.eval()
        self.kernels = faster_products(model)
        config = model.config.get_text_config()
        limits = [getattr(config, key, None) for key in LOCAL_ATTENTION_KEYS]
        self.max_tree_tokens = min(
            [MAX_TREE_TOKENS, *(limit for limit in limits if isinstance(limit, int) and limit > 0)]
        )
        if limit := getattr(config, "max_position_embeddings", None):
            self.max_tree_tokens = min(self.max_tree_tokens, limit)
        shrink = max(1, len(model.get_input_embeddings().weight) / LOGITS_PER_TOKEN)
        self.batch_tokens = TOKENS_PER_BATCH.get(model.device.type, 4096) / shrink

    def of(self, groups: Sequence[Sequence[Window]], share_starts: bool) -> Iterator[tuple[int, TokenLosses]]:
        """Yield the losses of each window, in any order, with its number through all the groups."""
        rows: list[_Row] = []
        sizes: list[int] = []
        for group in groups:
            numbers = list(range(len(sizes), len(sizes) + len(group)))
            sizes += [len(window.targets) for window in group]
            tree = _as_tree(numbers, group) if share_starts and len(group) > 1 and self._runs_trees else None
            if tree and len(tree.ids) <= self.max_tree_tokens:
                rows.append(tree)
            else:
                rows += map(_as_row, numbers, group)
        for batch in self._batches(rows):
            losses, start = self._run(batch), 0
            for number in (number for row in batch for number in row.windows):
                span = slice(start, start + sizes[number])
                yield number, TokenLosses(losses.nats[span], losses.is_greedy[span])
                start = span.stop

    @torch.no_grad()
    def at(
        self, inputs: dict[str, torch.Tensor], positions: torch.Tensor, targets: torch.Tensor
    ) -> TokenLosses:
        """Return the loss of each target. `positions` says where each is predicted, counted through all the rows."""
        stopping.check()
        device = self.model.device
        needed, index = positions.to(device).unique(return_inverse=True)
        logits = self._logits({name: tensor.to(device) for name, tensor in inputs.items()}, needed)
        for chunk in logits.split(ROWS_PER_SOFTMAX):  # in place, since the logits are the largest thing here
            chunk.copy_(chunk.log_softmax(1))
        chosen = logits[index, targets.to(device)]
        nats = (-chosen).nan_to_num(WORST_NATS, WORST_NATS, WORST_NATS)
        return TokenLosses(nats.cpu().double().numpy(), (chosen >= logits.amax(1)[index]).cpu().numpy())

    def _logits(self, inputs: dict[str, torch.Tensor], needed: torch.Tensor) -> torch.Tensor:
        """Return the logits at the needed positions. A hook gives the head only those, whatever follows the head."""
        shape, was_narrowed = inputs["input_ids"].shape, False

        def narrow(head: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            nonlocal was_narrowed
            was_narrowed = arguments[0].shape[:-1] == shape
            return (arguments[0].flatten(0, 1)[needed][None],) if was_narrowed else arguments

        head = self.model.get_output_embeddings() or torch.nn.Identity()
        with head.register_forward_pre_hook(narrow), self.kernels:
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)
        return (logits if was_narrowed else logits[needed]).float()

    def _batches(self, rows: Iterable[_Row]) -> Iterator[list[_Row]]:
        """Group rows of one kind and of like length, so that little is padding."""
        batch: list[_Row] = []
        for row in sorted(rows, key=lambda row: (row.parents is None, -len(row.ids))):
            if batch:
                is_full = len(batch[0].ids) * (len(batch) + 1) > self.batch_tokens
                if is_full or (row.parents is None) != (batch[0].parents is None):
                    yield batch
                    batch = []
            batch.append(row)
        if batch:
            yield batch

    def _run(self, batch: list[_Row]) -> TokenLosses:
        length = max(len(row.ids) for row in batch)
        # Padding is on the right, where no real token can see it.
        inputs = {"input_ids": torch.tensor([[*row.ids, *[0] * (length - len(row.ids))] for row in batch])}
        if batch[0].parents is not None:
            visible = torch.from_numpy(np.stack([_ancestors(row.parents or (), length) for row in batch]))
            inputs["position_ids"] = visible.sum(2) - 1
            inputs["attention_mask"] = torch.where(visible[:, None], 0.0, torch.finfo(torch.float32).min)
        positions = np.concatenate([np.add(row.sources, number * length) for number, row in enumerate(batch)])
        targets = torch.tensor([target for row in batch for target in row.targets])
        return self.at(inputs, torch.from_numpy(positions), targets)

    @cached_property
    def _runs_trees(self) -> bool:
        """Whether a tree gives what its branches give alone. Not for a model that ignores masks or positions."""
        windows = [
            Window([5, 6, 7, *branch], [*branch, 8]) for branch in ([9, 10, 11, 12, 13], [14, 15], [16])
        ]
        try:
            as_tree = self._run([_as_tree([0, 1, 2], windows)]).nats
        except Exception as error:  # each type of model refuses a mask in its own way
            if is_out_of_memory(error) or isinstance(error, stopping.Stopped):
                raise
            return False
        return np.allclose(as_tree, self._run(list(map(_as_row, range(3), windows))).nats, rtol=0, atol=1e-4)


def _as_row(number: int, window: Window) -> _Row:
    inputs, targets = window
    return _Row([number], inputs, None, range(len(inputs) - len(targets), len(inputs)), targets)


def _as_tree(numbers: list[int], windows: Sequence[Window]) -> _Row:
    nodes: dict[tuple[int, int], int] = {}  # a token's position, by its predecessor's position and its own id
    sources = []
    for window in windows:
        path = [-1]
        for id in window.inputs:
            path.append(nodes.setdefault((path[-1], id), len(nodes)))
        sources += path[-len(window.targets) :]
    parents, ids = zip(*nodes, strict=True)
    return _Row(numbers, ids, parents, sources, [target for window in windows for target in window.targets])


def _ancestors(parents: Sequence[int], length: int) -> np.ndarray:
    """Return which tokens each token of a tree may attend to, shaped (length, length)."""
    visible = np.eye(length, dtype=bool)
    for position, parent in enumerate(parents):
        if parent >= 0:
            visible[position] |= visible[parent]
    return visible
