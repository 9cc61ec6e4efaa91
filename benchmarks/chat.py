"""Preparing and training on conversations, beside TRL's SFTTrainer at its defaults."""

import json
import random
import re
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from lmcore.recipe import load_recipe
from lmcore.runs.events import StartEvent, StepEvent
from lmcore.training.launch import train_recipe

from harness import Bench, header, measure, row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRL = "trl==1.21.0"
TO_PREPARE, TO_TRAIN = (10_000, 200_000), 64


def conversations(bench: Bench, count: int) -> Path:
    """Return a file of chats of one to three exchanges, which are made of Shakespeare's sentences and all differ."""
    name = f"chats-{count}"
    if not (bench.work / name).exists():
        text = " ".join(
            file.read_text() for file in sorted((bench.shared / "data/shakespeare").glob("*.txt"))
        )
        sentences, chance = re.split(r"(?<=[.?!]) ", " ".join(text.split())), random.Random(count)
        with bench.making(name) as folder, (folder / "chats.jsonl").open("w") as file:
            for _ in range(count):
                messages = [
                    {"role": role, "content": " ".join(chance.choices(sentences, k=chance.randint(1, most)))}
                    for role, most in [("user", 2), ("assistant", 4)] * chance.choice([1, 1, 2, 3])
                ]
                print(json.dumps({"messages": messages}), file=file)
    return bench.work / name / "chats.jsonl"


def recipe_for(file: Path) -> dict[str, object]:
    return {
        "sources": {"chats": {"path": file.parent, "kind": "chat"}},
        "split": {"validation": 0},
        "model": {"path": MODEL},
        "optimizer": {"type": "adamw", "lr": 2e-5},
        "train": {"epochs": 1, "batch_size": 8, "device": "cpu"},
    }


def with_trl(bench: Bench, file: Path, mode: str) -> dict[str, float]:
    python = bench.work / "trl/bin/python"
    # On top of this environment, so that both sides have the same torch and transformers.
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        packages = next(python.parents[1].glob("lib/*/site-packages"))
        (packages / "lmcore.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([python, "-m", "pip", "install", "-q", TRL], check=True)
    whole = measure([python, Path(__file__).with_name("trl_sft.py"), MODEL, file, mode])
    return json.loads(whole.stdout.splitlines()[-1]) | {"whole": whole.seconds}


def preparing(bench: Bench) -> None:
    header("Conversations", "Tokens", "`lmcore prepare`", "TRL's script", "The same, less its start-up")
    with bench.server() as env:
        for count in TO_PREPARE:
            file = conversations(bench, count)
            ours = bench.prepare_often(recipe_for(file), env)
            theirs = with_trl(bench, file, "prepare")
            cells = [
                f"{theirs[key]:.1f} s, {theirs[key] / ours.seconds:.1f} times" for key in ("whole", "prepare")
            ]
            row(f"{count:,}", f"{ours.dataset['tokens']['train']:,}", f"{ours.seconds:.1f} s", *cells)


def training(bench: Bench) -> None:
    file = conversations(bench, TO_TRAIN)
    answer_tokens = bench.prepare(recipe_for(file)).dataset["chat"]["answer_tokens"]
    times = []

    def on_event(event: object) -> None:
        if isinstance(event, StartEvent | StepEvent):
            times.append(time.perf_counter())

    train_recipe(load_recipe(bench.work / "recipe.yaml"), on_event)
    ours = times[-1] - times[0]
    header("One epoch", "Seconds", "Answer tokens a second", "lmcore is this many times as fast")
    row("lmcore", f"{ours:.1f}", f"{answer_tokens / ours:.0f}", "")
    for name, mode in (("TRL", "train"), ("TRL with `packing=True`", "packed")):
        seconds = with_trl(bench, file, mode)["train"]
        row(name, f"{seconds:.1f}", f"{answer_tokens / seconds:.0f}", f"{seconds / ours:.1f}")


if __name__ == "__main__":
    cases = {"preparing": preparing, "training": training}
    benchmark = Bench(__doc__, list(cases))
    for case in benchmark.arguments.only:
        cases[case](benchmark)
