"""What the benchmarks share: their inputs, their peer, and timing a whole command."""

import argparse
import compileall
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from flows.serve.server import Server
from lmcore.base.hub import hub_folder
from tasks.runtime.home import client_environment

from corpus import write_corpus

LMCORE = str(Path(sys.executable).with_name("lmcore"))
DATATROVE = ["datatrove[io]==0.10.1", "tokenizers<0.24", "regex", "orjson"]


@dataclass
class Measured:
    seconds: float
    peak_bytes: int  # resident memory, summed over the command and all its children
    stdout: str

    @property
    def dataset(self) -> dict[str, Any]:
        return json.loads(self.stdout)["dataset"]


def measure(command: Sequence[object], env: dict[str, str] | None = None) -> Measured:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, env=env)
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)])
                )
            with suppress(psutil.TimeoutExpired):
                process.wait(0.02 if time.perf_counter() - started < 2 else 0.1)
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{stderr.read()[-3000:]}")
        return Measured(seconds, peak, stdout.read())


def warm(folder: Path) -> Path:
    """Have the files in the system's cache and no writes pending, so that each command starts alike."""
    for file in folder.rglob("*.*"):
        file.read_bytes()
    os.sync()
    return folder


def median(runs: Sequence[Measured]) -> Measured:
    """The run of median time, with the highest peak of any."""
    middle = sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
    return Measured(middle.seconds, max(run.peak_bytes for run in runs), middle.stdout)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


class Bench:
    """Inputs are made on first use, and kept in the work folder for the next run."""

    def __init__(self, description: str | None, cases: Sequence[str] = (), needs_shared: bool = True) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument(
            "shared",
            type=Path,
            nargs=None if needs_shared else "?",
            help="the folder that holds bench/, data/ and tokenizers/",
        )
        parser.add_argument(
            "--work", type=Path, default=Path("out/benchmarks"), help="for inputs and outputs"
        )
        parser.add_argument("--repeat", type=int, default=3, help="runs of each lmcore command")
        if cases:
            parser.add_argument("--only", nargs="+", choices=cases, default=cases)
        self.arguments = parser.parse_args()
        self.shared = self.arguments.shared and self.arguments.shared.resolve()
        # Without the shared folder the corpus is another, and so is all that is made from it.
        self.work = self.arguments.work.resolve() / ("" if self.shared else "wheels")
        self.work.mkdir(parents=True, exist_ok=True)
        self.cores = len(os.sched_getaffinity(0))
        os.environ.pop("PREFECT_API_URL", None)
        os.environ["LMCORE_HOME"] = str(self.work / "home")
        for package in ("flows", "tasks", "lmcore"):  # as pip does for any install but an editable one
            compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
        print(f"{self.cores} cores, {platform.machine()}, Python {platform.python_version()}")

    @contextmanager
    def making(self, name: str) -> Iterator[Path]:
        draft = self.work / f"{name}.draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        yield draft
        draft.rename(self.work / name)

    def corpus(self) -> Path:
        if not (self.work / "corpus").exists():
            with self.making("corpus") as folder:
                if self.shared:
                    subprocess.run([sys.executable, self.shared / "bench/make_corpus.py", folder], check=True)
                else:
                    write_corpus(folder)
        return self.work / "corpus"

    def gpt2(self) -> Path:
        return hub_folder("openai-community/gpt2", ["tokenizer*.json"], "tokenizer")

    def peer_python(self, *more: str) -> Path:
        python = self.work / "datatrove/bin/python"
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", *DATATROVE, *more], check=True, capture_output=True
        )
        return python

    def datatrove(self, corpus: Path, tokenizer_json: Path) -> Measured:
        shutil.rmtree(self.work / "datatrove-out", ignore_errors=True)
        script = Path(__file__).with_name("datatrove_tokenizing.py")
        return measure(
            [self.peer_python(), script, warm(corpus), tokenizer_json, self.work / "datatrove-out"]
        )

    def bare_script(self, corpus: Path) -> Measured:
        shutil.rmtree(self.work / "script-out", ignore_errors=True)
        script, tokenizer_json = Path(__file__).with_name("bare_script.py"), self.gpt2() / "tokenizer.json"
        return measure([sys.executable, script, warm(corpus), tokenizer_json, self.work / "script-out"])

    @contextmanager
    def server(self) -> Iterator[dict[str, str]]:
        """The environment for commands that use a running server. The first one sets up the database."""
        server = Server()
        try:
            server.wait_until_ready()
            yield os.environ | client_environment(server.port)
        finally:
            server.stop()

    def prepare(
        self, recipe: dict[str, Any], env: dict[str, str] | None = None, fresh: bool = True
    ) -> Measured:
        if fresh:
            shutil.rmtree(self.work / "out", ignore_errors=True)
        (self.work / "recipe.yaml").write_text(json.dumps({"output": "out", **recipe}, default=str))
        return measure([LMCORE, "prepare", self.work / "recipe.yaml", "--json"], env)

    def prepare_often(self, recipe: dict[str, Any], env: dict[str, str] | None = None) -> Measured:
        runs = []
        for _ in range(self.arguments.repeat):
            for source in recipe["sources"].values():
                warm(Path(source["path"]))
            runs.append(self.prepare(recipe, env))
        return median(runs)
