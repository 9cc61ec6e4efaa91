"""The quickest way we know to tokenize JSON Lines: gigatoken's own reader, on a thread for each core.

    python bare_script.py CORPUS TOKENIZER_JSON OUT

It writes each file's ids as flat uint16, with GPT-2's end-of-text after each document, and where each document ends.
Nothing is checked, split, compressed or recorded, and text that spells a special token becomes that token.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gigatoken
import numpy as np

corpus, tokenizer_json, out = map(Path, sys.argv[1:])
waiting = sorted(corpus.glob("*.jsonl"))
cores = len(os.sched_getaffinity(0))


def work(first: int) -> None:
    engine = gigatoken.Tokenizer.from_json(tokenizer_json.read_bytes())
    for path in waiting[first::cores]:
        rows = engine.encode_files(gigatoken.JsonlFileSource([path]), parallel=False).layout
        ends = np.asarray(rows.offsets.data)[1:]
        ids = np.asarray(rows.content.data).astype(np.uint16)
        np.insert(ids, ends, 50256).tofile(out / f"{path.stem}.ids")
        (ends + np.arange(1, len(ends) + 1)).tofile(out / f"{path.stem}.ends")


out.mkdir(parents=True, exist_ok=True)
with ThreadPoolExecutor(cores) as pool:
    list(pool.map(work, range(cores)))
