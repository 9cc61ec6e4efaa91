"""Cleaning against datatrove's: agreement and speed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmcore import Dataset
from lmcore.cleaning import c4, gopher
from lmcore.cleaning.english import may_be_english

from harness import Bench, header, measure, median, row

CASES = ("agreement", "exact", "speed")
PEER = Path(__file__).with_name("datatrove_cleaning.py")
PEER_NEEDS = ("spacy", "nltk", "xxhash<4")
SPEED_FILES = 4


def agreement(bench: Bench) -> None:
    web = {"path": bench.shared / "data/web", "separator": "<|endoftext|>"}
    bench.prepare({"sources": {"web": web}, "tokenizer": {"type": "char"}})
    texts = list(Dataset.open(bench.work / "out").documents())
    (bench.work / "texts.json").write_text(json.dumps(texts))
    measure(
        [bench.peer_python(*PEER_NEEDS), PEER, "judge", bench.work / "texts.json", bench.work / "judged.json"]
    )
    theirs = json.loads((bench.work / "judged.json").read_text())
    text = pa.array(texts, pa.large_string())
    c4_reasons, cleaned = c4.clean(text)
    ours = {
        "gopher_repetition": gopher.judge(text, quality=False),
        "gopher_quality": gopher.judge(text, repetition=False),
        "c4": c4_reasons,
    }
    header(f"Rules, on {len(texts)} web documents", "datatrove drops", "lmcore drops", "Same verdict")
    for name, reasons in ours.items():
        dropped, peer_dropped = (
            (reasons != "") & may_be_english(text),
            np.equal(np.array(theirs[name], object), None),
        )
        row(f"`{name}`", peer_dropped.sum(), dropped.sum(), f"{(dropped == peer_dropped).mean():.1%}")
    both = [
        (mine, other)
        for mine, other, why in zip(cleaned.to_pylist(), theirs["c4"], c4_reasons, strict=True)
        if other and not why
    ]
    print(
        f"\nC4 leaves the same text in {sum(mine == other for mine, other in both)} of the {len(both)} that both keep."
    )


def recipe(bench: Bench, folder: Path, **clean: object) -> dict:
    return {
        "sources": {"corpus": {"path": folder}},
        "tokenizer": {"type": "pretrained", "path": bench.gpt2()},
        "clean": clean,
    }


def exact(bench: Bench, running: dict[str, str]) -> None:
    pairs = [
        [bench.prepare(recipe(bench, bench.corpus(), dedup=dedup), running) for dedup in ("none", "exact")]
        for _ in range(bench.arguments.repeat)
    ]
    without, with_it = (median(runs).seconds for runs in zip(*pairs, strict=True))
    print(f"\nExact deduplication: {with_it:.1f} s against {without:.1f} s, {with_it / without - 1:+.0%}.")


def speed(bench: Bench, running: dict[str, str]) -> None:
    if not (folder := bench.work / "quarter").exists():
        with bench.making("quarter") as draft:
            for file in sorted(bench.corpus().iterdir())[:SPEED_FILES]:
                shutil.copy(file, draft)
    header("Job", "datatrove, seconds", "lmcore, seconds", "Times as fast", "datatrove keeps", "lmcore keeps")
    for job, clean in (("near", {"dedup": "near"}), ("filters", {"filters": ["gopher", "c4"]})):
        shutil.rmtree(out := bench.work / "datatrove-out", ignore_errors=True)
        peer = measure([bench.peer_python(*PEER_NEEDS), PEER, job, folder, out])
        kept = sum(file.read_bytes().count(b"\n") for file in (out / "kept").iterdir())
        ours = bench.prepare(recipe(bench, folder, **clean), running)
        row(
            job,
            f"{peer.seconds:.0f}",
            f"{ours.seconds:.1f}",
            f"{peer.seconds / ours.seconds:.1f}",
            kept,
            ours.dataset["documents"]["kept"],
        )


def main() -> None:
    bench = Bench(__doc__, CASES)
    for case in bench.arguments.only:
        if case in ("exact", "speed"):
            with bench.server() as running:
                (exact if case == "exact" else speed)(bench, running)
        else:
            agreement(bench)


if __name__ == "__main__":
    main()
