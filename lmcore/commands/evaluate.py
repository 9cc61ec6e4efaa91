"""`lmcore evaluate`: score any model on an output's held-out text, or on files."""

import glob
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePath

from lmcore.base.errors import InputError
from lmcore.base.redaction import public_url
from lmcore.base.settings import parse
from lmcore.base.urls import is_url
from lmcore.dataset.dataset import Dataset
from lmcore.documents.items import read_items
from lmcore.evaluation.entries import Entry, Search, all_entries, entry_for
from lmcore.evaluation.held_out import HeldOut
from lmcore.evaluation.searches import read_pair_files, searches_among
from lmcore.evaluation.statistics import score_sets
from lmcore.evaluation.subjects import Subject, load_folder, model_of
from lmcore.runs import promotions
from lmcore.runs.events import Listener, ignore
from lmcore.runs.finding import find_any_model
from lmcore.runs.records import Scores
from lmcore.runs.run import Run, all_runs, find_run
from lmcore.runs.settings import TrainSettings
from lmcore.sources.files import shown_location
from lmcore.sources.listing import list_files
from lmcore.sources.readers.compression import COMPRESSED_NAME
from lmcore.sources.settings import EvaluationSet
from lmcore.storage import layout
from lmcore.storage.opening import open_store


class Evaluated(Scores):
    model: str
    run: str | None


def evaluate(
    model: str,
    paths: Sequence[str] = (),
    run_name: str | None = None,
    text: Sequence[str] = (),
    device: str = "auto",
    on_event: Listener = ignore,
) -> Evaluated:
    """Score `model` on each path, which is a set's files or an output. With no path, on its own output's text."""
    run, subject = _find_subject(model, run_name, device, on_event)
    if not paths and not run:
        raise InputError(f"Say what to score {model} on: a file or folder of text, or an output.")
    if text and not paths:
        raise InputError("--text names a field of the files to score, but no PATH is given.")
    validation: dict[str, Sequence[Entry]] = {}
    fixed: dict[str, Sequence[Entry]] = {}
    left_out = 0
    for path in paths or [run.store.root if run else model]:
        if _is_output(path):
            is_own = run is not None and _real(path) == _real(run.store.root)
            train = TrainSettings(**run.record.recipe.get("train", {})) if run else TrainSettings()
            held_out = HeldOut(Dataset.open(path), [run] if run and is_own else [], train.eval_tokens)
            more_validation, more_fixed = held_out.validation(), held_out.fixed()
            left_out += held_out.count_left_out()
        else:
            more_validation, more_fixed = {}, _read_set(path, text)
        if repeated := sorted({*more_validation, *more_fixed} & {*validation, *fixed}):
            raise InputError(
                f"Two sets have the name {repeated[0]!r}. Score them one at a time, or rename a file."
            )
        validation |= more_validation
        fixed |= more_fixed
    if not (entries := all_entries(validation, fixed)):
        raise InputError(
            "There is no held-out text to score. Name a file of it, or raise split.validation and prepare again."
        )
    if len({isinstance(entry.item, Search) for entry in entries}) > 1:
        raise InputError("Pairs and text have different scores. Score them in two commands.")
    scores = score_sets(validation, fixed, subject.score(entries), left_out)
    if not scores.sets:
        raise InputError(
            f"{shown_location(model)} cannot take any of the samples, such as for their pictures."
        )
    return Evaluated(**dict(scores), model=shown_location(model), run=run.record.id if run else None)


def _real(place: str) -> str:
    return place.rstrip("/") if is_url(place) else os.path.realpath(place)


def _is_output(place: str) -> bool:
    may_be = place.startswith("s3://") if is_url(place) else os.path.isdir(place)
    return may_be and open_store(place).is_ours()


def _find_subject(
    model: str, run_name: str | None, device: str, on_event: Listener
) -> tuple[Run | None, Subject]:
    if _is_output(model):
        store = open_store(model)
        if run_name:
            run = find_run(all_runs(store), run_name)
            if not run.finished:
                raise InputError(
                    f"Run {run.label} has no model to score: it is unfinished, or its weights were removed."
                )
            return run, model_of(run, run.scored_folder, device, on_event)
        if current := promotions.current(store):
            return current.run, model_of(current.run, current.switch.folder, device, on_event)
    elif run_name:
        raise InputError(f"--run chooses among an output's runs, but {model} is not an output.")
    folder = Path(model).resolve()
    if folder.parent.parent.name == layout.RUNS and _is_output(output := str(folder.parents[2])):
        # A run's own folder is scored as that run, so that what it trained on is left out.
        owner = Run.load(open_store(output), folder.parent.name)
        if owner and owner.has_model(folder.name):
            return owner, model_of(owner, folder.name, device, on_event)
    local = find_any_model(model)
    return None, Subject(shown_location(model), partial(load_folder, local), device, on_event)


def _read_set(path: str, text: Sequence[str]) -> dict[str, list[Entry]]:
    settings = parse(EvaluationSet, {"path": path, "text": list(text)}, "A path is wrong")
    if not (is_url(path) or glob.has_magic(path) or os.path.lexists(settings.path[0])):
        raise InputError(f"There is no file or folder at {path}.")
    name = PurePath(COMPRESSED_NAME.sub("", public_url(settings.path[0]).partition("?")[0])).stem
    name = shown_location(name)
    files = list_files(settings.path).files
    if not text and (pairs := read_pair_files(files, settings)):
        return {name: searches_among(pairs)}
    return {name: list(map(entry_for, read_items(name, files, settings)))}
