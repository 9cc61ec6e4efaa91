"""A model with its optimizer, stepped and validated through the parts in contracts.py."""

import math
from collections import defaultdict
from itertools import islice
from typing import Generic

import numpy as np
import torch
from torch import nn

from lmcore.recipe import Recipe
from lmcore.runs.events import SourceScore
from lmcore.training.checkpoints import Progress, TrainState
from lmcore.training.contracts import B, Batches, Objective, Parallelism
from lmcore.training.optimizers import build_optimizer
from lmcore.training.schedules import build_scheduler
from lmcore.training.sharded_tensors import own_rows


class Trainer(Generic[B]):
    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        batches: Batches[B],
        objective: Objective[B],
        parallelism: Parallelism,
        experts_as_matrices: bool = True,
    ) -> None:
        self.settings = recipe.train
        self.model = model
        self.batches = batches
        self.objective = objective
        self.parallelism = parallelism
        self.group = parallelism.group
        self._wrapped = parallelism.wrap(objective.module)
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

        config = recipe.model_dump() | {
            "train": {"steps": batches.steps, "precision": self.settings.precision}
        }
        optimizer = build_optimizer(model, config, experts_as_matrices)
        self.scheduler = build_scheduler(optimizer, config, batches.steps)
        self.state = TrainState(model, optimizer, self.scheduler, Progress())
        # Each process needs a dropout stream of its own.
        torch.manual_seed(int(np.random.default_rng([self.settings.seed, self.group.rank]).integers(2**63)))

    def micro_batches(self, step: int) -> list[B]:
        """Return this process's part of a step."""
        size = self.settings.batch_size
        return self.batches.training(*self.group.share((step - 1) * size, size))

    def backward(self, batches: list[B], targets: float) -> float:
        """Add the gradients of the mean loss over the step's `targets`, and return that loss."""
        return self.group.sum([self.objective.backward(self._wrapped, batches, targets, self.parallelism)])[0]

    def clip_gradients(self) -> float:
        return self.parallelism.clip_gradients(self._trained, self.settings.max_grad_norm or math.inf)

    def update(self) -> None:
        self.state.optimizer.step()
        self.scheduler.step()
        self.state.optimizer.zero_grad()
        self.state.progress.step += 1

    def weights_are_finite(self) -> bool:
        own = all(bool(own_rows(parameter).isfinite().all()) for parameter in self._trained)
        return not self.group.sum([not own])[0]

    @torch.no_grad()
    def validate(self) -> tuple[float | None, dict[str, SourceScore]]:
        """Return the mean loss over all held-out targets, or None if there are none, and each source's score."""
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))  # loss, targets
        self.model.eval()
        held_out = self.batches.validation()
        while one_each := list(islice(held_out, self.group.size)):
            # A process for which none is left repeats one, since a sharded model runs in all of them or in none.
            _, batch = one_each[self.group.rank % len(one_each)]
            own = self.objective.validation_loss(batch.to(self.group.device)), batch.count_targets()
            for rank, (source, _) in enumerate(one_each):
                # Every process lists every source, so that their sums line up.
                sums[source] += own if rank == self.group.rank else 0
        self.model.train()

        scores = {}
        total_loss = total_targets = 0.0
        for source, source_sums in sums.items():
            loss, targets = self.group.sum(source_sums.tolist())
            total_loss += loss
            total_targets += targets
            if targets:
                bits = self.batches.bits_per_byte(source, loss / targets)
                scores[source] = SourceScore(loss=loss / targets, bits_per_byte=bits)
        return (total_loss / total_targets if total_targets else None), scores
