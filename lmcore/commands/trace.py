"""Which files and lines fed a training step."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lmcore.base.arrays import list_values
from lmcore.base.errors import InputError
from lmcore.dataset.dataset import Dataset
from lmcore.dataset.windows import read_group
from lmcore.retrieval.items import describe
from lmcore.runs.run import Run, all_runs, find_run
from lmcore.storage.opening import open_store
from lmcore.training.metrics import read_metrics
from lmcore.training.order import Order, PairOrder

EXCERPT_TOKENS = 48


@dataclass(frozen=True)
class TracedDocument:
    """The part of a document that is in one sequence of a step."""

    sequence: int
    source: str
    path: str
    line: int
    line_within: int  # the line of the document's text on which the part starts
    tokens: int
    text: str  # its first tokens


@dataclass(frozen=True)
class Trace:
    run: str
    dataset: str
    step: int
    loss: float | None
    documents: list[TracedDocument]


def trace(output: str, step: int, run_id: str | None = None) -> Trace:
    """Return the documents in a step of a run, by default the run that was started or resumed last."""
    run = _find_run(output, run_id)
    if not run.has_dataset:
        raise InputError(
            f"Run {run.record.id} read version {run.record.dataset}, which has since been removed."
        )
    dataset = Dataset.open(output, run.record.dataset)
    settings = run.train_settings
    order = PairOrder(dataset, settings) if dataset.manifest.pairs else Order(dataset, settings)
    if not 1 <= step <= order.steps:
        raise InputError(f"Run {run.record.id} has steps 1 to {order.steps:,}, so there is no step {step:,}.")
    stretch = (step - 1) * settings.batch_size, settings.batch_size
    documents = (
        _pairs(order, *stretch) if isinstance(order, PairOrder) else _sequences(dataset, order, *stretch)
    )
    loss = next((row.loss for row in read_metrics(run) if row.step == step), None)
    return Trace(run.record.id, dataset.id, step, loss, documents)


def _pairs(order: PairOrder, first: int, count: int) -> list[TracedDocument]:
    return [
        TracedDocument(
            sequence, source, stored.path, stored.line, 1, stored.tokens, describe(stored.pair.query)
        )
        for sequence, (source, stored) in enumerate(order.take(first, count))
    ]


def _sequences(dataset: Dataset, order: Order, first: int, count: int) -> list[TracedDocument]:
    vision, windows, chats = order.deal(first, count)
    samples = [("vision", order.samples, number) for number in vision]
    samples += [(name, order.chats[name], number) for name, numbers in chats.items() for number in numbers]
    documents = []
    for sequence, (source, reader, number) in enumerate(samples):
        (ids, is_answer), _, path, line = reader.sample(number, with_pixels=False)
        answer = dataset.tokenizer.decode(ids[is_answer][:EXCERPT_TOKENS])
        documents.append(TracedDocument(sequence, source, path, line, 1, len(ids), answer))
    for sequence, window in enumerate(windows, len(samples)):
        documents += _documents_in(dataset, order, window, sequence)
    return documents


def _find_run(output: str, run_id: str | None) -> Run:
    runs = [run for run in all_runs(open_store(output)) if run.store.exists(run.metrics_file)]
    if not runs:
        raise InputError(f"There is no run in {output}. Train with `lmcore run RECIPE`.")
    return find_run(runs, run_id) if run_id else max(runs, key=lambda run: run.record.started)


def _documents_in(dataset: Dataset, order: Order, window: int, sequence: int) -> Iterator[TracedDocument]:
    assert order.text
    decode = dataset.tokenizer.decode
    for file, group, start, end in order.text.pieces_of(window):
        table = read_group(dataset.store, file.path, group, ["input_ids", "source", "path", "line"])
        offsets, ids = list_values(table["input_ids"])
        first_row = int(np.searchsorted(offsets, start, "right")) - 1
        for row in range(first_row, int(np.searchsorted(offsets, end))):
            first, last = max(start, int(offsets[row])), min(end, int(offsets[row + 1]))
            yield TracedDocument(
                sequence=sequence,
                **table.drop_columns("input_ids").slice(row, 1).to_pylist()[0],
                line_within=decode(ids[offsets[row] : first]).count("\n") + 1,
                tokens=last - first,
                text=decode(ids[first:last][:EXCERPT_TOKENS], False),
            )
