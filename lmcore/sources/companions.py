"""The files that lie among data and are not data."""

import json
import re
from collections.abc import Collection, Sequence

from lmcore.sources.files import describe_file
from lmcore.sources.trees import Entry

# Whole names only: __local_c4_builder-train.tfrecord and license_plates.csv are data.
ABOUT_THE_FOLDER = re.compile(
    r"(readme([._-][a-z]{2}([_-][a-z]{2})?)?|licen[cs]e(-\w+)?|copying|notice|changelog)(\.(md|txt|rst))?",
    re.IGNORECASE,
)
# Endings are tested apart, since a pattern that starts with .* is slow over many files.
CHECKSUM_ENDINGS = (".crc", ".md5", ".sha1", ".sha256")
LEFTOVER_ENDINGS = (":zone.identifier", ".lock", ".crdownload", ".bak", ".orig", ".tmp", "~")
COMPANION = re.compile(
    r"""_success | _(common_)?metadata | _(started|committed)_\d+ | _delta_log | _temporary
    | dataset_(info|infos|dict)\.json | citation\.cff | (md5|sha\d+)sums(\.txt)?
    | thumbs\.db | desktop\.ini | __macosx | __pycache__ | lost\+found | ~\$.*""",
    re.IGNORECASE | re.VERBOSE,
)
# These are companions only beside a dataset_info.json, in a dataset saved by Hugging Face or TFDS.
DATASET_COMPANION = re.compile(r"state\.json|features\.json|cache-[0-9a-f_of]+\.arrow")


def is_companion(entry: Entry, siblings: Collection[str]) -> bool:
    return bool(
        entry.name.startswith(".")
        or entry.name.lower().endswith(CHECKSUM_ENDINGS + LEFTOVER_ENDINGS)
        or COMPANION.fullmatch(entry.name)
        or (not entry.is_folder and ABOUT_THE_FOLDER.fullmatch(entry.name))
        or ("dataset_info.json" in siblings and DATASET_COMPANION.fullmatch(entry.name))
    )


def stale_shards(entries: Sequence[Entry], names: Collection[str]) -> set[str]:
    """Return the shards left behind when a Hugging Face dataset was saved over a larger one."""
    if "state.json" not in names or "dataset_info.json" not in names:
        return set()
    state = next(entry for entry in entries if entry.name == "state.json")
    content = describe_file(state.location, state.name).read()
    try:
        current = {shard["filename"] for shard in json.loads(content)["_data_files"]}
    except (ValueError, KeyError, TypeError):  # another program's state.json
        return set()
    return {name for name in names if name.endswith(".arrow")} - current
