"""Telling the scripts that come with a dataset from source code that is the data."""

import re
from collections.abc import Sequence
from contextlib import suppress

from lmcore.base.errors import InputError
from lmcore.commands.init.probing import read_head
from lmcore.sources.files import InputFile
from lmcore.sources.held_out import TRAINING_WORD
from lmcore.sources.passing_over import MAX_SCRIPTS, SCRIPT_SUFFIXES

DATA_NAME = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)(\.|$)|\.txt")
LOADING_SCRIPT = re.compile(rb"GeneratorBasedBuilder|ArrowBasedBuilder|DatasetBuilder|def _split_generators")


def find_scripts(files: Sequence[InputFile]) -> set[InputFile]:
    """Return the scripts that load a dataset, or that lie beside its training split."""
    scripts = {file for file in files if file.name.endswith(SCRIPT_SUFFIXES)}
    if len(scripts) in (0, len(files)):
        return set()
    names = [file.name.lower() for file in files if file not in scripts]
    has_splits = any(TRAINING_WORD.search(name) and DATA_NAME.search(name) for name in names)
    if len(scripts) <= MAX_SCRIPTS and has_splits:
        return scripts
    if len(scripts) > max(MAX_SCRIPTS, len(names)):
        return set()
    return set(filter(_is_loading_script, scripts))


def _is_loading_script(file: InputFile) -> bool:
    with suppress(InputError):  # the survey says why it cannot be read
        return bool(LOADING_SCRIPT.search(read_head(file)))
    return False
