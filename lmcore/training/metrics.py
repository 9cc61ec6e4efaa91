"""A run's metrics.jsonl, and what is drawn from it."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from lmcore.base.errors import InputError, needs_extra
from lmcore.runs.run import Run
from lmcore.storage.store import explaining_full_disk

MOST_POINTS = 1000
PANELS = {
    "loss": "Loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}


def read_metrics(run: Run) -> Iterator[dict[str, Any]]:
    """Yield each step's row. A line that does not parse, such as one cut by a kill, is left out."""
    try:
        file = run.store.open(f"{run.folder}/metrics.jsonl")
    except FileNotFoundError:
        return
    with file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if isinstance(row, dict) and "step" in row:
                yield row


def flat(metrics: dict[str, Any]) -> dict[str, float]:
    values = {
        key: value for key, value in metrics.items() if isinstance(value, int | float) and key != "step"
    }
    for source, figures in metrics.get("validation", {}).items():
        values |= {f"validation/{source}/{key}": value for key, value in figures.items() if value is not None}
    return values


class MetricsLog:
    def __init__(self, run: Run, after_step: int, tensorboard: bool) -> None:
        """Steps past the checkpoint will be taken again, so their lines go."""
        self.run = run
        with run.store.create(f"{run.folder}/metrics.jsonl", scratch=run.scratch) as file:
            file.writelines(
                f"{json.dumps(row)}\n".encode() for row in read_metrics(run) if row["step"] <= after_step
            )
        self._board = _tensorboard(run.path("tensorboard"), after_step + 1) if tensorboard else None
        self._file = open(run.store.fetch(f"{run.folder}/metrics.jsonl"), "ab", buffering=0)  # noqa: SIM115

    def add(self, metrics: dict[str, Any]) -> None:
        with explaining_full_disk(self.run.store.root):
            self._file.write(f"{json.dumps(metrics)}\n".encode())
        for name, value in flat(metrics).items() if self._board else ():
            self._board.add_scalar(name, value, metrics["step"])  # type: ignore[union-attr]

    def sync(self) -> None:
        """Before a checkpoint, so that its steps are on disk if it is."""
        with explaining_full_disk(self.run.store.root):
            os.fsync(self._file.fileno())
        self.run.store.put_back(self._file.name, f"{self.run.folder}/metrics.jsonl")

    def draw(self) -> None:
        self.sync()
        if rows := list(read_metrics(self.run)):
            self.run.store.write(f"{self.run.folder}/metrics.png", plot(rows), scratch=self.run.scratch)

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


def plot(rows: Sequence[dict[str, Any]]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    axes = list(figure.subplots(2, 3).flat)
    stride = -(-len(rows) // MOST_POINTS)
    for axis, (key, title) in zip(axes, PANELS.items(), strict=False):
        # Thinning keeps each stretch's highest value, so that a spike stays in the picture.
        points = [max(rows[n : n + stride], key=lambda row: row[key]) for n in range(0, len(rows), stride)]
        axis.plot([row["step"] for row in points], [row[key] for row in points], linewidth=1)
        axis.set_title(title)
    checks = [row for row in rows if row.get("validation")]
    axes[0].plot(
        [row["step"] for row in checks], [row["validation_loss"] for row in checks], "o-", markersize=3
    )
    axes[0].legend(["train", "validation"])
    for axis, key in zip(axes[4:], ("loss", "bits_per_byte"), strict=True):
        axis.set_title(f"Validation {key.replace('_', ' ')} by source")
        for number, source in enumerate(checks[-1]["validation"] if checks else (), 1):
            values = [row["validation"][source][key] for row in checks]
            if None in values:  # pictures have no bytes of text
                continue
            # The font has few scripts, and a $ would start a formula.
            label = (
                source
                if source.isascii() and source.isprintable() and "$" not in source
                else f"source {number}"
            )
            axis.plot([row["step"] for row in checks], values, "o-", markersize=3, label=label.lstrip("_"))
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
