"""The whole `lmcore prepare` command against datatrove and against a bare script, in one run."""

import json
import shutil
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
import tokenizers
import xxhash

from lmcore import Dataset
from lmcore.tokenizer.bpe import train_bpe
from lmcore.tokenizer.settings import RESERVED_TOKENS

from harness import LMCORE, Bench, Measured, header, measure, median, row, warm

CASES = ("corpus", "large", "shapes", "tokenizers", "bpe", "help")
COPIES, TINY_FILES, BPE_SAMPLE_FILES = 10, 100_000, 4


def recipe(bench: Bench, folder: Path, **tokenizer: Any) -> dict[str, Any]:
    return {
        "sources": {"corpus": {"path": folder}},
        "tokenizer": tokenizer or {"type": "pretrained", "path": bench.gpt2()},
    }


def texts_of(file: Path) -> pa.LargeStringArray:
    return pyarrow.json.read_json(file)["text"].combine_chunks().cast(pa.large_string())


def beside_the_script(bench: Bench, folder: Path, running: dict[str, str]) -> tuple[Measured, Measured]:
    """Return the script's run and lmcore's. They take turns, so that a slow spell of the machine meets both."""
    pairs = [
        (bench.bare_script(folder), bench.prepare(recipe(bench, warm(folder)), running))
        for _ in range(bench.arguments.repeat)
    ]
    script, ours = map(median, zip(*pairs, strict=True))
    return script, ours


def bytes_a_token(bench: Bench, run: Measured) -> str:
    """Of the whole output. A file with several names counts once."""
    statuses = (file.lstat() for file in (bench.work / "out").rglob("*"))
    size = sum({status.st_ino: status.st_size for status in statuses}.values())
    return f"{size / sum(run.dataset['tokens'].values()):.2f} bytes a token"


def same_ids(bench: Bench) -> bool:
    """datatrove runs tokenizers, so its output is the reference. Only the order of documents may differ.

    The exception is a document that spells end-of-text, which datatrove takes for the token and lmcore for text.
    """
    dataset, theirs, spelling_it = Dataset.open(bench.work / "out"), Counter[int](), 0
    for file in (bench.work / "datatrove-out/tokens").glob("*.ds"):
        ends = np.fromfile(f"{file}.index", np.uint64).astype(np.int64)
        for ids in np.split(np.fromfile(file, np.uint16), ends[:-1]):
            if dataset.tokenizer.end_of_text in ids[:-1]:
                spelling_it += 1
            else:
                theirs[xxhash.xxh3_64_intdigest(ids)] += 1
    ours = Counter(xxhash.xxh3_64_intdigest(one["input_ids"]) for one in dataset.rows())
    return theirs <= ours and ours.total() == theirs.total() + spelling_it


def ten_copies(bench: Bench) -> Path:
    if not (bench.work / "large").exists():
        with bench.making("large") as folder:
            for file in bench.corpus().iterdir():
                for copy in range(COPIES):
                    marked = file.read_bytes().replace(b'", "text": "', b'", "text": "Copy %d. ' % copy)
                    (folder / f"{copy}-{file.name}").write_bytes(marked)
    return bench.work / "large"


def one_file(bench: Bench) -> Path:
    if not (bench.work / "one").exists():
        with bench.making("one") as folder, (folder / "all.jsonl").open("wb") as joined:
            joined.writelines(file.read_bytes() for file in sorted(bench.corpus().iterdir()))
    return bench.work / "one"


def tiny_files(bench: Bench, suffix: str) -> Path:
    """The same text, cut into equal pieces, each a file of one document."""
    if not (bench.work / f"tiny-{suffix}").exists():
        text = "".join(
            text for file in sorted(bench.corpus().iterdir()) for text in texts_of(file).to_pylist()
        )
        with bench.making(f"tiny-{suffix}") as folder:
            for number in range(TINY_FILES):
                piece = text[len(text) * number // TINY_FILES : len(text) * (number + 1) // TINY_FILES]
                content = piece if suffix == "txt" else json.dumps({"text": piece}, ensure_ascii=False) + "\n"
                (folder / f"{number // 1000:03}").mkdir(exist_ok=True)
                (folder / f"{number // 1000:03}/{number:06}.{suffix}").write_text(content, encoding="utf-8")
    return bench.work / f"tiny-{suffix}"


def tokenizing(bench: Bench, cases: list[str]) -> None:
    corpus = bench.corpus()
    copies = ten_copies(bench) if "large" in cases else None
    shapes = {}
    if "shapes" in cases:
        shapes["As one file"] = one_file(bench)
        shapes |= {f"As 100,000 .{suffix} files": tiny_files(bench, suffix) for suffix in ("jsonl", "txt")}
    peer = bench.datatrove(corpus, bench.gpt2() / "tokenizer.json")
    header("Command", "Seconds", "Times datatrove's rate", "Peak MB", "Compared with")

    def show(name: str, run: Measured, note: str = "", size: int = 1) -> None:
        rate = f"{size * peer.seconds / run.seconds:.1f}" if size else ""
        row(name, f"{run.seconds:.1f}", rate, run.peak_bytes // 10**6 or "", note)

    show("datatrove", peer, "2.00 bytes a token")
    with bench.server() as running:
        script, small = beside_the_script(bench, corpus, running)
        tokens = sum(small.dataset["tokens"].values())
        show("The bare script", script, "2.00 bytes a token")
        ratios = f"{small.seconds / script.seconds:.2f}× the script's time, {bytes_a_token(bench, small)}"
        show("lmcore", small, ratios)
        same = same_ids(bench)
        if copies:
            script, large = beside_the_script(bench, copies, running)
            show("Ten times: the bare script", script, size=COPIES)
            ratios = f"{large.seconds / script.seconds:.2f}× the script's time, {bytes_a_token(bench, large)}"
            show("Ten times: full build", large, ratios, COPIES)
            for name in ("nothing changed", "one new file"):
                if name == "one new file":
                    shutil.copy(corpus / "part-000.jsonl", copies / "new.jsonl")
                again = bench.prepare(recipe(bench, copies), running, fresh=False)
                (copies / "new.jsonl").unlink(missing_ok=True)
                show(
                    f"Ten times: {name}", again, f"{again.seconds / script.seconds:.2f}× the script's time", 0
                )
        for name, folder in shapes.items():
            run = bench.prepare_often(recipe(bench, folder), running)
            show(name, run, f"{run.seconds / small.seconds:.2f}× the time for 16 files")
        if "tokenizers" in cases:
            others = {
                "SmolLM2's tokenizer": {"type": "pretrained", "path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
                "Characters, built too": {"type": "char"},
            }
            if bench.shared:
                others["Qwen's tokenizer"] = {
                    "type": "pretrained",
                    "path": bench.shared / "tokenizers/qwen3-vl",
                }
            for name, tokenizer in others.items():
                run = bench.prepare_often(recipe(bench, corpus, **tokenizer), running)
                show(name, run, f"{run.seconds / small.seconds:.2f}× the time for GPT-2's", 0)
    show("lmcore, starting its own server", bench.prepare_often(recipe(bench, corpus)))
    size = sum(file.stat().st_size for file in corpus.iterdir())
    print(f"\n{size / 1e6:.0f} MB, {small.dataset['documents']['kept']:,} documents")
    print(f"{tokens:,} tokens; the ids are datatrove's: {same}")
    if not same:
        raise SystemExit(1)


def building_a_bpe(bench: Bench) -> None:
    files = sorted(bench.corpus().iterdir())
    sample = [text for file in files[:BPE_SAMPLE_FILES] for text in texts_of(file).to_pylist()]
    unseen = texts_of(files[-1]).to_pylist()[:500]
    started = time.perf_counter()
    ours = train_bpe(map(str.encode, sample), 32768).backend
    middle = time.perf_counter()
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {"initial_alphabet": alphabet, "special_tokens": list(RESERVED_TOKENS), "show_progress": False}
    theirs.train_from_iterator(sample, tokenizers.trainers.BpeTrainer(vocab_size=32768, **options))
    ended = time.perf_counter()
    header("Building a 32k BPE", "Seconds", "Times tokenizers' speed", "Bytes a token, on unseen text")
    for name, backend, seconds in (
        ("tokenizers", theirs, ended - middle),
        ("lmcore", ours, middle - started),
    ):
        tokens = sum(len(found.ids) for found in backend.encode_batch_fast(unseen))
        row(
            name,
            f"{seconds:.1f}",
            f"{(ended - middle) / seconds:.1f}",
            f"{len(''.join(unseen).encode()) / tokens:.4f}",
        )


def answering_help() -> None:
    commands = {
        "import prefect.flows": [sys.executable, "-c", "import prefect.flows"],
        "lmcore --help": [LMCORE, "--help"],
    }
    seconds = [median([measure(command) for _ in range(5)]).seconds for command in commands.values()]
    header("Command", "Seconds", "Share")
    for name, taken in zip(commands, seconds, strict=True):
        row(f"`{name}`", f"{taken:.2f}", f"{taken / seconds[0]:.2f}")


def main() -> None:
    bench = Bench(__doc__, CASES, needs_shared=False)
    cases = bench.arguments.only
    if set(cases) - {"bpe", "help"}:
        tokenizing(bench, cases)
    if "bpe" in cases:
        building_a_bpe(bench)
    if "help" in cases:
        answering_help()


if __name__ == "__main__":
    main()
