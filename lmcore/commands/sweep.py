"""`lmcore sweep`: the combinations of some settings, and the ranking of their runs on one held-out set."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pydantic import Field

from lmcore.base.errors import InputError
from lmcore.dataset.dataset import Dataset
from lmcore.evaluation.entries import all_entries
from lmcore.evaluation.held_out import HeldOut
from lmcore.evaluation.near_copies import without_near_copies
from lmcore.evaluation.scoring import offered_folder
from lmcore.evaluation.statistics import compare, score_sets
from lmcore.evaluation.subjects import model_of, with_saved_losses
from lmcore.recipe import Recipe, load_recipe
from lmcore.runs.events import Listener
from lmcore.runs.exposure import version_of
from lmcore.runs.records import Scored, SetScore
from lmcore.runs.run import Run
from lmcore.storage import locks
from lmcore.storage.opening import open_store
from lmcore.storage.store import Stored

MAX_COMBINATIONS = 256
NO_TEXT = "A sweep needs held-out text to rank its runs on. Raise split.validation, or add `evaluate` sets."


class Combination(NamedTuple):
    settings: dict[str, str]  # the value of each key that has several
    overrides: list[str]  # with those that have one

    @property
    def name(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())


class Trial(Stored):
    """How a combination ended."""

    id: str | None = None  # of its run
    error: str | None = None


class RankedRun(Trial, Scored):
    name: str
    settings: dict[str, str]
    change: float | None = None  # from the best, as a share of it
    within_noise: bool = False  # of the best
    sets: dict[str, SetScore] = Field(default_factory=dict)


class Ranking(Stored):
    output: str
    items: int  # that all the runs were scored on
    runs: list[RankedRun]  # best first


def combinations(file: str, profile: str | None, arguments: Sequence[str]) -> list[Combination]:
    """Expand KEY=A,B arguments, and check every combination's recipe before any of them runs."""
    values = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or key in values or not all(choices := list(dict.fromkeys(_split_at_commas(text)))):
            raise InputError(
                f"{argument!r} should be KEY=A,B with each key once, as in optimizer.lr=1e-3,3e-3."
            )
        values[key] = choices
    swept = [key for key, choices in values.items() if len(choices) > 1]
    if not swept:
        raise InputError("Give at least one key several values, as in optimizer.lr=1e-3,3e-3.")
    if (count := math.prod(map(len, values.values()))) > MAX_COMBINATIONS:
        raise InputError(f"That is {count:,} combinations, and the most is {MAX_COMBINATIONS}.")
    found = []
    for choice in itertools.product(*values.values()):
        chosen = dict(zip(values, choice, strict=True))
        overrides = [*(f"{key}={value}" for key, value in chosen.items()), "promote=never"]
        found.append(Combination({key: chosen[key] for key in swept}, overrides))
    recipes = [load_recipe(file, profile, combination.overrides) for combination in found]
    if len({recipe.output for recipe in recipes}) > 1:
        raise InputError("A sweep's runs share one output, so `output` cannot have several values.")
    for recipe in recipes:
        recipe.check_paths_exist()
    return found


@contextmanager
def sweeping(recipe: Recipe) -> Iterator[None]:
    """Within this, nothing removes the versions and the weights of the output's trials."""
    store = open_store(recipe.output)
    store.claim()
    with locks.hold(store, locks.SWEEP_LOCK, f"sweeping {recipe.file}"):
        yield


def check_has_held_out_text(recipe: Recipe, version: str) -> None:
    manifest = Dataset.open(recipe.output, version).manifest
    if not (manifest.shards("validation") or manifest.evaluate):
        raise InputError(NO_TEXT)


def rank(recipe: Recipe, trials: Sequence[tuple[Combination, Trial]], on_event: Listener) -> Ranking:
    """Score the runs on the validation documents that all their versions hold out, and on the fixed sets."""
    store = open_store(recipe.output)
    runs = {trial.id: run for _, trial in trials if trial.id and (run := Run.load(store, trial.id))}
    first = next(iter(runs.values()))
    held_out = HeldOut(
        Dataset.open(recipe.output, first.record.dataset), list(runs.values()), recipe.train.eval_tokens
    )
    shared, new = held_out.shared_and_new()
    versions = [version_of(run) for run in runs.values()]
    # Cleaning that rewrites text may leave no document shared.
    validation = without_near_copies(shared or new, versions)
    fixed = held_out.fixed()

    losses = {}
    for id, run in runs.items():
        folder = offered_folder(recipe, run)
        subject = with_saved_losses(model_of(run, folder, recipe.train.device, on_event), run, folder)
        losses[id] = subject.score(all_entries(validation, fixed))
    # Vision samples can be scored only in their own vocabulary.
    validation = {
        name: [entry for entry in entries if all(entry.key in known for known in losses.values())]
        for name, entries in validation.items()
    }
    if not (entries := all_entries(validation) or all_entries(fixed)):
        raise InputError(
            f"Each held-out document is one that some run trained on, or a near copy of one. {NO_TEXT}"
        )
    scores = {id: score_sets(validation, fixed, known) for id, known in losses.items()}
    best = min(scores, key=lambda id: scores[id].badness)

    ranked = []
    for combination, trial in trials:
        row = RankedRun(**dict(trial), name=combination.name, settings=combination.settings)
        if trial.id and (gap := compare("", best, entries, losses[trial.id], losses[best])):
            within_noise = trial.id != best and (gap.noise is None or gap.change <= gap.noise)
            update = {gap.measure.field: gap.candidate, "change": gap.change, "within_noise": within_noise}
            row = row.model_copy(update=update | {"sets": scores[trial.id].sets})
        ranked.append(row)
    ranked.sort(key=lambda row: row.badness)
    return Ranking(output=store.root, items=len(entries), runs=ranked)


def _split_at_commas(text: str) -> Iterator[str]:
    """Split at the commas that are outside brackets and quotes, so that a value can be a list."""
    start, depth, quote = 0, 0, ""
    for index, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and text[index - 1 : index] in ("", " ", ",", "[", "{"):
            quote = character
        elif character in "[{]}":
            depth += 1 if character in "[{" else -1
        elif character == "," and not depth:
            yield text[start:index].strip()
            start = index + 1
    yield text[start:].strip()
