"""The loader's rate on one core, and the training loop's cost against a bare loop over the same model."""

import os
import shutil
import statistics
import time
from itertools import pairwise
from pathlib import Path

import torch

from lmcore import Dataset
from lmcore.models.building import build_model
from lmcore.recipe import load_recipe
from lmcore.runs.events import StepEvent
from lmcore.training.launch import train_recipe

from harness import LMCORE, Bench, header, measure, row

STEPS, ROUNDS = 100, 3


def loader(bench: Bench) -> None:
    bench.prepare(
        {
            "sources": {"corpus": {"path": bench.corpus()}},
            "tokenizer": {"type": "pretrained", "path": bench.gpt2()},
        }
    )
    dataset, cores = Dataset.open(bench.work / "out"), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    started = time.perf_counter()
    plain = sum(
        len(table["input_ids"].chunk(0).values) for table in dataset.row_groups(["input_ids"], "train")
    )
    plain_rate = plain / (time.perf_counter() - started)
    header("Loader, one core", "Million tokens a second", "Share of reading the shards in order")
    for length, size in ((1024, 32), (64, 12)):
        started = time.perf_counter()
        tokens = sum(batch["input_ids"].numel() for batch in dataset.batches(length, size))
        rate = tokens / (time.perf_counter() - started)
        row(f"Shuffled batches of {size} x {length}", f"{rate / 1e6:.0f}", f"{rate / plain_rate:.2f}")
    os.sched_setaffinity(0, cores)


def loop(bench: Bench) -> None:
    file, output = Path(__file__).parents[1] / "recipes/shakespeare.yaml", bench.work / "shakespeare"
    overrides = [
        f"sources.plays.path={bench.shared}/data/shakespeare",
        f"output={output}",
        f"train.steps={STEPS}",
    ]
    overrides += ["optimizer.type=adamw", "optimizer.lr=1e-3", "train.device=cpu"]
    measure([LMCORE, "prepare", file, *overrides])
    recipe, dataset = load_recipe(file, overrides=overrides), Dataset.open(output)

    def bare() -> float:
        model = build_model(recipe.model, 64, dataset.tokenizer)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        batches = torch.randint(65, (STEPS, 12, 64))
        started = time.perf_counter()
        for ids in batches:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - started) / STEPS

    def with_lmcore() -> float:
        shutil.rmtree(output / "runs", ignore_errors=True)
        times: list[float] = []
        train_recipe(
            recipe, lambda event: times.append(time.perf_counter()) if isinstance(event, StepEvent) else None
        )
        return statistics.mean(end - start for start, end in pairwise(times[:-1]))  # the last step validates

    rounds = [(bare(), with_lmcore()) for _ in range(ROUNDS)]
    bare_seconds, lmcore_seconds = (statistics.median(column) for column in zip(*rounds, strict=True))
    header("Loop", "ms a step", "Times the bare loop")
    row("Bare, on batches in memory", f"{bare_seconds * 1000:.1f}", "1.00")
    row("lmcore", f"{lmcore_seconds * 1000:.1f}", f"{lmcore_seconds / bare_seconds:.2f}")


if __name__ == "__main__":
    benchmark = Bench(__doc__)
    loader(benchmark)
    loop(benchmark)
