"""Which files and lines fed a training step."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lmcore.base.arrays import list_values
from lmcore.base.errors import InputError, unknown
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.windows import read_group
from lmcore.runs.run import all_runs
from lmcore.runs.settings import TrainSettings
from lmcore.storage.store import open_store
from lmcore.training.metrics import read_metrics
from lmcore.training.order import Order

EXCERPT_TOKENS = 48


def trace(output: str, step: int, run_id: str | None = None) -> dict[str, Any]:
    """By default, of the run that was started or resumed last."""
    runs = {
        run.record.id: run
        for run in all_runs(open_store(output))
        if run.store.exists(f"{run.folder}/metrics.jsonl")
    }
    if not runs:
        raise InputError(f"There is no run in {output}. Train with `lmcore run RECIPE`.")
    if run_id and run_id not in runs:
        raise InputError(unknown("run", run_id, runs))
    run = runs[run_id] if run_id else max(runs.values(), key=lambda one: one.record.started)
    if not run.store.exists(f"versions/{run.record.dataset}/manifest.json"):
        raise InputError(
            f"Run {run.record.id} read version {run.record.dataset}, which has since been removed."
        )
    dataset, settings = (
        Dataset.open(output, run.record.dataset),
        TrainSettings(**run.record.settings.get("train", {})),
    )
    order = Order(dataset, settings)
    if not 1 <= step <= order.steps:
        raise InputError(f"Run {run.record.id} has steps 1 to {order.steps:,}, so there is no step {step:,}.")

    samples, windows = order.deal((step - 1) * settings.batch_size, settings.batch_size)
    documents = []
    for place, number in enumerate(samples):
        row = order.samples.row(number)
        answer = dataset.tokenizer.decode(np.compress(row["is_answer"], row["input_ids"])[:EXCERPT_TOKENS])
        origin = {"source": "vision", "path": row["path"], "line": row["line"], "line_within": 1}
        documents.append({"sequence": place, **origin, "tokens": len(row["input_ids"]), "text": answer})
    for place, number in enumerate(windows, len(samples)):
        documents += [{"sequence": place, **found} for found in _documents_in(dataset, order, number)]
    loss = next((row["loss"] for row in read_metrics(run) if row["step"] == step), None)
    return {"run": run.record.id, "dataset": dataset.id, "step": step, "loss": loss, "documents": documents}


def _documents_in(dataset: Dataset, order: Order, window: int) -> Iterator[dict[str, Any]]:
    assert order.text
    decode = dataset.tokenizer.decode
    for file, group, start, end in order.text.pieces_of(window):
        table = read_group(dataset.store, file.path, group, ["input_ids", "source", "path", "line"])
        offsets, ids = list_values(table["input_ids"])
        for row in range(
            int(np.searchsorted(offsets, start, "right")) - 1, int(np.searchsorted(offsets, end))
        ):
            first, last = max(start, int(offsets[row])), min(end, int(offsets[row + 1]))
            yield table.drop_columns("input_ids").slice(row, 1).to_pylist()[0] | {
                "line_within": decode(ids[offsets[row] : first]).count("\n") + 1,
                "tokens": last - first,
                "text": decode(ids[first:last][:EXCERPT_TOKENS], False),
            }
