"""One process of a run under torchrun: torchrun ... -m lmcore.training.worker RECIPE [KEY=VALUE ...]"""

import argparse
import atexit
import errno
import json
import os
import sys
import threading
from contextlib import ExitStack, suppress

from lmcore.base import stopping
from lmcore.base.errors import LmcoreError, is_storage_client_error
from lmcore.base.redaction import redact
from lmcore.base.settings import parse
from lmcore.recipe import Recipe, load_recipe
from lmcore.runs.run import Run
from lmcore.storage.opening import open_store
from lmcore.training.events import ErrorEvent, Event, ignore, json_line
from lmcore.training.launch import holding_run
from lmcore.training.parts import train
from lmcore.training.process_group import join_process_group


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
    return parser.parse_intermixed_args()


def main(arguments: argparse.Namespace) -> int:
    try:
        if arguments.recipe == "-":
            recipe = _recipe_from_input()
        else:
            recipe = load_recipe(arguments.recipe, arguments.profile, arguments.overrides)
        with join_process_group(recipe.train.device, arguments.meet_at) as group, ExitStack() as stack:
            run = stack.enter_context(holding_run(recipe, _print_event)) if group.is_main_process else None
            run_id = group.broadcast(run.record.id if run and not run.finished else "")
            if run_id:
                run = run or Run.load(open_store(recipe.output), run_id)
                if run is None:
                    raise LmcoreError(f"Every machine must see the same folder at {recipe.output}.")
                train(recipe, run, _print_event if group.is_main_process else ignore, group)
    except LmcoreError as error:
        _print_event(ErrorEvent(text=str(error), status=error.exit_status))
        # A stop is no failure, or the main process would be ended while it is still saving.
        return 0 if isinstance(error, stopping.Stopped) else error.exit_status
    except Exception as error:
        if not (isinstance(error, OSError) or is_storage_client_error(error)):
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
