"""Which run needs a person. Trouble stays until a run gets past the same point, or someone acts on it."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from lmcore.report.journal import Entry

FAILED = ("failed", "crashed")


def find_trouble(entries: Sequence[Entry]) -> Entry | None:
    """Return the latest run that needs a person. `entries` are newest first."""
    runs = [run for run in ended_runs(entries) if run.state != "cancelled"]

    def latest(is_about: Callable[[Entry], object]) -> list[Entry]:
        return [run for run in runs if run.state != "paused" and is_about(run)][:1]

    troubles = [run for run in runs[:1] if run.state in FAILED]
    troubles += [run for run in latest(_tells_of_data) if not run.dataset]
    troubles += [run for run in latest(_tells_of_training) if run.state in FAILED]
    troubles += [
        run
        for run in latest(attrgetter("model"))
        if run.state == "not promoted" and not _was_model_switched_after(run, entries)
    ]
    started_last = [entry for entry in entries if not entry.is_switch][:1]
    troubles += [run for run in started_last if run.state == "paused"]
    settled = {entry.settles for entry in entries}
    return max((run for run in troubles if run.file not in settled), key=attrgetter("ended"), default=None)


def ended_runs(entries: Sequence[Entry]) -> list[Entry]:
    """Return the runs that have ended, the latest first. One that was tried again counts as its last try."""
    last_tries = {entry.id: entry for entry in reversed(entries)}.values()
    runs = [entry for entry in last_tries if entry.ended and not entry.is_switch]
    return sorted(runs, key=attrgetter("ended"), reverse=True)


def _tells_of_data(run: Entry) -> bool:
    """Return whether a run published, or tried to and could not."""
    return bool(run.dataset) or (run.command in ("pipeline", "prepare") and run.state != "completed")


def _tells_of_training(run: Entry) -> bool:
    """Return whether a run got as far as training, or was refused before its first stage."""
    return run.command == "train" or (run.command == "pipeline" and (bool(run.dataset) or not run.stages))


def _was_model_switched_after(run: Entry, entries: Sequence[Entry]) -> bool:
    return any(entry.switched == "model" and entry.started > run.started for entry in entries)
