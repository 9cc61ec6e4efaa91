"""The same tasks on Dask, with a real scheduler and worker processes on loopback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import (
    LMCORE,
    prepare,
    rows_of,
    sentences,
    wait_for,
    write_jsonl,
    write_picture,
    write_recipe,
)

DASK = str(Path(sys.executable).with_name("dask"))
# A filter runs where the documents are, so it can tell which processes see them, and kill one midway.
SPY = """
import os, pathlib, signal
def keep(texts):
    folder = pathlib.Path(__file__).parent
    (folder / f"seen-by-{os.getpid()}").touch()
    try:
        (folder / "doomed").unlink()
    except FileNotFoundError:
        return [True] * len(texts)
    os.kill(os.getpid(), signal.SIGKILL)
"""
# The real command, which notes every file that its own process opens, and merges in two blocks.
WATCHED = """#!{python}
import sys
from lmcore.__main__ import main
from lmcore.cleaning import verdicts
verdicts.BLOCK_ROWS = 1000
log = open("opened.txt", "a", buffering=1)
sys.addaudithook(lambda event, details: event == "open" and print(details[0], file=log))
main()
"""


@pytest.fixture
def recipe(tmp_path):
    sources = {name: {"path": name} for name in "abcdef"}
    for number, name in enumerate(sources):
        write_jsonl(tmp_path / name / "1.jsonl", sentences(300, start=250 * number))
    write_picture(tmp_path / "pictures/a.png", 1)
    (tmp_path / "spy.py").write_text(SPY)
    write_jsonl(tmp_path / "exam.jsonl", sentences(2))
    clean = {"dedup": "near", "filters": "spy:keep", "decontaminate": {"path": "exam.jsonl", "ngram": 8}}
    keys = {"clean": clean, "vision": {"path": "pictures", "size": 32}}
    return write_recipe(tmp_path, "spread", sources=sources, tokenizer={"vocab_size": 300}, workers=2, **keys)


class Dask:
    """A scheduler, and the workers that a test adds."""

    def __init__(self, folder, env):
        self.file, self.env, self.processes = folder / "scheduler.json", env, []
        self.scheduler = self._start("scheduler", "--port", "0")

    @property
    def address(self):
        return json.loads(wait_for(lambda: self.file.exists() and self.file.read_text()))["address"]

    def add_worker(self, **env):
        return self._start("worker", "--nthreads", "1", "--no-nanny", **env)

    def _start(self, *arguments, **env):
        where = ["--scheduler-file", self.file, "--host", "127.0.0.1", "--no-dashboard"]
        command = [DASK, *arguments, *where, "--dashboard-address", "127.0.0.1:0"]
        self.processes.append(subprocess.Popen(command, env=self.env | env, stderr=subprocess.DEVNULL))
        return self.processes[-1]


@pytest.fixture
def dask(server, tmp_path):
    cluster = Dask(tmp_path, server)
    yield cluster
    for process in cluster.processes:
        process.kill()
        process.wait()


def test_a_scheduler_gives_the_one_machine_dataset_though_a_worker_is_killed(
    lmcore, server, dask, recipe, tmp_path
):
    workers, address = [dask.add_worker(), dask.add_worker()], dask.address
    (tmp_path / "doomed").touch()
    (watched := tmp_path / "watched").write_text(WATCHED.format(python=sys.executable))
    watched.chmod(0o755)
    result = lmcore("prepare", recipe, f"cluster={address}", "--json", command=watched)
    assert sorted(worker.poll() or 0 for worker in workers) == [-9, 0]
    assert {int(path.name[8:]) for path in tmp_path.glob("seen-by-*")} == {worker.pid for worker in workers}

    (tmp_path / "out/cache/checked.json").unlink()  # as after a kill, when all the cache is read again
    again = lmcore("prepare", recipe, f"cluster={address}", "--json", command=watched)
    assert again["dataset"]["files"]["processed"] == 0
    opened = [Path(line) for line in (tmp_path / "opened.txt").read_text().splitlines()]
    assert recipe in opened
    assert not [p for p in opened if p.name in ("1.jsonl", "exam.jsonl", "a.png") or p.suffix == ".parquet"]
    assert "Document" in (tmp_path / "out/report.html").read_text().partition("Sample documents")[2]

    (tmp_path / "a/2.jsonl").write_text("broken")
    assert "2.jsonl, line 1" in lmcore("prepare", recipe, f"cluster={address}", status=2).stderr
    (tmp_path / "a/2.jsonl").unlink()
    assert result["dataset"]["id"] == prepare(recipe, "output=alone")["id"]
    assert rows_of(tmp_path / "out") == rows_of(tmp_path / "alone")


def test_a_local_cluster(lmcore, recipe, tmp_path):
    (tmp_path / "tasks.py").write_text("raise SystemExit('the wrong module')")
    assert (
        lmcore("prepare", recipe, "cluster=local", "--json")["dataset"]["id"]
        == prepare(recipe, "output=alone")["id"]
    )


@pytest.mark.parametrize("expected", ["has another lmcore", "stopped answering"])
def test_a_cluster_that_cannot_do_the_work_says_why(server, dask, recipe, tmp_path, expected):
    command = [LMCORE, "prepare", recipe, f"cluster={dask.address}"]
    with subprocess.Popen(command, env=server, stderr=subprocess.PIPE, text=True) as run:
        assert "has no workers" in run.stderr.readline()
        if expected == "stopped answering":
            dask.scheduler.kill()
        else:
            for package in ("lmcore", "tasks"):
                shutil.copytree(Path(__file__).parents[2] / package, tmp_path / "other" / package)
            (tmp_path / "other/lmcore/newer.py").write_text("# A later release.")
            dask.add_worker(PYTHONPATH=str(tmp_path / "other"))
        said = run.communicate(timeout=120)[1]
    assert (run.returncode, expected in said, "Traceback" in said) == (1, True, False), said
    assert not (tmp_path / "out/dataset").exists()
