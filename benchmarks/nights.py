"""Thirty nights of a served recipe on real text, with seeded faults. SEED chooses the nights that have them.

Whether a model is bad is judged apart from lmcore: by plain transformers, on speeches that no version holds.
"""

import json
import math
import os
import random
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from lmcore.commands.runs import list_runs
from lmcore.runs.run import all_runs
from lmcore.storage.store import Store

from harness import LMCORE, Bench, header, row

NIGHTS, FIRST_SPEECHES, NIGHTLY_SPEECHES, TEST_SPEECHES = 30, 1500, 150, 600
FAULTS = [
    "bad rate",
    "garbage",
    "gutted source",
    "kill in training",
    "kill after saving",
    "copied folder",
] * 2
HARMFUL = ("bad rate", "garbage", "gutted source")
SEED, SEQ_LENGTH = int(os.environ.get("SEED", 0)), 64
RECIPE = {
    "output": "out",
    "sources": {"plays": {"path": "plays"}, "wiki": {"path": "wiki"}},
    "split": {"validation": 0.1},
    "tokenizer": {"type": "char", "keep": True},
    "model": {"hidden_size": 64, "num_hidden_layers": 2},
    "optimizer": {"lr": 2e-3},
    "train": {
        "steps": 120,
        "seq_length": SEQ_LENGTH,
        "batch_size": 24,
        "checkpoint_every": 20,
        "init_from": "latest",
    },
    "keep_runs": 2,
}


class Served:
    def __init__(self, folder: Path) -> None:
        (folder / "nightly.yaml").write_text(json.dumps(RECIPE))
        self.process = psutil.Popen(
            [LMCORE, "serve", folder / "nightly.yaml", "--port", "0"],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        url = self.process.stdout.readline().split()[-1].removesuffix("/lmcore")
        login = tuple(Path(os.environ["LMCORE_HOME"], "auth").read_text().strip().split(":", 1))
        self.api = httpx.Client(base_url=f"{url}/api", auth=login, timeout=60, trust_env=False)
        self.deployment = self.api.get("deployments/name/pipeline/nightly").json()["id"]

    def night(self, overrides: list[str], kill_when=lambda: False) -> dict:
        """Run the deployment, and return the state that it ends in."""
        body = {"parameters": {"overrides": overrides}}
        route = f"deployments/{self.deployment}/create_flow_run"
        while (answer := self.api.post(route, json=body)).status_code == 503:  # SQLite is busy
            time.sleep(0.5)
        run = answer.raise_for_status().json()["id"]
        while True:
            for _ in range(50):
                time.sleep(0.01)
                if kill_when():
                    for child in self.process.children():
                        with suppress(psutil.NoSuchProcess):
                            if run in child.cmdline():
                                child.kill()
            state = self.api.get(f"flow_runs/{run}").json().get("state", {})
            if state.get("type") in ("COMPLETED", "FAILED", "CRASHED"):
                return state


@torch.no_grad()
def true_score(folder: Path, texts: list[str]) -> float:
    """Bits per byte over the start of each text."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([tokenizer(text)["input_ids"][:SEQ_LENGTH] for text in texts])
    return model(ids, labels=ids).loss.item() / math.log(2)


def write(path: Path, texts: list[str]) -> Path:
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def disk_bytes(folder: Path) -> int:
    return sum(
        {path.stat().st_ino: path.stat().st_size for path in folder.rglob("*") if path.is_file()}.values()
    )


def main() -> None:
    bench, rng = Bench(__doc__), random.Random(SEED)
    logging.disable_progress_bar()
    folder = bench.work / "nights"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    output = folder / "out"
    speeches = sorted(set((bench.shared / "data/shakespeare/input.txt").read_text().split("\n\n")))
    rng.shuffle(speeches)
    test = [speech for speech in speeches if len(speech) > SEQ_LENGTH][:TEST_SPEECHES]
    speeches = [speech for speech in speeches if speech not in set(test)]
    lines = (bench.shared / "data/wiki/wikitext-2-raw/wikitext-test.txt").read_text().splitlines()
    wiki = [line.strip() for line in lines if 200 < len(line) < 600][:200]
    write(folder / "wiki/a.jsonl", wiki)
    write(folder / "plays/00.jsonl", [speeches.pop() for _ in range(FIRST_SPEECHES)])
    faults = dict(zip(rng.sample(range(2, NIGHTS + 1), len(FAULTS)), FAULTS, strict=True))

    served, kinds, best = Served(folder), {}, math.inf
    promoted_worse = held_back = 0
    header(
        "Night", "Fault", "Ends as", "True bits per byte of the model", "Runs, MB", "Output, MB", "Message"
    )
    try:
        for night in range(1, NIGHTS + 1):
            fault, known = faults.get(night, ""), {run.record.id for run in all_runs(Store(output))}
            write(folder / f"plays/{night:02}.jsonl", [speeches.pop() for _ in range(NIGHTLY_SPEECHES)])
            if fault == "garbage":  # two and a half documents of it for each real one
                count = int(2.5 * (FIRST_SPEECHES + night * NIGHTLY_SPEECHES))
                letters = [chr(code) for code in range(32, 127)]
                write(
                    folder / "plays/garbage.jsonl",
                    ["".join(rng.choices(letters, k=150)) for _ in range(count)],
                )
            if fault == "gutted source":
                write(
                    folder / "wiki/a.jsonl", wiki[:100] if night % 2 else ["503 Unavailable"] * 40 + wiki[40:]
                )
            if fault == "copied folder":
                subprocess.run(["cp", "-rL", output, folder / "copy"], check=True)
                shutil.rmtree(output)
                (folder / "copy").rename(output)

            def kill_when(fault: str = fault, known: set[str] = known) -> bool:
                runs = (
                    [run for run in all_runs(Store(output)) if run.record.id not in known]
                    if "kill" in fault
                    else []
                )
                return any(
                    run.checkpoints() if fault == "kill in training" else run.record.outcome for run in runs
                )

            state = served.night(
                [f"optimizer.lr={rng.choice([0.3, 3])}"] if fault == "bad rate" else [], kill_when
            )
            (folder / "plays/garbage.jsonl").unlink(missing_ok=True)
            write(folder / "wiki/a.jsonl", wiki)
            held_back += state["type"] == "FAILED" and fault != "gutted source"
            kinds |= {run.record.id: fault for run in all_runs(Store(output)) if run.record.id not in known}
            score = true_score(output / "model", test)
            promoted_worse += score > 1.02 * best
            best = min(best, score)
            message = (
                (state["message"] or "").partition(" To use")[0][:150] if state["name"] != "Completed" else ""
            )
            row(
                night,
                fault,
                state["name"],
                f"{score:.3f}",
                *(f"{disk_bytes(place) / 1e6:.1f}" for place in (output / "runs", output)),
                message,
            )
    finally:
        served.process.terminate()
        served.process.communicate()

    listed = list_runs(str(output))
    promoted = {switch.run for switch in listed.history}
    finished = [run for run in listed.runs if run.bits_per_byte]
    good = [run for run in finished if kinds[run.id] not in HARMFUL]
    print(
        f"\nHarmful runs promoted: {sum(kinds[id] in HARMFUL for id in promoted)} of {len(finished) - len(good)}"
    )
    print(f"Nights that left a model over 2% worse than the best so far: {promoted_worse}")
    print(f"Good runs promoted: {sum(run.id in promoted for run in good)} of {len(good)}")
    print(f"Nights that failed for no good reason: {held_back}")
    print(f"Runs that began afresh: {sum(run.parent is None for run in listed.runs)}")
    print(f"Runs with weights: {sum(run.has_weights for run in listed.runs)} of {len(listed.runs)}")


if __name__ == "__main__":
    main()
