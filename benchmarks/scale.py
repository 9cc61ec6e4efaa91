"""A simulated dataset of 100,000 shards: the time and memory to plan, to open, and to start training.

One real file of 27 MB is prepared. The others are sparse files of its size. Each has its own keys and records,
and links to what the real one became, and all are published as any build is.
"""

import json
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

from lmcore.base.hashing import digest
from lmcore.commands.prepare import make_shards
from lmcore.documents.loading import LoadJob
from lmcore.preparation import one_pass
from lmcore.preparation.build import start_build
from lmcore.preparation.publishing import publish_dataset
from lmcore.preparation.token_shards import TokenizeJob
from lmcore.recipe import load_recipe
from lmcore.sources.fingerprints import Fingerprint, FingerprintJob
from lmcore.storage.jobs import Job
from lmcore.storage.store import Store, StoredFile

from harness import LMCORE, Bench, header, measure, row

SHARDS = int(os.environ.get("SHARDS", 100_000))


def simulate(bench: Bench, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "data").mkdir(parents=True)
    (folder / "real.jsonl").write_bytes(
        b"".join(file.read_bytes() for file in sorted(bench.corpus().iterdir())[:2])
    )
    for number in range(1, SHARDS):
        with (folder / f"data/{number:06}.jsonl").open("wb") as file:
            file.truncate((folder / "real.jsonl").stat().st_size)
    (folder / "real.jsonl").rename(folder / "data/000000.jsonl")
    recipe = {
        "output": "out",
        "sources": {"corpus": {"path": "data"}},
        "split": {"validation": 0},
        "tokenizer": {"type": "pretrained", "path": str(bench.gpt2())},
        "model": {"hidden_size": 32, "num_hidden_layers": 1},
        "train": {"steps": 1, "seq_length": 64, "batch_size": 4},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))

    one_pass.MIN_UNIT_BYTES = sys.maxsize  # so that Simulator meets the two kinds of job apart
    with start_build(load_recipe(folder / "recipe.yaml"), nullcontext(Simulator(folder))) as build:
        store = build.store
        unpublished = make_shards(build)
        store.link = lambda source, name: _link(folder / "tokens", store.path(name)) or name
        (folder / "tokens.txt").write_text(f"{publish_dataset(build, *unpublished).tokens['train']:,}")


class Simulator:
    """An executor that runs the first job of each kind, and gives the others links to what that one wrote."""

    dry_run = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def map(self, store: Store, jobs: list[Job]) -> list:
        if jobs and isinstance(jobs[0], FingerprintJob):
            return [[Fingerprint(digest(file.name)) for file in job.files] for job in jobs]
        if not jobs or not isinstance(jobs[0], LoadJob | TokenizeJob):
            return [job.execute(store) for job in jobs]
        real = jobs[0].run(store)
        (file,) = real.files()
        os.rename(store.path(file.path), target := self.folder / jobs[0].folder)
        results = []
        for job in jobs:
            link: StoredFile = file.model_copy(update={"path": file.path.replace(jobs[0].key, job.key)})
            _link(target, store.path(link.path))
            if isinstance(job, LoadJob):
                update = {"parts": [real.parts[0].model_copy(update={"file": link, "content": job.key})]}
            else:
                update = {"tokens": (link,)}
            results.append(real.model_copy(update=update))
            store.save_record(job.record_name, results[-1])
        return results


def _link(target: Path, name: str) -> None:
    """A file can have only so many hard links. A short symbolic one fits its inode, and so costs what a file does."""
    os.makedirs(os.path.dirname(name), exist_ok=True)
    os.symlink(os.path.relpath(target, os.path.dirname(name)), name)


def main() -> None:
    bench = Bench(__doc__)
    folder = bench.work / f"scale-{SHARDS}"
    if not (folder / "tokens.txt").exists():
        simulate(bench, folder)
    shutil.rmtree(folder / "out/runs", ignore_errors=True)
    header(f"{SHARDS:,} shards, {(folder / 'tokens.txt').read_text()} tokens", "Seconds", "Peak MB")
    opening = "import sys, lmcore; lmcore.Dataset.open(sys.argv[1]).stats()"
    with bench.server() as running:
        for name, command in (
            ("`lmcore plan`", [LMCORE, "plan", folder / "recipe.yaml"]),
            ("`Dataset.open` and `stats`", [sys.executable, "-c", opening, folder / "out"]),
            ("`lmcore train`, a whole run of one step", [LMCORE, "train", folder / "recipe.yaml"]),
        ):
            run = measure(command, running)
            assert "plan" not in name or run.stdout.startswith("Nothing to redo"), run.stdout
            row(name, f"{run.seconds:.0f}", run.peak_bytes // 10**6)


if __name__ == "__main__":
    main()
