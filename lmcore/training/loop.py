"""The training loop: steps, validation and checkpoints, from wherever the run last stopped."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

from lmcore.base import stopping
from lmcore.base.errors import LmcoreError
from lmcore.dataset.dataset import Dataset
from lmcore.recipe import Recipe
from lmcore.runs.results import Outcome
from lmcore.runs.run import Run
from lmcore.training.acceleration import prefetched
from lmcore.training.checkpoints import load_weights, read_checkpoint, restore, save_checkpoint
from lmcore.training.memory import is_out_of_memory
from lmcore.training.metrics import MetricsLog, read_metrics
from lmcore.training.models import choose_device
from lmcore.training.saving import save_model
from lmcore.training.team import Team
from lmcore.training.trainer import Trainer

Report = Callable[[dict[str, Any]], None]
FIRST_DRAWING_SECONDS, SHARE_FOR_DRAWING = 15, 0.02


def train(recipe: Recipe, run: Run, report: Report, team: Team | None = None) -> None:
    team = team or Team(choose_device(recipe.train.device))
    try:
        _train(recipe, run, report, team)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise LmcoreError(
            f"{team.device} ran out of memory. Lower train.micro_batch_size (now {recipe.train.rows_at_once}), or "
            "set train.gradient_checkpointing: true. Neither changes the run, which the same command resumes."
        ) from None


def _train(recipe: Recipe, run: Run, report: Report, team: Team) -> None:
    def note(text: str) -> None:
        report({"event": "note", "text": text})

    trainer = Trainer(recipe, Dataset.open(recipe.output, run.record.dataset), team, run, note)
    for step in reversed(run.checkpoints()):
        if content := read_checkpoint(run, step):
            restore(trainer.state, content, team)
            break
        note(f"The checkpoint of step {step:,} is damaged, so it is passed over.")
    content = None

    facts: dict[str, Any] = {
        "steps": trainer.steps,
        "parameters": trainer.parameters,
        "peak_lr": trainer.scheduler.peak_lr(trainer.steps),
        "epochs": {name: round(epochs, 4) for name, epochs in trainer.data.order.epochs_by_source().items()},
    }
    trained = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
    if trainer.lora:
        note(f"{trained:,} parameters of a LoRA adapter are trained, and the model's own are frozen.")
        if not trainer.saves_adapter:
            note(
                f"This run builds on run {trainer.lora.merged.on_run}, which has no adapter, so no adapter "
                "can fit model.path. Only the merged model is saved."
            )
    elif trained < trainer.parameters:
        note(f"{trained:,} of the parameters are trained, and the rest are frozen.")
    if team.leads:
        run.remove_spent_checkpoints()
    resumed_from = trainer.state.progress.step or None
    report(
        {
            "event": "start",
            "id": run.record.id,
            "device": str(team.device),
            "resumed_from": resumed_from,
            **facts,
        }
    )
    with stopping.deferring_signals(), closing(_Loop(trainer, run, report)) as loop:
        loop.run_to_the_end()
        if team.leads:
            loop.draw()  # first, since nothing is done again for a finished run
            _finish(trainer, run, facts)


class _Loop:
    def __init__(self, trainer: Trainer, run: Run, report: Report) -> None:
        self.trainer, self.run, self.report = trainer, run, report
        self.settings, self.team, self.progress = trainer.settings, trainer.team, trainer.state.progress
        self.log = MetricsLog(run, self.progress.step, self.settings.tensorboard) if self.team.leads else None
        self.saved, self.next_drawing = self.progress.step, time.monotonic() + FIRST_DRAWING_SECONDS

    def run_to_the_end(self) -> None:
        trainer, steps = self.trainer, range(self.progress.step + 1, self.trainer.steps + 1)
        started = time.perf_counter()
        for step, (batches, own_targets) in zip(
            steps, prefetched(trainer.batches, steps, self.team.device), strict=True
        ):
            own_tokens = sum(batch.targets.numel() for batch in batches)
            # Summed, so that all processes stop at the same step.
            targets, tokens, stop = self.team.sum([own_targets, own_tokens, stopping.requested.is_set()])
            if stop:
                self._stop()
            own_loss, norm = trainer.backward(batches, targets), trainer.clip()
            (loss,) = self.team.sum([own_loss.item()])
            if not math.isfinite(loss + norm):
                self._diverged(step, "loss" if not math.isfinite(loss) else "gradient")
            metrics = {
                "step": step,
                "loss": loss,
                "lr": trainer.scheduler.get_last_lr()[0],
                "grad_norm": norm,
            }
            trainer.update()
            metrics["tokens_per_second"] = round(tokens / (time.perf_counter() - started))
            self._after(step, metrics)
            started = time.perf_counter()

    def _after(self, step: int, metrics: dict[str, Any]) -> None:
        settings, progress = self.settings, self.progress
        last = step == self.trainer.steps
        if last or step % settings.eval_every == 0:
            metrics |= self.trainer.validate()
            if (loss := metrics["validation_loss"]) is not None:
                if not math.isfinite(loss):
                    self._diverged(step, "validation loss")
                if progress.best_over_tokens != settings.eval_tokens or loss < (progress.best_loss or 0):
                    progress.best_step, progress.best_loss = step, loss
                    progress.best_over_tokens = settings.eval_tokens
        if self.log:
            self.log.add(metrics)
        if last or step == progress.best_step or step % settings.checkpoint_every == 0:
            self._save()
        if self.log and time.monotonic() > self.next_drawing:
            self.draw()
        self.report({"event": "step", **metrics})

    def _save(self) -> None:
        if not self.trainer.weights_are_finite():
            self._diverged(self.progress.step, "weight")
        if self.log:
            self.log.sync()
        save_checkpoint(self.run, self.trainer.state, self.team, self.settings.keep_checkpoints)
        self.saved = self.progress.step

    def draw(self) -> None:
        assert self.log
        started = time.monotonic()
        self.log.draw()
        self.next_drawing = started + (time.monotonic() - started) / SHARE_FOR_DRAWING
        self.report({"event": "plot", "path": self.run.store.fetch(f"{self.run.folder}/metrics.png")})

    def _stop(self) -> NoReturn:
        if self.progress.step > self.saved:
            self._save()
        self.report(
            {
                "event": "note",
                "text": f"Saved at step {self.saved:,}. The same command carries on from there.",
            }
        )
        raise stopping.Stopped(f"Training was stopped after step {self.saved:,}.")

    def _diverged(self, step: int, what: str) -> NoReturn:
        if self.team.leads:
            self.run.save(diverged=True)
            self.draw()
        self.team.sum([0])  # once a process fails the others are ended, so wait for the leader
        kept = (
            f"The checkpoint of step {self.saved:,} is kept" if self.saved else "There is no checkpoint yet"
        )
        raise LmcoreError(
            f"The {what} is not finite at step {step}. {kept}. Try a lower optimizer.lr, or look at the batch: "
            f"lmcore trace {self.run.store.root} --run {self.run.record.id} --step {step}"
        )

    def close(self) -> None:
        if self.log:
            self.log.close()


def _finish(trainer: Trainer, run: Run, facts: dict[str, Any]) -> None:
    def save(name: str) -> None:
        run.store.remove(f"{run.folder}/{name}")
        with run.store.staging(f"{run.folder}/{name}", run.scratch) as folder:
            save_model(trainer, Path(folder))

    progress = trainer.state.progress
    save("model")
    if (
        progress.best_step
        and progress.best_step != progress.step
        and (best := read_checkpoint(run, progress.best_step))
    ):
        load_weights(trainer.model, best)
        save("best")
    *_, last = [{}, *read_metrics(run)]
    figures = {key: last.get(key) for key in ("loss", "validation_loss")}
    outcome = Outcome(
        **facts, **figures, best_step=progress.best_step, best_validation_loss=progress.best_loss
    )
    run.save(outcome=outcome, weights=run.weight_sizes())
