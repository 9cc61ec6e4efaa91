"""The whole `lmcore prepare` command against datatrove, on the same corpus and tokenizer."""

from collections import Counter
from pathlib import Path

import numpy as np
import xxhash

from lmcore import Dataset

from harness import Bench, header, row


def same_ids(bench: Bench) -> bool:
    """datatrove runs tokenizers, so its output is the reference. Only the order of documents may differ."""
    theirs: Counter[int] = Counter()
    for file in (bench.work / "datatrove-out/tokens").glob("*.ds"):
        ends = np.fromfile(f"{file}.index", np.uint64).astype(np.int64)
        theirs.update(
            xxhash.xxh3_64_intdigest(ids) for ids in np.split(np.fromfile(file, np.uint16), ends[:-1])
        )
    rows = Dataset.open(bench.work / "out").rows()
    return theirs == Counter(xxhash.xxh3_64_intdigest(document["input_ids"]) for document in rows)


def size_of(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern))


def main() -> None:
    bench = Bench(__doc__)
    recipe = {
        "sources": {"corpus": {"path": bench.corpus()}},
        "tokenizer": {"type": "pretrained", "path": bench.gpt2()},
    }
    with bench.server():
        pass
    peer = bench.datatrove(bench.corpus(), bench.gpt2() / "tokenizer.json")
    ours = bench.prepare_often(recipe)
    tokens = sum(ours.dataset["tokens"].values())
    header("Command", "Seconds", "Times datatrove's speed", "Peak MB", "Bytes a token")
    for name, run, size in (
        ("datatrove", peer, size_of(bench.work / "datatrove-out", "tokens/*.ds")),
        ("lmcore prepare, starting its own server", ours, size_of(bench.work / "out/dataset", "tokens/*/*")),
    ):
        row(
            name,
            f"{run.seconds:.1f}",
            f"{peer.seconds / run.seconds:.1f}",
            run.peak_bytes // 10**6,
            f"{size / tokens:.2f}",
        )
    same = same_ids(bench)
    print(f"\n{tokens:,} tokens; every document has datatrove's ids: {same}")
    raise SystemExit(not same)


if __name__ == "__main__":
    main()
