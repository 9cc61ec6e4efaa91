"""Keeping a command's journal entry up to date while it works, and writing report.html when it ends."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lmcore.base.errors import explain
from lmcore.base.retrying import retrying
from lmcore.base.stopping import Stopped
from lmcore.dataset.versions import intact_manifest
from lmcore.evaluation.judging import amount
from lmcore.evaluation.subjects import START
from lmcore.preparation.guard import HeldBackError
from lmcore.preparation.ownership import check_owner
from lmcore.preparation.publishing import Published
from lmcore.recipe import Recipe
from lmcore.report import journal
from lmcore.report.journal import DatasetEntry, Entry, ModelEntry, Progress, Stage, State, Unit
from lmcore.report.page import write_report
from lmcore.report.words import counted
from lmcore.runs.events import Event, NoteEvent, ScoringEvent, StartEvent, StepEvent
from lmcore.runs.results import TrainingResult
from lmcore.storage import locks
from lmcore.storage.opening import open_store
from lmcore.storage.store import Store

SAVE_EVERY_SECONDS = 1
SAVING_TIME_SHARE = 0.01  # so that a slow store is written to less often
MAX_CHANGES, MAX_NOTES = 20, 20


class Recorder:
    """A command's entry. It is a listener too, and so follows training and scoring by itself."""

    def __init__(self, recipe: Recipe, entry: Entry, stack: ExitStack) -> None:
        self.recipe, self.entry, self.store = recipe, entry, open_store(recipe.output)
        self._stack, self._is_open, self._next_save = stack, False, 0.0
        self._first_progress = time.monotonic(), 0
        self._steps, self._validation = 0, ""

    def update(self, **changes: Any) -> None:
        self.entry = self.entry.model_copy(update=changes)

    def begin_stage(self, name: str) -> None:
        """Add a stage. One that comes again, in a retry or a sweep, replaces itself and all after it."""
        names = [stage.name for stage in self.entry.stages]
        earlier = self.entry.stages[: names.index(name)] if name in names else self.entry.stages
        self.update(stages=[*earlier, Stage(name=name, started=journal.now())], progress=None)
        self._save_now_and_then(soon=True)

    def advance(self, title: str, done: int, total: int, unit: Unit, detail: str = "") -> None:
        """Record progress. The time left goes by the pace since the first call with this title."""
        earlier = self.entry.progress
        is_new = not earlier or earlier.title != title or done < earlier.done
        if is_new:
            self._first_progress = time.monotonic(), done
        since, done_then = self._first_progress
        left = (time.monotonic() - since) * (total - done) / (done - done_then) if done > done_then else None
        self.update(
            progress=Progress(
                title=title, done=done, total=total, unit=unit, seconds_left=left, detail=detail
            )
        )
        self._save_now_and_then(soon=is_new)

    def __call__(self, event: Event) -> None:
        if isinstance(event, NoteEvent):
            self._note(event.text)
        elif isinstance(event, ScoringEvent):
            self.advance(f"Score {event.model}", event.done, event.total, "bytes")
        elif isinstance(event, StartEvent):
            self._steps, self._validation = event.steps, ""
            self.update(runs=list(dict.fromkeys([*self.entry.runs, event.id])), progress=None)
            if event.resumed_from:
                self._note(f"Training resumed from step {event.resumed_from:,}.")
        elif isinstance(event, StepEvent):
            if event.validation_loss is not None:
                self._validation = f", validation {event.validation_loss:.3f}"
            detail = f"loss {event.loss:.3f}{self._validation}, {event.tokens_per_second:,} tokens a second"
            if event.utilization:
                detail += f", {event.utilization:.0%} of the GPUs' peak"
            self.advance("Train", event.step, self._steps, "steps", detail)

    def published(self, dataset: Published) -> None:
        entry = DatasetEntry(
            id=dataset.id,
            previous=dataset.previous,
            documents=dataset.documents.kept + dataset.vision.samples,
            tokens=sum(dataset.tokens.values()),
            files=dataset.files,
            growth=dataset.growth,
            changes=dataset.changes[:MAX_CHANGES],
            more_changes=len(dataset.changes) > MAX_CHANGES,
            rejected=dataset.rejected,
        )
        if not self.entry.dataset or dataset.changed:  # a retry finds the first attempt's version unchanged
            self.update(dataset=entry)

    def decided(self, training: TrainingResult) -> None:
        if training.already_finished and not training.decided:
            return
        scores = training.evaluation.after.score_fields if training.evaluation else {}
        model = ModelEntry(
            promoted=training.promoted,
            reason=training.reason,
            verdict="model trained" if self.recipe.promote.when == "never" else _verdict(training),
            **scores,
        )
        self.update(model=model, runs=[training.id])

    def ranked(self, runs: list[str], message: str) -> None:
        """Record a sweep's runs, best first."""
        self.update(runs=runs[::-1], message=message)

    def end(self, state: State, message: str = "") -> None:
        """Give the entry its last state, and write the report."""
        self.update(
            state=state,
            message=message or self.entry.message,
            ended=journal.now(),
            summary=summary_of(self.entry, state),
        )
        if self._save():
            with suppress(Exception):  # the next run tidies up again
                journal.tidy(self.store)
            write_report(self.store)

    def _note(self, text: str) -> None:
        self.update(notes=[*self.entry.notes, text][-MAX_NOTES:])

    def _save(self) -> bool:
        """Save the entry, and return whether there is an output to save it in yet."""
        if not self._is_open:
            if not self.store.is_ours():
                return False
            self._stack.enter_context(locks.hold_once(self.store, self.entry.lock, "running its recipe"))
            self._is_open = True
        journal.save(self.store, self.entry)
        return True

    def _save_now_and_then(self, soon: bool = False) -> None:
        """Save the entry if it is time to. `soon` is for a change that may be the last for a long while."""
        if (started := time.monotonic()) < self._next_save and not soon:
            return
        with suppress(Exception):  # failing to show progress must not stop the work
            self._save()
        self._next_save = started + max(SAVE_EVERY_SECONDS, (time.monotonic() - started) / SAVING_TIME_SHARE)


@contextmanager
def recording(recipe: Recipe, entry: Entry) -> Iterator[Recorder]:
    """Record the block in the output's journal. If it is cut off, it may call `end` itself to say how."""
    with ExitStack() as stack:
        recorder = Recorder(recipe, entry, stack)
        if entry.command != "train":
            retrying(lambda: _check_owner(recorder.store, recipe))
        try:
            yield recorder
        except BaseException as error:
            if isinstance(error, HeldBackError):
                recorder.update(held=error.held)
            if not recorder.entry.ended:
                with suppress(Exception):  # the first error is the one to report
                    recorder.end(*_ending_of(error))
            raise
        retrying(lambda: recorder.end(_state_of(recorder.entry, recipe)))


def summary_of(entry: Entry, state: State) -> str:
    """Return the outcome in a few words, which hold none of the users' text."""
    words = []
    if (dataset := entry.dataset) and dataset.id != dataset.previous:
        added = sum(growth.documents for growth in dataset.growth.values())
        words.append(
            f"{'+' if added > 0 else '−'}{counted(abs(added), 'document')}" if added else "new version"
        )
    if entry.dataset and entry.dataset.rejected:
        words.append("rolled-back version not published")
    if entry.model:
        words.append(entry.model.verdict)
    if entry.command == "sweep" and state == "completed":
        words.append(f"{counted(len(entry.runs), 'trial')} ranked")
    if not words or state not in ("completed", "unchanged", "not promoted"):
        words.append(state)
    text = ", ".join(words)
    return text[0].upper() + text[1:]


def _check_owner(store: Store, recipe: Recipe) -> None:
    """Refuse a recipe now if preparing would, or its failure would go in another recipe's journal."""
    store.check_ours()
    check_owner(store, recipe, intact_manifest(store))


def _state_of(entry: Entry, recipe: Recipe) -> State:
    if entry.model and not entry.model.promoted and recipe.promote.when != "never":
        return "not promoted"
    if entry.dataset or entry.command == "train":
        is_same_version = not entry.dataset or entry.dataset.id == entry.dataset.previous
        if is_same_version and not entry.runs:
            return "unchanged"
    return "completed"


def _ending_of(error: BaseException) -> tuple[State, str]:
    if isinstance(error, Stopped | KeyboardInterrupt):
        return "cancelled", ""
    return "held back" if isinstance(error, HeldBackError) else "failed", explain(error)


def _verdict(training: TrainingResult) -> str:
    overall = next(iter(training.comparisons), None)
    if not training.promoted:
        is_worse = overall and overall.change > (overall.noise or 0)
        return f"model {amount(overall)}, not promoted" if overall and is_worse else "not promoted"
    if not overall or overall.against == START:
        return "new model"
    return f"model {amount(overall)}" if overall.change < 0 else "model as good"
