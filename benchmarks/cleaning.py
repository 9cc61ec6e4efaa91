"""Cleaning against datatrove's: agreement, speed, and the memory of the merge."""

import io
import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmcore import Dataset
from lmcore.cleaning import c4, gopher
from lmcore.cleaning.english import may_be_english
from lmcore.cleaning.merging import Candidate, Verdicts
from lmcore.cleaning.minhash import HASHES
from lmcore.cleaning.settings import CleanSettings
from lmcore.documents.parts import Part
from lmcore.documents.splits import SplitRule
from lmcore.storage.store import Store, StoredFile

from harness import Bench, header, measure, median, row

CASES = ("agreement", "exact", "speed", "merge")
PEER = Path(__file__).with_name("datatrove_cleaning.py")
PEER_NEEDS = ("spacy", "nltk", "xxhash<4")
SPEED_FILES, MERGE_PARTS, MERGE_ROWS = 4, 100, 50_000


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


def merge(bench: Bench) -> None:
    """Random signatures, of which a tenth are exact copies and a fifth near ones."""
    store, random = Store(bench.work / "merge"), np.random.default_rng(0)
    for number in range(MERGE_PARTS):
        signatures = random.integers(256, size=(MERGE_ROWS, HASHES), dtype=np.uint8)
        hashes = random.integers(2**63, size=MERGE_ROWS).astype(np.uint64)
        near, tenth = slice(MERGE_ROWS * 7 // 10, None), MERGE_ROWS // 10
        # They are so alike that no text, which these lack, is needed.
        signatures[near, 4:] = signatures[: 3 * tenth, 4:]
        hashes[-tenth:] = hashes[:tenth]
        store.write(f"{number}.pack", signatures.tobytes())
        pq.write_table(pa.table({"text_hash": hashes}), table := io.BytesIO())
        store.write(f"{number}.parquet", table.getvalue())
    print("\n" + measure([sys.executable, __file__, "--merge-alone", store.root]).stdout.strip())
    shutil.rmtree(store.root)


def merge_alone(root: str) -> None:
    """In a process of its own, so that the growth of its peak memory is the merge's."""

    def peak() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    def file(name: str) -> StoredFile:
        return StoredFile(path=name, bytes=0, checksum="")

    parts = [
        Part(file=file(f"{n}.parquet"), content="", row_groups=[MERGE_ROWS], empty=0, text_bytes=0)
        for n in range(MERGE_PARTS)
    ]
    candidates = [
        Candidate("", part, None, file(f"{n}.pack"), SplitRule(fixed_split="train"))
        for n, part in enumerate(parts)
    ]
    Verdicts(Store(root), candidates[:1], CleanSettings(dedup="exact"))  # so that its libraries are loaded
    before, started = peak(), time.perf_counter()
    verdicts = Verdicts(Store(root), candidates, CleanSettings(dedup="near"))
    count, seconds = MERGE_PARTS * MERGE_ROWS, time.perf_counter() - started
    each, dropped = (peak() - before) / count, np.mean(verdicts.reasons > 0)
    print(f"Merging {count:,} documents: {each:.0f} bytes each, {seconds:.0f} s, {dropped:.1%} dropped.")


def main() -> None:
    bench = Bench(__doc__, CASES)
    for case in bench.arguments.only:
        if case in ("exact", "speed"):
            with bench.server() as running:
                (exact if case == "exact" else speed)(bench, running)
        else:
            (agreement if case == "agreement" else merge)(bench)


if __name__ == "__main__":
    merge_alone(sys.argv[2]) if "--merge-alone" in sys.argv else main()
