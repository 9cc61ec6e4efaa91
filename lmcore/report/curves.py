"""Charts of training runs, from their metrics.jsonl, and of an output's history, from its journal."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.json

from lmcore.report import words
from lmcore.report.charts import Chart, Line, Point
from lmcore.report.journal import Entry
from lmcore.runs.records import measure_of
from lmcore.runs.run import Run
from lmcore.storage.opening import open_store

MAX_POINTS = 240
METRICS = ("step", "loss", "validation_loss", "lr", "grad_norm", "tokens_per_second")
PANELS = {
    "lr": ("Learning rate", ""),
    "grad_norm": ("Gradient norm", ""),
    "tokens_per_second": ("Speed", "tokens a second"),
}


class _Read(NamedTuple):
    """What has been read of a log, so that following a long run costs only its new lines."""

    size: int = 0
    last_line: bytes = b""
    rows: np.ndarray = np.zeros((0, len(METRICS)))


def run_charts(run: Run) -> list[Chart]:
    if not (curves := _curves(run))["loss"]:
        return []
    losses = [
        Line("training", curves["loss"]),
        Line("validation", curves["validation_loss"], "line and dots"),
    ]
    return [
        Chart("Loss", "nats per token", [line for line in losses if line.points], "step"),
        *(Chart(*PANELS[key], [Line("", curves[key])], "step") for key in PANELS if curves[key]),
    ]


def overlaid_charts(runs: Sequence[Run]) -> list[Chart]:
    """Return a chart of each metric, in which line n is run n's."""
    curves = [_curves(run) for run in runs]
    losses = {
        "loss": ("Training loss", "nats per token"),
        "validation_loss": ("Validation loss", "nats per token"),
    }
    charts = []
    for key, (title, unit) in (losses | PANELS).items():
        lines = [
            Line(
                run.record.name or run.record.id,
                of_run[key],
                "line and dots" if "valid" in key else "line",
            )
            for run, of_run in zip(runs, curves, strict=True)
        ]
        if any(line.points for line in lines):
            charts.append(Chart(title, unit, lines, "step"))
    return charts


def history_charts(entries: Sequence[Entry]) -> list[Chart]:
    """Return the dataset's size and the models' scores, run by run. `entries` are newest first."""
    entries = [entry for entry in reversed(entries) if entry.dataset or entry.model]
    if len(entries) < 2:
        return []
    is_one_day = words.date(entries[0].started) == words.date(entries[-1].started)

    def label(index: float) -> str:
        time = entries[round(index)].started
        return (
            f"{time.astimezone():%H:%M}" if is_one_day else f"{time.astimezone().day} {time.astimezone():%b}"
        )

    def chart(title: str, unit: str, lines: list[Line], y_range: tuple[float, float]) -> Chart:
        first, last = (function(x for line in lines for x, _ in line.points) for function in (min, max))
        ticks = sorted({label(x): x for x in ((first + last) // 2, first, last)}.values())
        return Chart(title, unit, [line for line in lines if line.points], "", label, ticks, y_range)

    charts = []
    if sizes := [(n, entry.dataset.documents) for n, entry in enumerate(entries) if entry.dataset]:
        lines = [Line("", sizes, "line and dots")]
        charts.append(chart("Data", "documents", lines, (0, max(size for _, size in sizes))))
    scores: dict[bool, list[Point]] = {True: [], False: []}
    models = [(n, entry.model) for n, entry in enumerate(entries) if entry.model]
    measure = measure_of(model for _, model in reversed(models))  # an output may have gone over to pairs
    for n, model in models:
        if model.measure == measure and model.score is not None and np.isfinite(model.score):
            scores[model.promoted].append((n, model.score))
    if values := [value for _, value in scores[True] + scores[False]]:
        # A wrecked model sits on the top edge, or it would flatten the line of the others.
        high = min(max(values), 1.5 * max(value for _, value in scores[True] or scores[False]))
        if measure.higher_is_better:
            high = max(values)
        refused = "not promoted" if high == max(values) else "not promoted (at the top if off the scale)"
        lines = [
            Line("promoted", scores[True], "line and dots"),
            Line(refused, scores[False], "warning dots"),
        ]
        charts.append(chart("Score", f"{measure.name}, {measure.better}", lines, (min(values), high)))
    return charts


def _curves(run: Run) -> dict[str, list[Point]]:
    rows = _read_metrics(run.store.root, run.metrics_file)
    return {key: _thinned(rows[:, 0], rows[:, column], key) for column, key in enumerate(METRICS)}


def _thinned(steps: np.ndarray, values: np.ndarray, key: str) -> list[Point]:
    """Return at most MAX_POINTS points, each for a stretch of steps. The gradient's keep its spikes."""
    known = np.isfinite(values)
    steps, values = steps[known], values[known]
    if len(values) > MAX_POINTS:
        bounds = np.linspace(0, len(values), MAX_POINTS + 1).astype(int)
        means = np.add.reduceat(values, bounds[:-1]) / np.diff(bounds)
        steps = steps[bounds[1:] - 1]
        values = np.maximum.reduceat(values, bounds[:-1]) if key == "grad_norm" else means
    return list(zip(steps.tolist(), values.tolist(), strict=True))


@functools.lru_cache(maxsize=16)
def _reads_of(root: str, name: str) -> list[_Read]:
    return [_Read()]


def _read_metrics(root: str, name: str) -> np.ndarray:
    """Return a row of METRICS for each step, with NaN for what it lacks."""
    reads = _reads_of(root, name)
    read = reads[0]
    try:
        with open_store(root).open(name) as file:
            file.seek(read.size - len(read.last_line))
            if file.read(len(read.last_line)) != read.last_line:  # a resumed run has rewritten its end
                read = _Read()
                file.seek(0)
            new = file.read()
    except FileNotFoundError:
        return _Read().rows
    if new := new[: new.rfind(b"\n") + 1]:
        schema = pa.schema([(key, pa.float64()) for key in METRICS])
        options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
        try:
            table = pyarrow.json.read_json(pa.py_buffer(new), parse_options=options)
        except pa.ArrowInvalid:
            return read.rows
        rows = np.concatenate([read.rows, np.column_stack([column.to_numpy() for column in table.columns])])
        read = reads[0] = _Read(read.size + len(new), new[new.rfind(b"\n", 0, -1) + 1 :], rows)
    return read.rows
