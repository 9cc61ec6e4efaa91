"""One process of a run under torchrun: torchrun ... -m lmcore.training.worker RECIPE [KEY=VALUE ...]"""

import argparse
import json
import os
import sys
import threading
from contextlib import ExitStack, suppress
from typing import Any

from lmcore import stopping
from lmcore.dataset.store import open_store
from lmcore.errors import LmcoreError
from lmcore.recipe import load_recipe
from lmcore.training.launch import holding_run
from lmcore.training.loop import train
from lmcore.training.runs import Run
from lmcore.training.team import join_torchrun


def report(event: dict[str, Any]) -> None:
    with suppress(BrokenPipeError):  # whoever listened is gone, but the checkpoint still matters
        os.write(sys.stdout.fileno(), f"{json.dumps(event)}\n".encode())


def _stop_when_input_closes() -> None:
    while os.read(0, 1):
        pass
    stopping.requested.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--profile")
    parser.add_argument(
        "--stop-with-input", action="store_true", help="save and stop when standard input closes"
    )
    arguments = parser.parse_intermixed_args()
    if arguments.stop_with_input:
        threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    try:
        recipe = load_recipe(arguments.recipe, arguments.profile, arguments.overrides)
        with join_torchrun(recipe.train.device) as team, ExitStack() as stack:
            run = stack.enter_context(holding_run(recipe, report)) if team.leads else None
            id = team.leaders_word(run.record.id if run and not run.finished else "")
            if id:
                run = run or Run.load(open_store(recipe.output), id)
                if run is None:
                    raise LmcoreError(f"Every machine must see the same folder at {recipe.output}.")
                train(recipe, run, report if team.leads else lambda event: None, team)
    except LmcoreError as error:
        report({"event": "error", "text": str(error), "status": error.exit_status})
        # A stop is no failure: torchrun would end the leader while it is still saving.
        sys.exit(0 if isinstance(error, stopping.Stopped) else error.exit_status)


if __name__ == "__main__":
    main()
