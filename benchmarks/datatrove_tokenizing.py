"""datatrove's way to tokenize JSON Lines, on every core. It runs in an environment of its own.

python datatrove_tokenizing.py CORPUS TOKENIZER_JSON OUT
"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    corpus, tokenizer_json, out = sys.argv[1:]
    # Larger batches and no shuffling make it faster than its defaults do.
    options = {"eos_token": "<|endoftext|>", "batch_size": 1000, "shuffle_documents": False}
    pipeline = [JsonlReader(corpus), DocumentTokenizer(f"{out}/tokens", tokenizer_json, **options)]
    LocalPipelineExecutor(pipeline, tasks=len(os.sched_getaffinity(0)), logging_dir=f"{out}/logs").run()
