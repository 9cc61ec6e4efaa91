"""What `lmcore serve` takes of a core while it waits for a nightly schedule, and while a model trains beside it."""

import json
import shutil
import socket
import subprocess
import time

import psutil

from harness import LMCORE, Bench, header, row

SETTLING_SECONDS, SECONDS = 20, 60


def share_of_a_core(serving: psutil.Process) -> float:
    """Of the supervisor and the server together, from soon after they were last called on."""
    time.sleep(SETTLING_SECONDS)
    processes = [serving, *serving.children()]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(SECONDS)
    return (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / SECONDS


def main() -> None:
    bench = Bench(__doc__, needs_shared=False)
    shutil.rmtree(bench.work / "idle", ignore_errors=True)
    recipe = {
        "output": "idle",
        "sources": {"corpus": {"path": bench.corpus() / "part-000.jsonl"}},
        "tokenizer": {"type": "char"},
        "train": {"steps": 1_000_000},
        "schedule": {"cron": "0 2 29 2 *"},
    }
    (file := bench.work / "idle.yaml").write_text(json.dumps(recipe, default=str))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    header("`lmcore serve`", "Share of a core")
    with psutil.Popen([LMCORE, "serve", file, "--port", str(port)], stdout=subprocess.PIPE) as serving:
        try:
            serving.stdout.readline()
            row("Idle", f"{share_of_a_core(serving):.1%}")
            with subprocess.Popen([LMCORE, "run", file], stderr=subprocess.PIPE, text=True) as training:
                next(line for line in training.stderr if line.startswith("Training"))
                row("Beside a training", f"{share_of_a_core(serving):.1%}")
                training.kill()
        finally:
            serving.terminate()


if __name__ == "__main__":
    main()
