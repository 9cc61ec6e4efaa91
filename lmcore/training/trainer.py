"""A model with all that it takes to step and to validate it."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from lmcore.base.errors import InputError
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.windows import Windows
from lmcore.models.settings import ModelSettings
from lmcore.recipe import Recipe
from lmcore.runs.run import Run
from lmcore.training.acceleration import accelerate, autocast
from lmcore.training.adapting import adapt
from lmcore.training.checkpoints import Progress, State
from lmcore.training.data import Batch, Data
from lmcore.training.lora import Inherited, Lora, inherited_by
from lmcore.training.loss import SummedLoss
from lmcore.training.memory import check_fits_memory
from lmcore.training.models import (
    blaming_settings,
    build_config,
    build_model,
    build_outline,
    count_parameters,
    fit_embeddings,
)
from lmcore.training.optimizers import build_optimizer
from lmcore.training.schedules import build_scheduler
from lmcore.training.team import Team
from lmcore.training.vision_model import has_vision
from lmcore.vision.settings import EncoderSettings


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        dataset: Dataset,
        team: Team,
        run: Run | None = None,
        note: Callable[[str], None] = print,
    ) -> None:
        self.settings, self.dataset, self.team = recipe.train, dataset, team
        settings, entry = recipe.train, dataset.manifest.vision
        if settings.batch_size < team.size:
            raise InputError(f"train.batch_size is {settings.batch_size}, too few for {team.size} processes.")
        self.vision = EncoderSettings(**entry.settings) if entry else None
        self.base = recipe.model.path
        chosen, revision = recipe.model, run.revision if run else None
        if run and run.record.started_from:
            chosen = ModelSettings(path=run.store.fetch(f"runs/{run.record.started_from}/model"))
        longest = max(settings.seq_length, self.vision.max_length if self.vision and not chosen.path else 0)
        seeing = has_vision(build_config(chosen, longest, None, revision))
        if self.vision and not seeing:
            raise InputError(
                "The dataset has vision samples, which this model cannot see. Set model.type: qwen3_vl."
            )
        config = build_config(chosen, longest, dataset.tokenizer, revision)
        check_fits_memory(build_outline(chosen, config), recipe, team.device)
        self.data = Data(dataset, settings, settings.rows_at_once, seeing)
        self.steps = self.data.order.steps

        torch.manual_seed(settings.seed)
        self.model = build_model(chosen, longest, dataset.tokenizer, revision)
        # The checkpoints of such a run fit the model as it was then.
        is_format_1 = run is not None and run.record.format == 1
        fit_embeddings(self.model, dataset.tokenizer, may_grow=not (settings.lora or is_format_1))
        self.parameters = count_parameters(self.model)
        self.lora: Lora | None = None
        if wrapper := adapt(self.model.to(team.device).train(), settings):
            self.lora = Lora(wrapper, inherited_by(run) if run else Inherited())
            if not is_format_1:
                self.lora.take_over()
        example = self.data.batches(0, 1)[0].to(team.device)
        with blaming_settings("this model cannot run on the dataset"):
            self.summed_loss = SummedLoss(self.model, example)
            sparse = team.size > 1 and self._may_skip_parameters(example)
            if self.data.order.text:
                self._check_isolation()
        self.usual_attention = self.model.config._attn_implementation
        accelerate(self.summed_loss, settings, self.batches(1)[0].to(team.device), note)
        self._shared: Any = self.summed_loss
        if team.size > 1:
            self._shared = DistributedDataParallel(
                self.summed_loss, find_unused_parameters=sparse, broadcast_buffers=False
            )

        config = recipe.model_dump() | {"train": {"steps": self.steps}}
        optimizer = build_optimizer(self.model, config)
        self.scheduler = build_scheduler(optimizer, config, self.steps)
        self.state = State(self.model, optimizer, self.scheduler, Progress())
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        torch.manual_seed(
            int(np.random.default_rng([settings.seed, team.rank]).integers(2**63))
        )  # for dropout

    @property
    def saves_adapter(self) -> bool:
        """No adapter can take `model.path` to a model that descends from a fully trained one."""
        return self.lora is not None and not (self.base and self.lora.merged.on_run)

    def batches(self, step: int) -> list[Batch]:
        """This process's part of a step."""
        return self.data.batches(
            *self.team.share((step - 1) * self.settings.batch_size, self.settings.batch_size)
        )

    def backward(self, batches: list[Batch], targets: float) -> torch.Tensor:
        """Add the gradients of the mean loss over the step's `targets`, and return this process's part of it."""
        total = torch.zeros((), device=self.team.device)
        for batch in batches:
            waits = self.team.size > 1 and batch is not batches[-1]
            with self._shared.no_sync() if waits else nullcontext():
                with autocast(self.settings, self.team.device):
                    loss = self._shared(batch) / targets
                (loss * self.team.size).backward()  # DDP averages, but these are parts of a sum
            total += loss.detach()
        return total

    def clip(self) -> float:
        return torch.nn.utils.clip_grad_norm_(self._trained, self.settings.max_grad_norm or math.inf).item()

    def update(self) -> None:
        self.state.optimizer.step()
        self.scheduler.step()
        self.state.optimizer.zero_grad()
        self.state.progress.step += 1

    def weights_are_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self._trained)

    @torch.no_grad()
    def validate(self) -> dict[str, Any]:
        manifest = self.dataset.manifest
        names = list(dict.fromkeys([*manifest.sources, "vision"]))
        sums = np.zeros((len(names), 2))  # loss, targets
        self.model.eval()
        for number, (source, batch) in enumerate(self.data.validation()):
            if number % self.team.size == self.team.rank:
                with autocast(self.settings, self.team.device):
                    loss = self.summed_loss(batch.to(self.team.device)).item()
                sums[names.index(source)] += loss, batch.count_targets()
        self.model.train()
        sums = np.reshape(self.team.sum(sums.flatten().tolist()), sums.shape)

        by_source = {}
        for name, (loss, targets) in zip(names, sums.tolist(), strict=True):
            if targets:
                size = sum(file.text_bytes for file in manifest.token_files("validation", name))
                bits = (
                    loss / targets / math.log(2) * manifest.token_count("validation", name) / size
                    if size
                    else None
                )
                by_source[name] = {"loss": loss / targets, "bits_per_byte": bits}
        loss, targets = sums.sum(0).tolist()
        return {"validation_loss": loss / targets if targets else None, "validation": by_source}

    def _may_skip_parameters(self, example: Batch) -> bool:
        """Return whether a step may leave a parameter without a gradient, which DDP then has to search for."""
        # A batch may have no picture for the vision tower or no token for an expert, and a layer may be dropped.
        config = self.model.config
        if has_vision(config) or any("expert" in name for name, _ in self.model.named_parameters()):
            return True
        if any("layerdrop" in key and value for key, value in vars(config).items()):
            return True
        with autocast(self.settings, self.team.device):
            loss = self.summed_loss(example)
        loss.backward()
        unused = any(p.requires_grad and p.grad is None for p in self.model.parameters())
        self.model.zero_grad()
        return unused

    @torch.no_grad()
    def _check_isolation(self) -> None:
        """Change one packed document, and see whether the logits of the others move."""
        size = self.dataset.tokenizer.vocab_size
        ids = np.random.default_rng(0).integers(size, size=(1, 13))
        ids = ids % min(size, 200)  # below any control token that a vision model would act on
        other, starts = ids.copy(), np.arange(13)[None] % 4 == 0
        other[:, 4:8] = (other[:, 4:8] + 1) % size
        self.model.eval()
        first, second = (
            self.model(
                **self.data.packed(Windows(row, starts)).to(self.team.device).inputs, use_cache=False
            ).logits[0]
            for row in (ids, other)
        )
        self.model.train()
        moved = (first - second).abs().amax(1) > 1e-4 * (first[4:8] - second[4:8]).abs().max()
        if moved[:4].any():
            raise InputError("This model lets a token see later ones, so it cannot learn to predict them.")
        if moved[8:].any() and self.settings.isolate_documents:
            raise InputError(
                f"A {self.model.config.model_type} model lets one packed document see the one before it. "
                "Set `train.isolate_documents: false` to train it that way."
            )
