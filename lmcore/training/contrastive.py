"""The contrastive objective: InfoNCE, in which each query has to pick its positive out of all the step's documents.

A step too large for one pass uses GradCache (Gao et al., 2021). Its states are first made without a graph, the loss
gives a gradient for each, and then each pass is repeated to carry its states' gradients into the model.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from lmcore.base.errors import InputError
from lmcore.models.pooling import LastStates, unit_vectors
from lmcore.retrieval.prompts import Prompt
from lmcore.retrieval.settings import EmbeddingSettings
from lmcore.runs.settings import TOKENS_PER_MICRO_BATCH, TrainSettings
from lmcore.training.contracts import Parallelism
from lmcore.training.pairs import PairBatch
from lmcore.training.precision import uses_bfloat16
from lmcore.training.process_group import ProcessGroup

PAIRS_AT_ONCE = 1024  # whose scores against all documents are held


class _Side(NamedTuple):
    """A step's queries, or its documents. A key may come more than once, from several processes."""

    states: torch.Tensor
    keys: torch.Tensor


class _Pass(NamedTuple):
    indices: list[int]  # among the batch's prompts
    prompts: list[Prompt]
    seed: int  # so that dropout drops the same when the pass is repeated


class ContrastiveLoss(nn.Module):
    """An `Objective`. Calling it gives the states of some prompts."""

    def __init__(self, model: Any, settings: TrainSettings, embedding: EmbeddingSettings) -> None:
        super().__init__()
        self.states = LastStates(model)
        self.settings, self.temperature = settings, embedding.temperature
        self.device = model.device
        self.use_bfloat16 = uses_bfloat16(settings.precision, model.num_parameters(), self.device)
        self.sizes = sorted({*embedding.dimensions, self.states.width})
        if self.sizes[-1] > self.states.width:
            raise InputError(
                f"embedding.dimensions has {self.sizes[-1]:,}, but this model's vectors have {self.states.width:,}."
            )

    @property
    def module(self) -> nn.Module:
        return self

    def forward(self, prompts: Sequence[Prompt]) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            return self.states(prompts).float()

    def backward(
        self, module: nn.Module, batches: list[PairBatch], targets: float, parallelism: Parallelism
    ) -> float:
        (batch,), group = batches, parallelism.group
        # The first pass keeps its graph, so a step that fits in one repeats nothing.
        first, *repeated = (
            _Pass(indices, [batch.prompts[index] for index in indices], int(torch.randint(2**62, ())))
            for indices in self._cut(batch)
        )
        states = torch.empty(len(batch.prompts), self.states.width, device=self.device)
        for indices, prompts, seed in repeated:
            with torch.no_grad(), self._seeded(seed):
                states[indices] = self(prompts)
        with parallelism.no_sync() if repeated else nullcontext():
            with self._seeded(first.seed):
                with_graph = module(first.prompts)
            states[first.indices] = with_graph.detach()
            loss, gradients = self._loss_and_gradients(batch, states, group)
            gradients *= group.size / targets  # gradients are averaged, but these are parts of a sum
            with_graph.backward(gradients[first.indices])
        for one in repeated:
            with nullcontext() if one is repeated[-1] else parallelism.no_sync(), self._seeded(one.seed):
                module(one.prompts).backward(gradients[one.indices])
        return loss / targets / group.size

    def validation_loss(self, batch: PairBatch) -> float:
        states = torch.empty(len(batch.prompts), self.states.width, device=self.device)
        for indices in self._cut(batch):
            states[indices] = self([batch.prompts[index] for index in indices])
        return sum(loss.item() for loss in self._losses(*_sides(batch, states), batch.pairs))

    def _cut(self, batch: PairBatch) -> Iterator[list[int]]:
        return self.states.batches(batch.prompts, TOKENS_PER_MICRO_BATCH, self.settings.micro_batch_size)

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        with torch.random.fork_rng(
            [] if self.device.type == "cpu" else [self.device], device_type=self.device.type
        ):
            torch.manual_seed(seed)
            yield

    def _loss_and_gradients(
        self, batch: PairBatch, states: torch.Tensor, group: ProcessGroup
    ) -> tuple[float, torch.Tensor]:
        """Return the summed loss of all processes' pairs, and its gradient for this process's states."""
        states = states.requires_grad_()
        total, pairs = 0.0, group.concatenate(batch.pairs)
        queries, documents = (_Side(*map(group.concatenate, side)) for side in _sides(batch, states))
        for loss in self._losses(queries, documents, pairs):
            loss.backward(retain_graph=True)
            total += loss.item()
        assert states.grad is not None
        return total, states.grad

    def _losses(self, queries: _Side, documents: _Side, pairs: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield the summed loss of some pairs at a time, each as the mean over the Matryoshka sizes."""
        query_keys, query_rows = np.unique(queries.keys.numpy(), return_index=True)
        keys, rows = np.unique(documents.keys.numpy(), return_index=True)  # so no document counts twice
        asked, positives = (
            query_keys.searchsorted(pairs.numpy()[:, 0]),
            keys.searchsorted(pairs.numpy()[:, 1]),
        )
        for start in range(0, len(pairs), PAIRS_AT_ONCE):
            some = slice(start, start + PAIRS_AT_ONCE)
            # A document is no negative if it is the query itself, or the positive of an equal query.
            spared = query_keys[asked[some], None] == keys
            of_query, of_pair = np.nonzero(asked[some, None] == asked)
            spared[of_query, positives[of_pair]] = True
            spared[np.arange(len(spared)), positives[some]] = False
            mask, targets = (torch.from_numpy(array).to(self.device) for array in (spared, positives[some]))
            for size in self.sizes:
                asking = unit_vectors(queries.states[query_rows[asked[some]]], size)
                scores = asking @ unit_vectors(documents.states[rows], size).T / self.temperature
                yield F.cross_entropy(scores.masked_fill(mask, -torch.inf), targets, reduction="sum") / len(
                    self.sizes
                )


def _sides(batch: PairBatch, states: torch.Tensor) -> tuple[_Side, _Side]:
    count = len(batch.query_keys)
    return _Side(states[:count], batch.query_keys), _Side(states[count:], batch.document_keys)
