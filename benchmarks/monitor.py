"""The monitor on an output with 365 real nights and a million documents, and a training with a page open."""

import html
import json
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from unittest import mock

import httpx
from playwright.sync_api import sync_playwright

import lmcore
from lmcore.report.overview import Overview
from lmcore.runs.run import all_runs
from lmcore.storage.store import Store

from harness import LMCORE, Bench, header, row

NIGHTS, DOCUMENTS, FILES = 365, 1_000_000, 20
ROUNDS, WINDOW_SECONDS = 8, 15
RECIPE = {
    "output": "out",
    "sources": {"docs": {"path": "data"}},
    "clean": {"dedup": "exact", "min_chars": 20},
    "split": {"validation": 0.02},
    "model": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1},
    "tokenizer": {"vocab_size": 512, "keep": True},
    "optimizer": {"lr": 0.003},
    "train": {"steps": 10, "seq_length": 32, "batch_size": 4, "eval_tokens": 2048, "init_from": "latest"},
    "keep_runs": 2,
}
LONG = [
    "model.hidden_size=256",
    "model.num_hidden_layers=4",
    "model.num_attention_heads=4",
    "train.init_from=null",
]
LONG += [
    "train.seq_length=128",
    "train.steps=1000000",
    "train.eval_every=1000000",
    "train.checkpoint_every=1000000",
]


def paragraphs(bench: Bench) -> Iterator[str]:
    for file in sorted(bench.corpus().glob("*.jsonl")):
        for line in file.open():
            yield from filter(str.strip, json.loads(line)["text"].split("\n\n"))


def make_history(bench: Bench) -> Path:
    """Run every night for real. The early ones add a little text, and the last few the bulk of it."""
    folder = bench.work / "year"
    if (folder / "done").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "data").mkdir(parents=True)
    (folder / "year.yaml").write_text(json.dumps(RECIPE))
    # The corpus comes round a second time if it runs out, which gives duplicates.
    texts = (text for _ in range(2) for text in paragraphs(bench))
    sizes = [2000] + [10] * (NIGHTS - FILES - 1) + [DOCUMENTS // FILES] * FILES
    with mock.patch("lmcore.training.metrics.plot", return_value=b""):  # which no page reads
        for night, size in enumerate(sizes):
            lines = (json.dumps({"text": text}) + "\n" for text in islice(texts, size))
            (folder / f"data/{night:03}.jsonl").write_text("".join(lines))
            lmcore.run(folder / "year.yaml")
    (folder / "done").touch()
    return folder


@contextmanager
def served(bench: Bench, recipe: Path) -> Iterator[httpx.Client]:
    with subprocess.Popen(
        [LMCORE, "serve", recipe, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().split()[-1].removesuffix("/lmcore")
            password = tuple((bench.work / "home/auth").read_text().strip().split(":"))
            yield httpx.Client(base_url=url, auth=password, trust_env=False, timeout=60)
        finally:
            process.terminate()


def timed(client: httpx.Client, path: str) -> tuple[float, str]:
    started = time.perf_counter()
    page = client.get(path).raise_for_status().text
    return 1000 * (time.perf_counter() - started), page


def time_pages(client: httpx.Client, store: Store) -> None:
    first, home = timed(client, "/lmcore")
    base = re.search(r"/lmcore/recipes/year-\w+", home)[0]
    output, runs = Overview(store), [run.record.id for run in all_runs(store)]
    version = output.version
    print(f"{len(output.entry_files)} nights, {len(runs)} runs, {version.read:,} read, {version.kept:,} kept")
    pages = {
        "Home": "/lmcore",
        "A recipe": base,
        "History, the last page": f"{base}/history?page=13",
        "Models": f"{base}/models",
        "A model": f"{base}/models/{runs[-1]}",
        "Eight runs compared": f"{base}/compare?" + "&".join(f"run={id}" for id in runs[-8:]),
        "A run": f"/lmcore/runs/{output.entries[-1].id}",
        "Kept documents, at the end": f"{base}/data?start={version.kept - 20}",
        "Duplicates, with their copies": f"{base}/data?reason=duplicate&start=50000",
        "A document": f"{base}/data/{version.id}/1/0",
        "A search for a common word": f"{base}/data?q=function",
        "A search that finds nothing": f"{base}/data?show=all&q=zzzqqq",
        "Confirming a rollback": f"{base}/do/roll-back",
    }
    header("Page", "First, ms", "Median, ms", "Slowest of 10, ms")
    for name, path in pages.items():
        times = [timed(client, path)[0] for _ in range(11)]
        times[0] = first if name == "Home" else times[0]
        row(name, f"{times[0]:.0f}", f"{statistics.median(times[1:]):.0f}", f"{max(times[1:]):.0f}")
    total, page = timed(client, pages["A search that finds nothing"])
    while more := re.search(r'data-more="([^"]+)"', page):
        took, page = timed(client, f"{base}/data{html.unescape(more[1])}")
        total += took
    print(f"\nThat search takes {total / 1000:.1f} s to reach the end.")


def time_training(client: httpx.Client, store: Store) -> None:
    """Count one training's steps in alternating windows. The browser shares its cores."""
    deployment = client.get("/api/deployments/name/train/year").json()["id"]
    body = {"parameters": {"overrides": LONG}}
    run = client.post(f"/api/deployments/{deployment}/create_flow_run", json=body).json()["id"]
    while not ((running := Overview(store, 1).running) and running[0].runs):
        time.sleep(1)
    log = Path(store.path(f"runs/{running[0].runs[0]}/metrics.jsonl"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        signed_in = client.get("/lmcore").request.headers["authorization"]
        page = browser.new_page(extra_http_headers={"Authorization": signed_in})
        addresses = {
            "No page": "about:blank",
            "The run's page": f"{client.base_url}/lmcore/runs/{run}",
            "Home": f"{client.base_url}/lmcore",
        }
        steps: dict[str, list[int]] = {name: [] for name in addresses}
        for _ in range(ROUNDS):
            for name, address in addresses.items():
                page.goto(address)
                page.wait_for_timeout(2000)
                before = log.read_bytes().count(b"\n")
                page.wait_for_timeout(1000 * WINDOW_SECONDS)
                steps[name].append(log.read_bytes().count(b"\n") - before)
    header("Open", "Speed, over that with no page", "Standard error")
    for name in list(addresses)[1:]:
        ratios = [opened / closed for opened, closed in zip(steps[name], steps["No page"], strict=True)]
        row(name, f"{statistics.mean(ratios):.3f}", f"{statistics.stdev(ratios) / ROUNDS**0.5:.3f}")


def main() -> None:
    bench = Bench(__doc__, ["pages", "training"])
    folder = make_history(bench)
    with served(bench, folder / "year.yaml") as client:
        if "pages" in bench.arguments.only:
            time_pages(client, Store(folder / "out"))
        if "training" in bench.arguments.only:
            time_training(client, Store(folder / "out"))


if __name__ == "__main__":
    main()
