"""What `size: auto` reaches in its minutes, against nanoGPT's example and lmcore's defaults, and what FSDP saves."""

import json
import os
import shutil
import tempfile
import time
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import transformers

from harness import LMCORE, Bench, header, row

SHAKESPEARE_TARGETS = {0.25: 1.88, 3: 1.47, 10: 1.42}  # by multiple of nanoGPT's time


class Trained(NamedTuple):
    result: dict[str, Any]  # what --json prints under `training`
    seconds: float  # from the run's start to its last step, with timing, compiling and validation
    peak_bytes: int  # of the largest process

    @property
    def cells(self) -> list[str]:
        (epochs,) = self.result["epochs"].values()
        return [
            f"{self.seconds:.0f}",
            f"{self.result['parameters']:,}",
            f"{self.result['steps']:,}",
            f"{epochs:.2f}",
        ]


def run(bench: Bench, name: str, recipe: dict[str, Any], env: dict[str, str]) -> Trained:
    """Run the command in a new output, with nothing compiled beforehand."""
    file = bench.work / f"sizing-{name}.yaml"
    shutil.rmtree(file.with_suffix(""), ignore_errors=True)
    file.write_text(json.dumps({"output": file.stem, **recipe}, default=str))
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as stdout:
        with file.with_suffix(".log").open("w") as log:
            command = psutil.Popen(
                [LMCORE, "run", file, "--json"], env=env | {"TMPDIR": cache}, stdout=stdout, stderr=log
            )
        _, status, usage = os.wait4(command.pid, 0)  # whose peak covers the command's own children
        if status:
            raise SystemExit(file.with_suffix(".log").read_text()[-3000:])
        stdout.seek(0)
        result = json.load(stdout)["training"]
    folder = Path(result["path"])
    started = datetime.fromisoformat(json.loads((folder / "run.json").read_text())["started"])
    seconds = (folder / "metrics.jsonl").stat().st_mtime - started.timestamp()
    return Trained(result, seconds, usage.ru_maxrss * 1024)


def nanogpt(text: str) -> tuple[float, float]:
    """Return the seconds of nanoGPT's 2,000 steps on a CPU, in a plain loop, and its loss on the last tenth."""
    characters = {character: id for id, character in enumerate(sorted(set(text)))}
    ids = torch.tensor([characters[character] for character in text])
    train, held_out = ids.tensor_split([len(ids) * 9 // 10])
    torch.manual_seed(0)
    sizes = {"vocab_size": len(characters), "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(**sizes, **dropouts, activation_function="gelu", use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.99), weight_decay=0.1)
    schedule = transformers.get_scheduler(
        "cosine_with_min_lr", optimizer, 100, 2000, scheduler_specific_kwargs={"min_lr": 1e-4}
    )

    def loss_of(windows: torch.Tensor) -> torch.Tensor:
        logits = model(input_ids=windows[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    started = time.perf_counter()
    for _ in range(2000):
        loss_of(train[torch.randint(len(train) - 64, (12, 1)) + torch.arange(65)]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - started
    with torch.no_grad():
        windows = held_out.unfold(0, 65, 64)
        return seconds, sum(loss_of(some).item() * len(some) for some in windows.split(64)) / len(windows)


def shakespeare(bench: Bench, env: dict[str, str]) -> None:
    file = bench.shared / "data/shakespeare/input.txt"
    data = {
        "sources": {"plays": {"path": file}},
        "split": {"validation": 0.1, "by": "tail"},
        "tokenizer": {"type": "char"},
    }
    seconds, loss = nanogpt(file.read_text())
    header("Shakespeare", "Seconds", "Parameters", "Steps", "Epochs", "Times T", "Loss", "Target")
    row("nanoGPT's example", f"{seconds:.0f}", "", "2,000", "", "1.00", f"{loss:.3f}", "")
    for times, target in SHAKESPEARE_TARGETS.items():
        dial = {"model": {"size": "auto"}, "train": {"minutes": round(times * seconds / 60, 3)}}
        ours = run(bench, f"plays-{times}T".replace(".", "_"), data | dial, env)
        loss = ours.result["validation_loss"]
        row(f"{times:g} T", *ours.cells, f"{ours.seconds / seconds:.2f}", f"{loss:.3f}", target)


def against_defaults(bench: Bench, name: str, data: dict[str, Any], env: dict[str, str]) -> None:
    header(name.capitalize(), "Seconds", "Parameters", "Steps", "Epochs", "Bits per byte")
    for label, settings in {
        "auto": {"model": {"size": "auto"}, "train": {"minutes": 3}},
        "defaults": {"train": {"minutes": 12}},
    }.items():
        ours = run(bench, f"{name}-{label}", data | settings, env)
        row(label, *ours.cells, f"{ours.result['evaluation']['after']['bits_per_byte']:.3f}")


def poems(bench: Bench, env: dict[str, str]) -> None:
    source = {"path": bench.shared / "data/poetry", "text": "内容"}
    data = {"sources": {"poems": source}, "split": {"validation": 0.03}, "tokenizer": {"type": "char"}}
    against_defaults(bench, "poems", data, env)


def code(bench: Bench, env: dict[str, str]) -> None:
    if not (bench.work / "go").exists():
        with bench.making("go") as folder, (folder / "go.jsonl").open("wb") as file:
            for part in sorted(bench.corpus().glob("*.jsonl")):
                with part.open("rb") as lines:
                    file.writelines(line for line in lines if line.startswith(b'{"id": "golang'))
    data = {"sources": {"go": {"path": bench.work / "go"}}, "split": {"validation": 0.03}}
    against_defaults(bench, "code", data, env)


def sharding(bench: Bench, env: dict[str, str]) -> None:
    data = {
        "sources": {"plays": {"path": bench.shared / "data/shakespeare"}},
        "split": {"validation": 0.001, "by": "tail"},
        "tokenizer": {"type": "char"},
        "model": {"hidden_size": 1024, "num_hidden_layers": 24},
        "optimizer": {"lr": 1e-5},
    }
    train = {"steps": 4, "seq_length": 32, "batch_size": 2, "checkpoint_every": 2, "precision": "float32"}
    header("327M parameters, AdamW", "Peak of a process, GB", "Share of one process's", "Largest gap in loss")
    first = None
    for label, settings in {
        "One process": {},
        "Two, each with all": {"processes": 2},
        "Two, sharded": {"processes": 2, "sharding": "full"},
    }.items():
        ours = run(bench, "sharding", data | {"train": train | settings}, env)
        with Path(ours.result["path"], "metrics.jsonl").open() as lines:
            losses = torch.tensor([json.loads(line)["loss"] for line in lines])
        first = first or (ours.peak_bytes, losses)
        gap = (losses - first[1]).abs().max()
        row(label, f"{ours.peak_bytes / 1e9:.2f}", f"{ours.peak_bytes / first[0]:.2f}", f"{gap:.0e}")
    shutil.rmtree(bench.work / "sizing-sharding")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (shakespeare, poems, code, sharding)}
    benchmark = Bench(__doc__, list(cases))
    transformers.logging.set_verbosity_error()
    with benchmark.server() as environment:
        for case_name in benchmark.arguments.only:
            cases[case_name](benchmark, environment)
