"""Finding the model that a command's argument names."""

import os
from pathlib import Path

from lmcore.base.errors import InputError
from lmcore.base.hub import hub_model
from lmcore.base.settings import HUB_NAME
from lmcore.runs import promotions
from lmcore.runs.records import BEST, LAST
from lmcore.runs.run import all_runs
from lmcore.storage.opening import open_store


def find_any_model(place: str) -> Path:
    """Return the local folder of a model as `find_model` does, or of one on the hub."""
    is_hub_name = HUB_NAME.fullmatch(place) and not os.path.exists(place)
    return hub_model(place, None) if is_hub_name else find_model(place)


def find_model(place: str | Path) -> Path:
    """Return the local folder of the model in an output, a run or a model's own folder."""
    store = open_store(place)
    if store.is_ours():
        if model := promotions.current(store):
            return Path(store.fetch(model.switch.model_folder)).resolve()
        if finished := [run for run in all_runs(store) if run.finished]:
            raise InputError(
                f"No run in {place} is its model. `lmcore runs` says why, and `lmcore promote` chooses one, "
                f"such as {finished[-1].record.id}."
            )
    for name in (BEST, LAST, "."):
        if store.exists(os.path.normpath(f"{name}/config.json")):
            return Path(store.fetch(name)).resolve()
    raise InputError(f"There is no finished model in {place}. Train one with `lmcore run RECIPE`.")
