"""A run's metrics.jsonl, and what is drawn from it."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from pydantic import ValidationError

from lmcore.base.errors import InputError, needs_extra
from lmcore.runs.events import StepMetrics, json_line
from lmcore.runs.run import Run
from lmcore.storage.store import explaining_full_disk

MAX_POINTS = 1000
PANELS = {
    "loss": "Loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}


def read_metrics(run: Run) -> Iterator[StepMetrics]:
    """Yield each step's metrics. A line that does not parse, such as one cut by a kill, is left out."""
    try:
        file = run.store.open(run.metrics_file)
    except FileNotFoundError:
        return
    with file:
        for line in file:
            with suppress(ValidationError):
                yield StepMetrics.model_validate_json(line)


class MetricsLog:
    def __init__(self, run: Run, after_step: int, tensorboard: bool) -> None:
        """Open the log and drop the lines after `after_step`, since those steps will be taken again."""
        self.run = run
        with run.store.create(run.metrics_file, scratch=run.scratch) as file:
            file.writelines(json_line(row) for row in read_metrics(run) if row.step <= after_step)
        self._board = _tensorboard(run.path("tensorboard"), after_step + 1) if tensorboard else None
        self._file = open(run.store.fetch(run.metrics_file), "ab", buffering=0)  # noqa: SIM115

    def add(self, metrics: StepMetrics) -> None:
        with explaining_full_disk(self.run.store.root):
            self._file.write(json_line(metrics))
        if self._board:
            scalars = metrics.model_dump(exclude={"step", "validation"})
            for source, score in (metrics.validation or {}).items():
                scalars |= {f"validation/{source}/{key}": value for key, value in score}
            for name, value in scalars.items():
                if value is not None:
                    self._board.add_scalar(name, value, metrics.step)

    def sync(self) -> None:
        with explaining_full_disk(self.run.store.root):
            os.fsync(self._file.fileno())
        self.run.store.put_back(self._file.name, self.run.metrics_file)

    def save_plot(self) -> None:
        self.sync()
        if rows := list(read_metrics(self.run)):
            self.run.store.write(self.run.plot_file, plot(rows), scratch=self.run.scratch)

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()


def _tensorboard(folder: str, first_step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError(needs_extra("train.tensorboard", "tensorboard")) from None
    return SummaryWriter(folder, purge_step=first_step)


def plot(rows: Sequence[StepMetrics]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    axes = list(figure.subplots(2, 3).flat)
    stride = -(-len(rows) // MAX_POINTS)
    for axis, (key, title) in zip(axes, PANELS.items(), strict=False):
        # Thinning keeps each stretch's highest value, so that a spike stays in the picture.
        points = [max(rows[n : n + stride], key=attrgetter(key)) for n in range(0, len(rows), stride)]
        axis.plot([row.step for row in points], [getattr(row, key) for row in points], linewidth=1)
        axis.set_title(title)
    steps = [row.step for row in rows if row.validation]
    scores = [row.validation for row in rows if row.validation]
    axes[0].plot(steps, [row.validation_loss for row in rows if row.validation], "o-", markersize=3)
    axes[0].legend(["train", "validation"])
    for axis, key in zip(axes[4:], ("loss", "bits_per_byte"), strict=True):
        axis.set_title(f"Validation {key.replace('_', ' ')} by source")
        for number, source in enumerate(scores[-1] if scores else (), 1):
            values = [getattr(by_source[source], key) for by_source in scores]
            if None in values:  # pictures have no bytes of text
                continue
            # The font has few scripts, and a $ would start a formula.
            is_drawable = source.isascii() and source.isprintable() and "$" not in source
            label = source.lstrip("_") if is_drawable else f"source {number}"
            axis.plot(steps, values, "o-", markersize=3, label=label)
        if axis.lines:
            axis.legend()
        else:
            axis.set_visible(False)
    for axis in axes:
        axis.grid(alpha=0.3)
        axis.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("step")
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    return png.getvalue()
