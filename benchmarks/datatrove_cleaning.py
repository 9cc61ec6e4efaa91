"""The peer's side of benchmarks/cleaning.py, run in datatrove's environment: JOB INPUT OUTPUT."""

import json
import os
import sys

from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import dedup, filters
from datatrove.pipeline.readers import JsonlReader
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


def run(job: str, source: str, out: str) -> None:
    cores = len(os.sched_getaffinity(0))
    reader, writer = JsonlReader(source), JsonlWriter(f"{out}/kept", compression=None)
    stages = [([reader, *rules().values(), writer], cores)]
    if job == "near":
        stages = [
            ([reader, dedup.MinhashDedupSignature(f"{out}/signatures")], cores),
            (
                [dedup.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")],
                dedup.MinhashConfig().num_buckets,
            ),
            ([dedup.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")], 1),
            ([reader, dedup.MinhashDedupFilter(f"{out}/remove"), writer], cores),
        ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks, min(tasks, cores), logging_dir=f"{out}/logs/{number}").run()


if __name__ == "__main__":
    judge(*sys.argv[2:]) if sys.argv[1] == "judge" else run(*sys.argv[1:])
