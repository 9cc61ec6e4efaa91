"""`lmcore runs`: an output's runs, with their scores and the settings in which they differ."""

import json
from collections.abc import Sequence

from lmcore.base.settings import flatten
from lmcore.evaluation.statistics import overall_score
from lmcore.evaluation.subjects import saved_losses
from lmcore.runs import promotions
from lmcore.runs.records import Scored, SetScore
from lmcore.runs.results import status_of
from lmcore.runs.run import Run, all_runs, find_run
from lmcore.storage.opening import open_output
from lmcore.storage.store import Stored


class ListedRun(Scored):
    id: str
    name: str | None
    created: str
    current: bool
    state: str
    reason: str
    parent: str | None
    dataset: str
    has_weights: bool
    held_out: str | None  # a label for the text that it was scored on. Only runs with the same one compare
    sets: dict[str, SetScore]
    differences: dict[str, object]  # its value of each setting that is not the same in all the listed runs


class Runs(Stored):
    runs: list[ListedRun]  # oldest first, unless they are ranked
    shared_items: int | None  # if they are ranked: how many held-out items they were all scored on
    history: list[promotions.Switch]


def list_runs(output: str, wanted: Sequence[str] = ()) -> Runs:
    """List all runs in order of time. Runs that are named are ranked, on the held-out text that they share."""
    store = open_output(output)
    runs, history = all_runs(store), promotions.history(store)
    if wanted:
        runs = list({run.record.id: run for run in (find_run(runs, name) for name in wanted)}.values())
    model = promotions.current(store)
    labels: dict[str, str] = {}
    listed = []
    for run, differences in zip(runs, differences_between(runs), strict=True):
        record, (state, reason) = run.record, status_of(run, history)
        scores = record.evaluation.after if record.evaluation else None
        is_current = model is not None and model.run.record.id == record.id
        if is_current and state != "model":
            state, reason = "model", "It stands in for the model, whose files are missing or cut short."
        is_scored = scores is not None and scores.score is not None
        listed.append(
            ListedRun(
                id=record.id,
                name=record.name,
                created=run.created,
                current=is_current,
                state=state,
                reason=reason,
                parent=record.started_from,
                dataset=record.dataset,
                has_weights=run.finished,
                **(scores or Scored()).score_fields,
                held_out=labels.setdefault(scores.held_out, _label(len(labels)))
                if scores and is_scored
                else None,
                sets=scores.sets if scores else {},
                differences=differences,
            )
        )
    if len(runs) > 1 and wanted and (shared := scores_on_shared_text(runs)):
        count, scored = shared
        listed = [
            run.model_copy(update=score.score_fields | {"held_out": _label(0)})
            for score, run in sorted(zip(scored, listed, strict=True), key=lambda pair: pair[0].badness)
        ]
        return Runs(runs=listed, shared_items=count, history=history)
    return Runs(runs=listed, shared_items=None, history=history)


def differences_between(runs: Sequence[Run]) -> list[dict[str, object]]:
    recipes = [dict(flatten(run.record.recipe or run.record.settings)) for run in runs]
    # Release 0.1.0 recorded few settings, so a key that such a run lacks says nothing.
    whole = [bool(run.record.recipe) for run in runs]

    def values(key: str) -> set[str]:
        known = [recipe for recipe, is_whole in zip(recipes, whole, strict=True) if is_whole or key in recipe]
        return {json.dumps(recipe.get(key), sort_keys=True) for recipe in known}

    keys = [key for key in sorted({key for recipe in recipes for key in recipe}) if len(values(key)) > 1]
    keys = [key for key in keys if not key.startswith("promote.")]  # which the state already shows
    # A source that only some runs have would differ in each of its keys.
    partial = {
        source: f"sources.{source}"
        for run in runs
        for source in run.record.recipe.get("sources", ())
        if any(other.record.recipe and source not in other.record.recipe.get("sources", ()) for other in runs)
    }
    keys = [key for key in keys if not key.startswith(tuple(f"{prefix}." for prefix in partial.values()))]
    return [
        {key: recipe.get(key) for key in keys if run.record.recipe or key in recipe}
        | {
            key: source in run.record.recipe["sources"]
            for source, key in partial.items()
            if run.record.recipe
        }
        for run, recipe in zip(runs, recipes, strict=True)
    ]


def scores_on_shared_text(runs: Sequence[Run]) -> tuple[int, list[Scored]] | None:
    """Return how many held-out items all the runs were scored on, and each run's score on those."""
    saved = [saved_losses(run, run.record.evaluation.folder) for run in runs if run.record.evaluation]
    known = [one for one in saved if one]
    if len(known) < len(runs):
        return None
    if not (keys := sorted(set.intersection(*(set(one.validation) & one.losses.keys() for one in known)))):
        return None
    return len(keys), [overall_score([one.losses[key] for key in keys]) for one in known]


def _label(number: int) -> str:
    """Count as a spreadsheet's columns do."""
    return (_label(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)
