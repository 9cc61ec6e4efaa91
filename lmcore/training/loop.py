"""The training loop: steps, validation and checkpoints, from wherever the run last stopped."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import NoReturn

import torch

from lmcore.base import stopping
from lmcore.base.errors import LmcoreError
from lmcore.runs.events import Listener, NoteEvent, StartEvent, StepEvent, StepMetrics
from lmcore.runs.freeing import spent_checkpoints
from lmcore.runs.records import Outcome
from lmcore.runs.run import Run, all_runs
from lmcore.training.checkpoints import read_checkpoint, restore
from lmcore.training.contracts import B
from lmcore.training.metrics import MetricsLog, read_metrics
from lmcore.training.trainer import Trainer

FIRST_PLOT_SECONDS = 15
PLOT_TIME_SHARE = 0.02  # of the run's time


class TrainingLoop:
    def __init__(self, trainer: Trainer, run: Run, on_event: Listener) -> None:
        """Load the run's newest checkpoint that is not damaged."""
        self.trainer = trainer
        self.run = run
        self.on_event = on_event
        self.settings = trainer.settings
        self.group = trainer.group
        for step in reversed(run.checkpoints()):
            if checkpoint := read_checkpoint(run, step, self.group):
                restore(run, checkpoint, trainer.state, self.group)
                break
            on_event(NoteEvent(text=f"The checkpoint of step {step:,} is damaged, so it is passed over."))
        self.progress = trainer.state.progress
        self.saved_step = self.progress.step
        self.log: MetricsLog | None = None  # only the main process writes one
        self.next_plot_time = time.monotonic() + FIRST_PLOT_SECONDS

    def train(self, parameters: int, peak_speed: float | None = None) -> Outcome:
        """Take the remaining steps.

        `parameters` is the size to report, and `peak_speed` the tokens a second at which GPUs are fully used.
        """
        if self.group.is_main_process:
            self.run.store.remove_files(spent_checkpoints(all_runs(self.run.store)))
        batches = self.trainer.batches
        start = StartEvent(
            id=self.run.record.id,
            device=str(self.group.device),
            resumed_from=self.progress.step or None,
            steps=batches.steps,
            parameters=parameters,
            peak_lr=self.trainer.scheduler.peak_lr(batches.steps),
            epochs={source: round(epochs, 4) for source, epochs in batches.epochs.items()},
        )
        self.on_event(start)
        with ExitStack() as stack:
            if self.group.is_main_process:
                self.log = MetricsLog(self.run, self.progress.step, self.settings.tensorboard)
                stack.enter_context(closing(self.log))
            self._take_steps(peak_speed)
            self._plot()  # before the outcome is saved, since nothing is done again for a finished run
        rows = list(read_metrics(self.run)) if self.log else []
        last = rows[-1] if rows else None
        used = [row.utilization for row in rows if row.utilization]
        return Outcome(
            **start.model_dump(include={"steps", "parameters", "peak_lr", "epochs"}),
            loss=last.loss if last else None,
            validation_loss=last.validation_loss if last else None,
            utilization=statistics.median(used) if used else None,
            best_step=self.progress.best_step,
            best_validation_loss=self.progress.best_loss,
        )

    def _take_steps(self, peak_speed: float | None) -> None:
        trainer = self.trainer
        steps = range(self.progress.step + 1, trainer.batches.steps + 1)
        loaded = prefetched(trainer.micro_batches, steps, self.group.device)
        started = time.perf_counter()
        for step, (batches, local_targets) in zip(steps, loaded, strict=True):
            local_tokens = sum(batch.count_tokens() for batch in batches)
            # The request to stop is summed too, so that all processes stop at the same step.
            targets, tokens, stop = self.group.sum([local_targets, local_tokens, stopping.requested.is_set()])
            if stop:
                self._stop()
            loss = trainer.backward(batches, targets)
            grad_norm = trainer.clip_gradients()
            self._check_finite(math.isfinite(loss), "loss", step)
            self._check_finite(math.isfinite(grad_norm), "gradient", step)
            lr = float(trainer.scheduler.get_last_lr()[0])
            trainer.update()
            speed = round(tokens / (time.perf_counter() - started))
            used = round(speed / peak_speed, 4) if peak_speed else None
            self._after_step(
                StepMetrics(
                    step=step,
                    loss=loss,
                    lr=lr,
                    grad_norm=grad_norm,
                    tokens_per_second=speed,
                    utilization=used,
                )
            )
            started = time.perf_counter()

    def _after_step(self, metrics: StepMetrics) -> None:
        step = metrics.step
        is_last = step == self.trainer.batches.steps
        if is_last or step % self.settings.eval_every == 0:
            loss, scores = self.trainer.validate()
            metrics = metrics.model_copy(update={"validation_loss": loss, "validation": scores})
            if loss is not None:
                self._check_finite(math.isfinite(loss), "validation loss", step)
                self.progress.update_best(loss, self.settings.eval_tokens)
        if self.log:
            self.log.add(metrics)
        if is_last or step == self.progress.best_step or step % self.settings.checkpoint_every == 0:
            self._save_checkpoint()
        self.trainer.parallelism.finish_saving(wait=is_last)
        if time.monotonic() > self.next_plot_time:
            self._plot()
        self.on_event(StepEvent(**dict(metrics)))

    def _save_checkpoint(self) -> None:
        step, best_step = self.progress.step, self.progress.best_step
        self.trainer.parallelism.finish_saving(wait=True)
        self._check_finite(self.trainer.weights_are_finite(), "weight", step)
        if self.log:
            self.log.sync()  # first, so that a checkpoint's steps are on disk if it is

        def on_saved() -> None:
            if self.group.is_main_process:
                self.run.prune_checkpoints(step, self.settings.keep_checkpoints, best_step)
            self.saved_step = step

        self.trainer.parallelism.save_checkpoint(self.run, self.trainer.state, on_saved)

    def _plot(self) -> None:
        if self.log:
            started = time.monotonic()
            self.log.save_plot()
            self.next_plot_time = started + (time.monotonic() - started) / PLOT_TIME_SHARE

    def _stop(self) -> NoReturn:
        self.trainer.parallelism.finish_saving(wait=True)
        if self.progress.step > self.saved_step:
            self._save_checkpoint()
            self.trainer.parallelism.finish_saving(wait=True)
        self.on_event(
            NoteEvent(text=f"Saved at step {self.saved_step:,}. The same command carries on from there.")
        )
        raise stopping.Stopped(f"Training was stopped after step {self.saved_step:,}.")

    def _check_finite(self, is_finite: bool, what: str, step: int) -> None:
        """End the run as diverged unless `is_finite`, which all processes must agree on."""
        if is_finite:
            return
        self.trainer.parallelism.finish_saving(wait=True)
        if self.group.is_main_process:
            self.run.save(diverged=True)
            self._plot()
        self.group.sum([0])  # once a process fails the others are ended, so wait for the main one
        kept = "There is no checkpoint yet"
        if self.saved_step:
            kept = f"The checkpoint of step {self.saved_step:,} is kept"
        raise LmcoreError(
            f"The {what} is not finite at step {step}. {kept}. Try a lower optimizer.lr, or look at the batch: "
            f"lmcore trace {self.run.store.root} --run {self.run.record.id} --step {step}"
        )


def prefetched(
    make_batches: Callable[[int], list[B]], steps: range, device: torch.device
) -> Iterator[tuple[list[B], int]]:
    """Yield each step's batches on the device, with their number of targets. A thread loads one step ahead."""

    def load(step: int) -> tuple[list[B], int]:
        batches = make_batches(step)
        return [batch.to(device) for batch in batches], sum(batch.count_targets() for batch in batches)

    if device.type == "cpu":  # where a thread would only take time from the model
        yield from map(load, steps)
        return
    with ThreadPoolExecutor(1) as pool:
        pending = [pool.submit(load, step) for step in steps[:1]]
        for step in steps:
            if step + 1 in steps:
                pending.append(pool.submit(load, step + 1))
            yield pending.pop(0).result()
