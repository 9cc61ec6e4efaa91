"""Telling from their names which files are a validation or test split."""

import os
import re
from collections.abc import Sequence

SURE = "held[-_ ]?out|hold[-_ ]?out"
LIKELY = "validation|validate|valid|val|evaluation|eval"
AMBIGUOUS = "devtest|development|dev|testing|test"  # ordinary words as well
WORD = r"(?<![a-z])(?:{})(?:set|data)?(?![a-z])"
SURE_WORD = re.compile(WORD.format(SURE))
LIKELY_WORD = re.compile(WORD.format(f"{SURE}|{LIKELY}"))
HELD_OUT_WORD = re.compile(WORD.format(f"{SURE}|{LIKELY}|{AMBIGUOUS}"))
TRAINING_WORD = re.compile(WORD.format("training|train"))
# What tells one shard from the next: a hash or a number.
SHARD_MARK = re.compile(
    r"(?<![a-z0-9])(?:[0-9a-f]{8,}|(?=[a-f]*\d)[0-9a-f]{4,})(?![a-z0-9])|\d+", re.IGNORECASE
)
FILLER = re.compile(r"(?<![a-z])(?:of|part|shard|chunk|set|data|dataset|split|subset|v)(?![a-z])|[\W_]")


def held_out_names(names: Sequence[str]) -> set[str]:
    """Return the files that are named as a validation or test split, unless all of them are.

    A word such as "test" counts where it is the whole name, or stands where another file has "train".
    """
    paths = {name: [_normalize(part) for part in name.split("/")] for name in names}
    siblings: dict[str, set[str]] = {}
    with_training = set()  # the folders that have a training split anywhere under them
    for name, parts in paths.items():
        folders = _folders(name)
        for depth, part in enumerate(parts):
            siblings.setdefault(folders[depth], set()).add(part)
            if TRAINING_WORD.search(part):
                with_training.update(folders[: depth + 1])
    beside = {folder: _Siblings(parts) for folder, parts in siblings.items()}
    held_out = set()
    for name, parts in paths.items():
        for folder, part in zip(_folders(name), parts, strict=True):
            if _is_held_out(part, beside[folder], folder in with_training, is_top=not folder):
                held_out.add(name)
    return held_out if len(held_out) < len(paths) else set()


def _folders(name: str) -> list[str]:
    """Return each folder above a file, starting with the top one, whose name is empty."""
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


def _normalize(name: str) -> str:
    """Return a name in lower case, without its shard's numbers and hashes."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name)
    return SHARD_MARK.sub("", name).lower()


def _letters(name: str) -> str:
    """Return a name without punctuation, and without words such as "part" that tell no split."""
    return FILLER.sub("", name)


class _Siblings:
    """The normalized names in one folder."""

    def __init__(self, names: set[str]) -> None:
        self.letters = set(map(_letters, names))
        self.training = [match for name in names if (match := TRAINING_WORD.search(name))]


def _is_held_out(name: str, siblings: _Siblings, has_training: bool, is_top: bool) -> bool:
    word = HELD_OUT_WORD.search(name)
    if not word:
        return False
    before, after = name[: word.start()], name[word.end() :]
    if not _letters(before) and not _letters(after.partition(".")[0]):
        # The word is the whole name.
        is_marked = bool(SURE_WORD.match(word[0])) or before.endswith("=")
        # A folder called dev is most often for developers.
        return has_training or is_marked or (is_top and not (word[0].startswith("dev") and "." not in after))
    is_in_a_phrase = before.endswith(" ") or after.startswith(" ")
    for training in siblings.training:
        other = training.string
        if _letters(other[: training.start()]) == _letters(before):
            if _letters(other[training.end() :]) == _letters(after):
                return True
            if not is_in_a_phrase and os.path.splitext(other)[1] == os.path.splitext(name)[1]:
                return True  # as test_matched.jsonl beside train.jsonl
    if is_in_a_phrase or not LIKELY_WORD.match(word[0]):
        return False
    # As news-valid.jsonl beside news.jsonl, or beside train.jsonl.
    if siblings.training and not _letters(after.partition(".")[0]):
        return True
    return bool(SURE_WORD.match(word[0])) or _letters(before + after) in siblings.letters
