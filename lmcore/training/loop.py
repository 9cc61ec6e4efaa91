"""The training loop."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from lmcore import stopping
from lmcore.dataset.dataset import Dataset
from lmcore.errors import InputError, LmcoreError
from lmcore.recipe import Recipe
from lmcore.training.data import TextData
from lmcore.training.loss import SummedLoss
from lmcore.training.models import (
    blaming_settings,
    build_config,
    build_model,
    choose_device,
    count_parameters,
    save_model,
)
from lmcore.training.optimizers import build_optimizer
from lmcore.training.runs import Outcome, Run
from lmcore.training.schedules import build_scheduler
from lmcore.training.vision_data import VisionData
from lmcore.training.vision_model import sees
from lmcore.vision.settings import EncoderSettings

Report = Callable[[dict[str, Any]], None]


def train(recipe: Recipe, dataset: Dataset, run: Run, report: Report) -> None:
    settings = recipe.train
    device = choose_device(settings.device)
    torch.manual_seed(settings.seed)
    vision = EncoderSettings(**dataset.manifest.vision.settings) if dataset.manifest.vision else None
    longest = max(settings.seq_length, vision.max_length if vision and not recipe.model.path else 0)
    seeing = sees(build_config(recipe.model, longest, None))
    if vision and not seeing:
        raise InputError(
            "The dataset has vision samples, which this model cannot see. Set model.type: qwen3_vl."
        )
    data = VisionData(dataset, settings) if seeing else TextData(dataset, settings)
    model = build_model(recipe.model, longest, dataset.tokenizer).to(device).train()
    with blaming_settings("this model cannot run on the dataset"):
        summed_loss = SummedLoss(model, data.batches(0, 1, 1)[0].to(device))
    config = recipe.model_dump()
    optimizer = build_optimizer(model, config)
    scheduler = build_scheduler(optimizer, config, settings.steps)
    facts: dict[str, Any] = {
        "steps": settings.steps,
        "parameters": count_parameters(model),
        "peak_lr": scheduler.peak_lr(settings.steps),
    }
    report({"event": "start", "device": str(device), **facts})

    with open(run.path("metrics.jsonl"), "w", buffering=1) as log:
        for step in range(1, settings.steps + 1):
            stopping.check()
            started = time.perf_counter()
            batches = data.batches((step - 1) * settings.batch_size, settings.batch_size, settings.batch_size)
            targets = sum(batch.count_targets() for batch in batches)
            loss = torch.zeros(())
            for batch in batches:
                part = summed_loss(batch.to(device)) / targets
                part.backward()
                loss = loss + part.detach()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm or math.inf)
            metrics: dict[str, Any] = {
                "step": step,
                "loss": loss.item(),
                "lr": scheduler.get_last_lr()[0],
                "grad_norm": norm.item(),
            }
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                raise LmcoreError(f"The loss is not finite at step {step}. Try a lower optimizer.lr.")
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            metrics["tokens_per_second"] = round(
                sum(batch.targets.numel() for batch in batches) / (time.perf_counter() - started)
            )
            if step % settings.eval_every == 0 or step == settings.steps:
                metrics["validation_loss"] = _validate(summed_loss, data, settings.batch_size, device)
            log.write(json.dumps(metrics) + "\n")
            report({"event": "step", **metrics})

    run.store.remove(f"{run.folder}/model")
    with run.store.staging(f"{run.folder}/model", run.scratch) as folder:
        save_model(model, dataset.tokenizer, vision, folder)
    run.save(outcome=Outcome(**facts, loss=metrics["loss"], validation_loss=metrics["validation_loss"]))


@torch.no_grad()
def _validate(
    summed_loss: SummedLoss, data: TextData | VisionData, rows: int, device: torch.device
) -> float | None:
    summed_loss.eval()
    totals: Counter[str] = Counter()
    for _, batch in data.validation(rows):
        totals.update(loss=summed_loss(batch.to(device)).item(), targets=batch.count_targets())
    summed_loss.train()
    return totals["loss"] / totals["targets"] if totals["targets"] else None
