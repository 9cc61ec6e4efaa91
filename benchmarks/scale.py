"""A simulated dataset of 100,000 shards: the time and memory to plan, to open, and to start training.

One real file of 27 MB is prepared. The others are sparse files of its size. Each has its own keys and records,
and links to what the real one became, and all are published as any build is.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from lmcore.base.hashing import digest
from lmcore.cleaning.merging import write_merge
from lmcore.documents.loading import load_unit, record_name
from lmcore.preparation.build import Build
from lmcore.preparation.shards import write_shard
from lmcore.recipe import load_recipe
from lmcore.storage.store import StoredFile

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

    with Build.start(load_recipe(folder / "recipe.yaml")) as build:
        store = build.store

        def linked(file: StoredFile, name: str) -> StoredFile:
            _link(folder / Path(file.path).parent.name, store.path(name))
            return file.model_copy(update={"path": name})

        for job in build.fingerprint_jobs():
            build.fingerprints.add(job, [(digest(file.name), ()) for file in job.files])
        build.fingerprints.save()
        loads = build.text.load_jobs()
        (part,) = (real := load_unit(loads[0])).parts
        os.rename(store.path(part.file.path), folder / "documents")
        for load in loads:
            file = linked(part.file, f"cache/documents/{load.unit.key}-0.parquet")
            own = part.model_copy(update={"file": file, "content": load.unit.key})
            store.save_record(record_name(load.unit), loaded := real.model_copy(update={"parts": [own]}))
            build.text.add_loaded(load, loaded)
        for merge in build.cleaning.merge_jobs(build.text.parts):
            build.cleaning.add_merged(merge, write_merge(merge))
        build.text.settle_selections()
        jobs = build.shard_jobs()
        (tokens,) = (first := write_shard(jobs[0])).files
        os.rename(store.path(tokens.path), folder / "tokens")
        for one in jobs:
            files = [linked(tokens, f"cache/tokens/{one.key}-train.parquet")]
            store.save_record(
                one.record_name, shard := first.model_copy(update={"key": one.key, "files": files})
            )
            build.text.add_shard(one, shard)
        store.link = lambda source, name: _link(folder / "tokens", store.path(name))  # type: ignore[method-assign]
        (folder / "tokens.txt").write_text(f"{build.publish()['tokens']['train']:,}")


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
