"""Fixing what `model.size` and `train.minutes` mean for a run, and recording it, so that the run resumes exactly."""

import json
import time
from dataclasses import replace

from lmcore.dataset.dataset import Dataset
from lmcore.models.devices import release_memory
from lmcore.recipe import Recipe
from lmcore.runs.events import Listener, NoteEvent, ignore
from lmcore.runs.run import Run
from lmcore.training.assembling import build_trainer, fitted
from lmcore.training.corpus import Corpus
from lmcore.training.identity import whole_settings
from lmcore.training.process_group import ProcessGroup
from lmcore.training.sizing import Choice, Sizer, inherited_shape
from lmcore.training.speed import DeviceSpeed, measure_device, time_steps

TIMING_SHARE, MAX_TIMING_SECONDS = 0.02, 10  # of the run, for timing its steps
TOLERATED_ERROR = 1.6  # of the estimate that the model was chosen by. Near the best size, the loss is flat


def settle(recipe: Recipe, run: Run, group: ProcessGroup, on_event: Listener) -> Recipe:
    """Return the recipe with every setting that the run uses. Every process of the group calls this."""
    if run.record.derived or not (recipe.model.size or recipe.train.minutes):
        return recipe.with_derived(run.record.derived)
    manifest = Dataset.open(recipe.output, run.record.dataset).manifest
    sizer = Sizer(recipe, Corpus.of(manifest), group.device, group.size, revision=run.revision)
    if recipe.train.minutes:
        on_event(
            NoteEvent(text=f"Timing this machine, to fit the run into {recipe.train.minutes:g} minutes.")
        )
        choice = _choose_by_timing(sizer, run, group, 60 * recipe.train.minutes)
    else:
        choice = _choose(sizer, run, group)
    if group.is_main_process:
        run.save(derived=choice.derived, recipe=whole_settings(choice.recipe, manifest))
    if recipe.model.size:
        on_event(NoteEvent(text=choice.describe()))
    return choice.recipe


def _choose(sizer: Sizer, run: Run, group: ProcessGroup) -> Choice:
    """Return the main process's choice, since machines with other memory or cores would choose otherwise."""
    own = sizer.choose(inherited_shape(run))
    return sizer.recorded(json.loads(group.broadcast(json.dumps(own.derived))))


def _choose_by_timing(sizer: Sizer, run: Run, group: ProcessGroup, seconds: float) -> Choice:
    started = time.perf_counter()

    def time_step(choice: Choice) -> float:
        """Time a trainer that is then thrown away, so that the run itself starts untouched."""
        trainer, _ = build_trainer(fitted(choice.recipe, run, group, ignore), run, group, ignore)
        step_seconds = time_steps(trainer, min(TIMING_SHARE * seconds, MAX_TIMING_SECONDS))
        del trainer, _
        release_memory(group.device)
        return step_seconds

    sizer = replace(sizer, speed=DeviceSpeed(*group.mean(measure_device(group.device))))
    choice = _choose(sizer, run, group)
    step_seconds = time_step(choice)
    error = step_seconds / sizer.step_seconds(choice.recipe, choice.cost)
    if sizer.recipe.model.size and max(error, 1 / error) > TOLERATED_ERROR:
        choice = _choose(sizer.slower_by(error), run, group)
        step_seconds = time_step(choice)
    spent = group.mean([time.perf_counter() - started])[0]
    return sizer.timed(choice, step_seconds, max(seconds - spent, seconds / 2))
