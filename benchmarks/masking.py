"""Masking: how many planted values are found, how much else is masked in the corpus, and how fast."""

import json
import random
import time
from collections import Counter

import pyarrow as pa

from lmcore.masking.masker import masker_for
from lmcore.masking.settings import PERSONAL_KINDS, SECRET_KINDS

from harness import Bench, header, row
from planted import planted

ROUNDS = 10


def recall(texts: list[str]) -> None:
    """Plant each case between two lines of a real document. It is found if no eight of its characters in a row stay."""
    randomly, masker, counts = random.Random(0), masker_for(SECRET_KINDS + PERSONAL_KINDS), Counter()
    for _ in range(ROUNDS):
        for kind, value, case in planted(randomly):
            lines = randomly.choice(texts)[:4000].split("\n")
            before, after = "\n".join(lines[: len(lines) // 2]), "\n".join(lines[len(lines) // 2 :])
            masked = masker.mask_text(f"{before}\n{case}\n{after}")[0].split("\n")
            left = "\n".join(masked[before.count("\n") + 1 :][: case.count("\n") + 1])
            pieces = {value[start : start + 8] for start in range(max(1, len(value) - 7))}
            around = case.replace(value, "\0")
            counts[kind, not any(piece in left and piece not in around for piece in pieces)] += 1
    header("Kind", "Planted", "Found")
    for kind in SECRET_KINDS + PERSONAL_KINDS:
        total = counts[kind, True] + counts[kind, False]
        row(kind, total, f"{counts[kind, True] / total:.1%}")


def in_the_corpus(bench: Bench, texts: list[str]) -> None:
    """Count every mask, and write the line of each to a file, so that they can be labelled true or false."""
    array = pa.array(texts, pa.large_string())
    megabytes = array.nbytes / 1e6
    header("Kinds", "MB a second on one core", f"Masks in {megabytes:.0f} MB")
    with open(bench.work / "masked-lines.jsonl", "w") as file:
        for label, kinds in (("secrets", SECRET_KINDS), ("pii", PERSONAL_KINDS)):
            masker, started = masker_for(kinds), time.process_time()
            results = {row: masker.mask_text(texts[row]) for row in masker.suspects(array).tolist()}
            seconds = time.process_time() - started
            counts = Counter(mask.kind for _, masks in results.values() for mask in masks)
            row(
                label,
                f"{megabytes / seconds:.0f}",
                ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common()),
            )
            for number, (masked, masks) in results.items():
                lines = list(zip(texts[number].split("\n"), masked.split("\n"), strict=True))
                file.writelines(
                    json.dumps([kind, *lines[line]], ensure_ascii=False) + "\n" for kind, line in masks
                )


if __name__ == "__main__":
    bench = Bench(__doc__)
    files = sorted(bench.corpus().glob("*.jsonl"))
    documents = [json.loads(line)["text"] for file in files for line in file.read_bytes().splitlines()]
    recall(documents)
    in_the_corpus(bench, documents)
