"""One process of a run under torchrun: torchrun ... -m lmcore.training.worker RECIPE [KEY=VALUE ...]"""

import argparse
import atexit
import errno
import json
import os
import sys
import threading
from contextlib import suppress

from lmcore.base import stopping
from lmcore.base.errors import LmcoreError, is_explainable
from lmcore.base.redaction import redact
from lmcore.base.settings import parse
from lmcore.evaluation.promoting import free_old_runs, promote_run
from lmcore.evaluation.scoring import evaluate_run
from lmcore.recipe import Recipe, load_recipe
from lmcore.runs import promotions
from lmcore.runs.events import ErrorEvent, Event, NoteEvent, ignore, json_line
from lmcore.runs.results import status_of
from lmcore.runs.run import Run
from lmcore.storage.opening import open_store
from lmcore.training.launch import choose_run, has_work, holding_run
from lmcore.training.process_group import OtherProcessFailed, join_process_group
from lmcore.training.running import train


def _print_event(event: Event | ErrorEvent) -> None:
    with suppress(BrokenPipeError):  # whoever listened is gone, but the checkpoint still matters
        os.write(sys.stdout.fileno(), json_line(event))


def _recipe_from_input() -> Recipe:
    """Read the recipe that `train.processes` sends. The run saves and stops when the input closes."""
    recipe = parse(Recipe, json.loads(sys.stdin.buffer.readline()), "The recipe is wrong")
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    return recipe


def _stop_when_input_closes() -> None:
    while os.read(0, 1):
        pass
    stopping.requested.set()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--profile")
    parser.add_argument("--meet-at", help="a file to find the other processes by, without torchrun")
    parser.add_argument("--run", help="the run that another process has chosen, and will decide on")
    return parser.parse_intermixed_args()


def _train_together(recipe: Recipe, arguments: argparse.Namespace) -> Run | None:
    """Train with the other processes. The main one gets the run back."""
    with join_process_group(recipe.train.device, arguments.meet_at) as group:
        if not group.is_main_process:
            if run_id := group.broadcast(""):
                train(recipe, _load_run(recipe, run_id), ignore, group)
            return None
        run = _load_run(recipe, arguments.run) if arguments.run else choose_run(recipe, _print_event)
        with holding_run(recipe, run, _print_event, is_trial=bool(arguments.run) and run.record.is_trial):
            if group.broadcast(run.record.id if has_work(run) else ""):
                train(recipe, run, _print_event, group)
        return run


def _load_run(recipe: Recipe, id: str) -> Run:
    if not (run := Run.load(open_store(recipe.output), id)):
        raise LmcoreError(f"Every machine must see the same folder at {recipe.output}.")
    return run


def main(arguments: argparse.Namespace) -> int:
    try:
        if arguments.recipe == "-":
            recipe = _recipe_from_input()
        else:
            recipe = load_recipe(arguments.recipe, arguments.profile, arguments.overrides)
        if (run := _train_together(recipe, arguments)) and not arguments.run:
            evaluate_run(recipe, run, _print_event)
            promote_run(recipe, run, _print_event)
            free_old_runs(recipe, run)
            state, reason = status_of(run, promotions.history(run.store))
            _print_event(NoteEvent(text=f"Run {run.label}: {state}. {reason}"))
    except OtherProcessFailed:
        return 1
    except LmcoreError as error:
        _print_event(ErrorEvent(text=str(error), status=error.exit_status))
        # A stop is no failure, or the main process would be ended while it is still saving.
        return 0 if isinstance(error, stopping.Stopped) else error.exit_status
    except Exception as error:
        if not is_explainable(error):
            raise
        code = getattr(error, "errno", None) or errno.EIO
        text = redact(str(error)).removeprefix(f"[Errno {code}] ")
        _print_event(ErrorEvent(text=text, status=1, errno=code))
        return 1
    return 0


if __name__ == "__main__":
    # A gloo thread that frees a tensor while Python shuts down aborts the process, which would then count as
    # failed. So it ends just before that, once the clean-ups that main() registers have run.
    arguments = _parse_arguments()
    status = 1
    atexit.register(lambda: os._exit(status))
    status = main(arguments)
