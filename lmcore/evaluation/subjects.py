"""The models that get scored. Each is loaded only while it has entries that it has not been scored on."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmcore.base.errors import DamagedError, InputError, LmcoreError
from lmcore.dataset.dataset import Dataset
from lmcore.evaluation.entries import Entry, Losses, Search
from lmcore.recipe import Recipe
from lmcore.runs.events import Listener, ScoringEvent
from lmcore.runs.run import Run, model_folder
from lmcore.storage import layout
from lmcore.storage.store import Stored
from lmcore.tokenizer.loading import load_tokenizer
from lmcore.tokenizer.tokenizer import Tokenizer

START = "start"  # in place of one of a run's folders
SECONDS_BETWEEN_EVENTS = 0.25


class SavedLosses(Stored):
    losses: Losses
    validation: list[str]  # the keys of the entries that its overall score is from


@dataclass
class Subject:
    title: str  # for progress
    load: Callable[[bool], tuple[Any, Tokenizer]]  # is told whether the model needs its head
    device: str
    on_event: Listener
    trained_length: int | None = None
    losses: Losses = field(default_factory=dict)

    def score(self, entries: Sequence[Entry]) -> Losses:
        """Return its losses on these entries, and on any that it was scored on before."""
        missing = list({entry.key: entry for entry in entries if entry.key not in self.losses}.values())
        if missing:
            self.losses = self.losses | self._run(missing)
        return self.losses

    def _run(self, entries: list[Entry]) -> Losses:
        from lmcore.evaluation.scorer import Scorer
        from lmcore.models.configs import as_input_error
        from lmcore.models.devices import choose_device, is_out_of_memory

        total, done, next_event = sum(entry.bytes for entry in entries), 0.0, 0.0

        def advance(amount: float) -> None:
            nonlocal done, next_event
            done += amount
            if time.monotonic() > next_event:
                next_event = time.monotonic() + SECONDS_BETWEEN_EVENTS
                self.on_event(ScoringEvent(model=self.title, done=math.ceil(done), total=total))

        device = choose_device(self.device)
        advance(0)
        try:
            model, tokenizer = self.load(not all(isinstance(entry.item, Search) for entry in entries))
            with as_input_error(f"{self.title} cannot be scored"):
                return Scorer(model.to(device), tokenizer, self.trained_length).losses(entries, advance)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise LmcoreError(
                f"{device} ran out of memory while scoring {self.title}. Free some, and run the same command again."
            ) from None


def load_folder(folder: Path, needs_head: bool = True) -> tuple[Any, Tokenizer]:
    from lmcore.models.loading import load_model

    return load_model(folder, needs_head=needs_head), load_tokenizer(folder)


def model_of(run: Run, folder: str, device: str, on_event: Listener) -> Subject:
    def load(needs_head: bool) -> tuple[Any, Tokenizer]:
        name = model_folder(run.record.id, folder)
        try:
            return load_folder(Path(run.store.fetch(name)), needs_head)
        except InputError:
            # transformers takes a file that it cannot reach for a missing one. This raises the I/O error, if it lasts.
            run.weight_sizes(folder)
        try:
            return load_folder(Path(run.store.fetch(name)), needs_head)
        except InputError as error:
            raise DamagedError(
                f"Run {run.label}'s {error}. Put its files back, or choose another model with `lmcore rollback` "
                "or `lmcore promote`."
            ) from None

    return Subject(f"run {run.label}", load, device, on_event, _trained_length(run))


def start_of(run: Run, recipe: Recipe, on_event: Listener) -> Subject:
    """Return the model as it was before the run's first step. `recipe` has the run's settings."""

    def load(needs_head: bool) -> tuple[Any, Tokenizer]:
        from lmcore.models.starting import build_start, find_start

        dataset = Dataset.open(recipe.output, run.record.dataset)
        settled = recipe.with_derived(run.record.derived)
        start = find_start(settled.model, settled.train, run, dataset)
        return build_start(start, settled.train, recipe.embedding, run, dataset), dataset.tokenizer

    if run.record.started_from and (parent := Run.load(run.store, run.record.started_from)):
        subject = model_of(parent, run.record.parent_folder, recipe.train.device, on_event)
    else:
        subject = Subject("the starting model", load, recipe.train.device, on_event)
    return with_saved_losses(subject, run, START)


def with_saved_losses(subject: Subject, run: Run, name: str) -> Subject:
    if saved := saved_losses(run, name):
        subject.losses = saved.losses
    return subject


def saved_losses(run: Run, name: str) -> SavedLosses | None:
    """Return the losses that a run's folder has for its start, or for one of its models."""
    return run.store.load_record(losses_file(run, name), SavedLosses)


def save_losses(run: Run, name: str, losses: Losses, validation: Sequence[Entry]) -> None:
    record = SavedLosses(losses=losses, validation=[entry.key for entry in validation])
    run.store.save_record(losses_file(run, name), record, scratch=layout.LOCKS)


def losses_file(run: Run, name: str) -> str:
    return f"{run.folder}/losses/{name}.json"


def _trained_length(run: Run) -> int | None:
    """Return the windows' length for a run from random weights. Release 0.1.0 did not save it with the model."""
    if "path" in run.record.settings.get("model", {}):
        return None
    return run.train_settings.seq_length
