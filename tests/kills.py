"""Kill `lmcore prepare` at random moments, and check that nothing is ever the worse for it.

python tests/kills.py --rounds 100
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from flows.serve.server import Server
from lmcore import Dataset
from lmcore.dataset.verification import find_problems
from tasks.runtime.home import client_environment

from support import prepare, rows_of, write_jsonl, write_picture, write_recipe

LMCORE = str(Path(sys.executable).with_name("lmcore"))


def change_input(folder, chance):
    name = chance.choice("abcdef")
    path = folder / f"data/{name}.jsonl"
    if path.exists() and len(list(path.parent.iterdir())) > 2 and chance.random() < 0.2:
        path.unlink()
    else:
        write_jsonl(path, [chance.randbytes(1000).hex() for _ in range(chance.choice([5, 600]))])
    picture = write_picture(folder / f"pictures/{name}.png", chance.randrange(60_000))
    picture.with_suffix(".txt").write_text(f"picture {chance.random()}")


def start_and_wait_for_work(command, folder, env):
    process = subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    )
    while process.poll() is None:
        with suppress(FileNotFoundError):
            if f"process {process.pid} " in (folder / "out/.locks/dataset.holder").read_text():
                break
        time.sleep(0.002)
    return process


def run_rounds(folder, rounds, seed, env):
    chance, outcomes = random.Random(seed), Counter()
    keys = {"vision": {"path": "pictures", "size": 64}, "split": {"validation": 0.2}, "keep_versions": 2}
    recipe = write_recipe(
        folder,
        tokenizer={"type": "char", "keep": True},
        export={"format": "megatron", "path": "blend"},
        **keys,
    )
    same_vocabulary = {"type": "pretrained", "path": "out/dataset/vocab"}
    clean = write_recipe(folder, "clean", output="clean", tokenizer=same_vocabulary, **keys)
    command, working_seconds = [LMCORE, "prepare", recipe, "--json"], 0.6
    for _ in range(4):
        change_input(folder, chance)
    while outcomes["kills"] < rounds:
        change_input(folder, chance)
        if chance.random() < 0.15:
            shutil.rmtree(folder / "out", ignore_errors=True)
        before = Dataset.open(folder / "out").id if Dataset.exists(folder / "out") else None

        # Most of a short run is imports, so the clock starts when it takes hold of the output.
        process = start_and_wait_for_work(command, folder, env)
        time.sleep(chance.uniform(0, working_seconds))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        if process.returncode != -signal.SIGKILL:
            assert process.returncode == 0
            working_seconds *= 0.8
            continue
        left = None
        if os.path.lexists(folder / "out/dataset"):
            left = Dataset.open(folder / "out").id
            assert find_problems(Dataset.open(folder / "out")) == []
        if os.path.lexists(folder / "blend"):
            assert all(
                Path(f"{prefix}.idx").exists()
                for prefix in (folder / "blend/blend.txt").read_text().split()[1::2]
            )

        process = start_and_wait_for_work(command, folder, env)
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr.decode()
        shutil.rmtree(folder / "clean", ignore_errors=True)
        finished = json.loads(stdout)["dataset"]["id"]
        assert finished == prepare(clean)["id"]
        assert rows_of(folder / "out") == rows_of(folder / "clean")
        assert find_problems(Dataset.open(folder / "out")) == []
        assert left in (before, finished)
        outcomes.update(
            ["kills", "absent" if left is None else "new version" if left == finished else "old version"]
        )
        # Some kills should land after publishing, but not most.
        working_seconds *= 0.95 if left == finished else 1.03
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LMCORE_HOME"] = f"{scratch}/home"
        server = Server()
        try:
            server.wait_until_ready()
            environment = os.environ | client_environment(server.port)
            print(dict(run_rounds(Path(scratch), arguments.rounds, arguments.seed, environment)))
        finally:
            server.stop()
