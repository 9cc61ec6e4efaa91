"""Training on pairs and embedding texts, beside sentence-transformers with the same model."""

import csv
import json
import random
import re
import shutil
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

import lmcore
from lmcore.base.hub import hub_model

from harness import LMCORE, Bench, header, measure, row

PEER = [sys.executable, Path(__file__).with_name("sentence_transformers_peer.py")]
PRETRAINED = "distilbert/distilgpt2"
MAX_LENGTH = 128
AS_THE_PEER = ("scheduler.type=linear", "optimizer.betas=[0.9, 0.999]", "optimizer.weight_decay=0")


def write_rows(path: Path, rows: list[dict[str, str]]) -> None:
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def split_pairs(bench: Bench, name: str, pairs: list[tuple[str, str]], held_out: int) -> Path:
    """Return a folder with train.jsonl and test.jsonl, which share no query and no positive."""
    if not (bench.work / name).exists():
        unique = {
            query: positive for positive, query in {positive: query for query, positive in pairs}.items()
        }
        rows = [
            {"query": query, "positive": positive} for query, positive in unique.items() if query and positive
        ]
        random.Random(0).shuffle(rows)
        with bench.making(name) as folder:
            write_rows(folder / "test.jsonl", rows[:held_out])
            write_rows(folder / "train.jsonl", rows[held_out:])
    return bench.work / name


def poems(bench: Bench) -> Path:
    files = sorted((bench.shared / "data/poetry").glob("*.csv"))
    rows = [row for file in files for row in csv.DictReader(file.read_text("utf-8-sig").splitlines())]
    return split_pairs(bench, "poem-pairs", [(row["题目"], row["内容"]) for row in rows], 1000)


def paragraphs(bench: Bench) -> Path:
    """Each Wikipedia paragraph's first sentence is the query for the rest of it."""
    lines = (bench.shared / "data/wiki/wikitext-2-raw/wikitext-test.txt").read_text().splitlines()
    halves = [line.strip().partition(" . ") for line in lines]
    return split_pairs(bench, "paragraph-pairs", [(first, rest) for first, _, rest in halves], 300)


def poem_model(bench: Bench) -> Path:
    """Return a small language model of the training poems, for both sides to start from."""
    recipe = {
        "output": bench.work / "poem-model",
        "sources": {"poems": {"path": poems(bench) / "train.jsonl", "text": ["positive", "query"]}},
        "tokenizer": {"type": "char"},
        "optimizer": {"lr": 3e-3},
        "train": {"steps": 600, "seq_length": 128, "batch_size": 16},
    }
    return Path(lmcore.run(recipe)["training"]["model"])


def peer(*arguments: object) -> dict[str, float]:
    whole = measure([*PEER, *arguments])
    return json.loads(whole.stdout.splitlines()[-1]) | {"whole": whole.seconds, "peak": whole.peak_bytes}


class Case(NamedTuple):
    base: Path
    pairs: Path
    lr: float
    steps: int
    batch_size: int


def train_ours(
    bench: Bench, env: dict[str, str], case: Case, seed: int, *overrides: str
) -> tuple[float, float]:
    """Return the NDCG@10, as the peer scores it, and the seconds."""
    recipe = {
        "output": "out",
        "sources": {
            "train": {"path": case.pairs / "train.jsonl", "kind": "pairs", "split": "train"},
            "test": {"path": case.pairs / "test.jsonl", "kind": "pairs", "split": "validation"},
        },
        "model": {"path": case.base},
        "optimizer": {"lr": case.lr},
        "train": {"steps": case.steps, "batch_size": case.batch_size, "seq_length": MAX_LENGTH, "seed": seed},
        "promote": "always",  # which takes the last step, so the test pairs choose nothing
    }
    (bench.work / "recipe.yaml").write_text(json.dumps(recipe, default=str))
    shutil.rmtree(bench.work / "out", ignore_errors=True)
    seconds = measure([LMCORE, "run", bench.work / "recipe.yaml", *overrides], env).seconds
    return peer("score", bench.work / "out/model", case.pairs / "test.jsonl")["ndcg"], seconds


def train_theirs(case: Case, seed: int) -> tuple[float, float]:
    settings = {
        "max_length": MAX_LENGTH,
        "max_steps": case.steps,
        "per_device_train_batch_size": case.batch_size,
        "learning_rate": case.lr,
        "seed": seed,
    }
    result = peer("train", case.base, case.pairs, json.dumps(settings))
    return result["ndcg"], result["whole"]


def training(bench: Bench) -> None:
    cases = {
        "Poems": Case(poem_model(bench), poems(bench), 1e-3, 200, 64),
        "Paragraphs": Case(hub_model(PRETRAINED, None), paragraphs(bench), 1e-4, 30, 16),
    }
    seeds = range(bench.arguments.repeat)
    header("Pairs", "Trainer", "NDCG@10 for each seed", "Seconds")
    with bench.server() as env:
        for name, case in cases.items():
            trainers = {
                "lmcore": partial(train_ours, bench, env, case),
                "lmcore, with the peer's optimizer settings": lambda seed, case=case: train_ours(
                    bench, env, case, seed, *AS_THE_PEER
                ),
                "sentence-transformers": partial(train_theirs, case),
            }
            for trainer, train in trainers.items():
                scores, seconds = zip(*map(train, seeds), strict=True)
                row(
                    name,
                    trainer,
                    ", ".join(f"{score:.3f}" for score in scores),
                    f"{statistics.median(seconds):.0f}",
                )


def embedding(bench: Bench) -> None:
    prose = " ".join((bench.shared / "data/shakespeare/input.txt").read_text().split())
    sentences = re.split(r"(?<=[.?!]) ", prose)
    lines = [json.loads(line)["positive"] for line in (poems(bench) / "train.jsonl").read_text().splitlines()]
    rng, pretrained, small = random.Random(0), hub_model(PRETRAINED, None), poem_model(bench)
    cases = {
        "distilgpt2, 200 sentences": (pretrained, rng.sample(sentences, 200)),
        "distilgpt2, 2,000 sentences": (pretrained, rng.sample(sentences, 2000)),
        "The poems' model, 10,000 lines": (
            small,
            [rng.choice(lines)[: rng.randint(4, 60)] for _ in range(10_000)],
        ),
        "The poems' model, 100,000 lines": (
            small,
            [rng.choice(lines)[: rng.randint(4, 60)] for _ in range(100_000)],
        ),
    }
    header(
        "Texts",
        "Seconds in Python",
        "`encode`",
        "The command",
        "Its script",
        "Peak MB",
        "Its peak",
        "Largest difference",
    )
    file, ours, theirs = (bench.work / name for name in ("texts.jsonl", "ours.parquet", "theirs.parquet"))
    for name, (model, texts) in cases.items():
        write_rows(file, [{"text": text} for text in texts])
        command = measure([LMCORE, "embed", model, file, "--to", ours])
        script = peer("encode", model, file, theirs)
        embedder, started = lmcore.Embedder(model), time.perf_counter()
        embedder.embed(texts)
        seconds = time.perf_counter() - started
        vectors = [np.stack(pq.read_table(path)["embedding"].to_numpy()) for path in (ours, theirs)]
        row(
            name,
            f"{seconds:.1f}",
            f"{script['encode']:.1f}, {script['encode'] / seconds:.1f} times",
            f"{command.seconds:.1f}",
            f"{script['whole']:.1f}, {script['whole'] / command.seconds:.1f} times",
            *(f"{peak / 1e6:.0f}" for peak in (command.peak_bytes, script["peak"])),
            f"{abs(vectors[0] - vectors[1]).max():.0e}",
        )


if __name__ == "__main__":
    cases = {"training": training, "embedding": embedding}
    benchmark = Bench(__doc__, list(cases))
    for case in benchmark.arguments.only:
        cases[case](benchmark)
