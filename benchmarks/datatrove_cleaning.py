"""The peer's side of cleaning.py and documents.py, run in datatrove's environment: JOB INPUT OUTPUT [TOKENIZER]."""

import json
import os
import sys

from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter


def rules() -> dict:
    return {
        "gopher_repetition": filters.GopherRepetitionFilter(),
        "gopher_quality": filters.GopherQualityFilter(),
        "c4": filters.C4QualityFilter(),
    }


def judge(source: str, out: str) -> None:
    """For each rule and text: the text that it leaves, or null."""
    with open(source) as file:
        texts = json.load(file)
    found = {}
    for name, rule in rules().items():
        documents = [Document(text, "") for text in texts]
        found[name] = [one.text if rule.filter(one) is True else None for one in documents]
    with open(out, "w") as file:
        json.dump(found, file)


def extract(source: str, out: str) -> None:
    with open(source) as file:
        texts = [Trafilatura(deduplicate=False).extract(page) or "" for page in json.load(file)]
    with open(out, "w") as file:
        json.dump(texts, file)


def run(job: str, source: str, out: str, tokenizer: str = "") -> None:
    cores = len(os.sched_getaffinity(0))
    reader, last = JsonlReader(source), JsonlWriter(f"{out}/kept", compression=None)
    first = [reader]
    if job == "crawl":
        # Its `deduplicate` drops paragraphs that an earlier page had, which is no step of lmcore's.
        first = [WarcReader(source), Trafilatura(deduplicate=False), *list(rules().values())[:2], last]
        reader = JsonlReader(f"{out}/kept")
        last = DocumentTokenizer(
            f"{out}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
        )
    stages = [([reader, *rules().values(), last], cores)]
    if job in ("near", "crawl"):
        stages = [
            ([*first, dedup.MinhashDedupSignature(f"{out}/signatures")], cores),
            (
                [dedup.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")],
                dedup.MinhashConfig().num_buckets,
            ),
            ([dedup.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")], 1),
            ([reader, dedup.MinhashDedupFilter(f"{out}/remove"), last], cores),
        ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks, min(tasks, cores), logging_dir=f"{out}/logs/{number}").run()


if __name__ == "__main__":
    jobs = {"judge": judge, "extract": extract}
    jobs[sys.argv[1]](*sys.argv[2:]) if sys.argv[1] in jobs else run(*sys.argv[1:])
